_target_: noiseknob.datasets.depth.nyu
root: ${noiseknob:home}/data/nyu
scale: 1000
limit: null
haze: 0.0
