_target_: noiseknob.datasets.coco.coco
root: ${noiseknob:home}/data/coco
split: val2017
annotations: null
images: null
limit: null
haze: 0.0
