# @package _global_
defaults:
  - override /model: ldmseg
  - override /dataset: coco

dataset:
  limit: 200

experiment:
  title: "Verify: the first run with the real weights"
  sweeps:
    - ["runtime.precision=float32,half"]
    - ["schedule.lam=1.3", "schedule.apply=table,x0"]
    - ["schedule.lam=1.0"]  # The baseline of the two above; found in the store, under one precision or the other.
    - ["sampler.ensemble=10", "sampler.steps=5"]  # The same 50 passes, spent on ten short samples.
  verify: {points: 8, items: 5000, gain: 0.8}  # The full table's size, and the published gain at lam 1.3.
  published:
    model: [ldmseg]
    dataset: [coco]
    items: 5000
    rows:
      - {schedule.lam: 1.0, pq: 51.7}
      - {schedule.lam: 1.3, pq: 52.7}
  guesses:
    - 51.7 is the figure in LDMSeg's own README; the paper has 51.9 for the same setting.
