_target_: noiseknob.datasets.depth.depth_folder
root: ???
labels: null
scale: null
exif: auto
limit: null
haze: 0.0
