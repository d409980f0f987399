# @package _global_
# Runs on whichever segmenter and data set are chosen. Smaller ensembles reuse the members of larger ones.
experiment:
  title: "The best use of a budget of network passes"
  sweeps:
    - ["schedule.lam=1.0,1.3", "sampler.steps=2,5,10,25,50"]
    - ["schedule.lam=1.0,1.3", "sampler.steps=2", "sampler.ensemble=3,5"]
    - ["schedule.lam=1.0,1.3", "sampler.steps=5", "sampler.ensemble=5,10"]
  plot: {x: passes}
