# @package _global_
# Runs on any text-to-image model, such as model=diffusers model.base=... Both evaluators score the same samples.
defaults:
  - override /model: sd15
  - override /dataset: drawbench
  - override /evaluator: vqascore

experiment:
  title: "Is lam an implicit guidance scale? Alignment against diversity"
  sweeps:
    - ["evaluator=vqascore,diversity", "model.guidance=3.0", "schedule.lam=0.9,1.0,1.1,1.2"]
    - ["evaluator=vqascore,diversity", "model.guidance=1.5,5.0,7.5"]
  plot: {x: diversity, y: vqascore}
