_target_: noiseknob.datasets.scenes.Scenes
limit: 128
haze: 0.0
