_target_: noiseknob.datasets.prompts.Prompts
root: ???
images_per_prompt: 1
limit: null
