# @package _global_
# Runs on whichever model and data set are chosen.
experiment:
  title: "lam against simpler knobs"
  sweeps:
    - ["schedule.lam=0.9,1.0,1.1,1.3,1.5"]
    - ["schedule.lam=1.02,1.05,1.1,1.3", "schedule.apply=x0"]
    - ["schedule.lam=1.1,1.3,1.5", "schedule.t_min=500"]
    - ["schedule.eps_scale=0.8,0.9,0.95,1.004,1.017"]
    - ["schedule.tsr_k=0.95,1.1,1.3,1.6"]
