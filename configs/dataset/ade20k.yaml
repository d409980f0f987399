_target_: noiseknob.datasets.ade20k.ade20k
root: ${noiseknob:home}/data/ade20k
max_instances: 128
limit: null
haze: 0.0
