# Every key is described in docs/config.md.
defaults:
  - _self_
  - model: dinoseg
  - schedule: model
  - dataset: scenes
  - evaluator: panoptic
  - logger: wandb
  - experiment: null

sampler:
  steps: 50
  eta: 0.0
  seed: 42
  noise: per_item
  solver: auto
  ensemble: 1

runtime:
  device: auto
  precision: auto
  batch_size: null
  workers: null
  threads: null
  compile: auto
  overlap: auto
  offload: auto

paths:
  out: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${noiseknob:unique}
  cache: ${noiseknob:home}/store

hydra:
  sweeper:
    params: {}  # Empty rather than Hydra's default of null, to which no keys can be added.
