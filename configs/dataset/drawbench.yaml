_target_: noiseknob.datasets.prompts.drawbench
root: ${noiseknob:home}/data/drawbench.csv
images_per_prompt: 1
limit: null
