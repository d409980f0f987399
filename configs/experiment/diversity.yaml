# @package _global_
# Runs on whichever model and data set are chosen.
defaults:
  - override /evaluator: diversity

experiment:
  title: "How much an item's samples differ, against lam"
  sweeps:
    - ["schedule.lam=0.8,0.9,1.0,1.1,1.3,1.5"]
