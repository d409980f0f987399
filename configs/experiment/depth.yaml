# @package _global_
defaults:
  - override /model: marigold
  - override /dataset: nyu
  - override /evaluator: depth

model:
  image_size: 0  # The input images' own size, as in Marigold's benchmark.

sampler:
  steps: 4  # Marigold's benchmark uses 1 step, at which lam has no effect.

experiment:
  title: "lam on depth, with and without an ensemble"
  sweeps:
    - ["sampler.ensemble=1,10", "schedule.lam=0.8,0.9,1.0,1.1,1.2,1.3"]
