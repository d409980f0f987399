# @package _global_
# The reference comes from `noiseknob download cifar10`.
defaults:
  - override /model: cifar
  - override /dataset: seeds
  - override /evaluator: distribution

dataset:
  limit: 500

sampler:
  steps: 20
  solver: ddim

evaluator:
  features: facebook/dinov2-small
  reference: ${noiseknob:home}/data/cifar10/test

experiment:
  title: "lam on a pretrained CIFAR-10 model"
  sweeps:
    - ["schedule.lam=0.9,1.0,1.1,1.2,1.3"]
