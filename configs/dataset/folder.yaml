_target_: noiseknob.datasets.folder.folder
root: ???
labels: null
limit: null
haze: 0.0
