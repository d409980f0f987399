_target_: noiseknob.datasets.folder.folder
root: ???
labels: null
ignore: auto
exif: auto
crowds: auto
limit: null
haze: 0.0
