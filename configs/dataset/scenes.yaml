defaults:
  - override /model@_global_.model: mini  # Unless the command or an experiment names a model.

_target_: noiseknob.datasets.scenes.Scenes
limit: 128
haze: 0.0
