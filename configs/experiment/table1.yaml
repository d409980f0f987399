# @package _global_
defaults:
  - override /model: ldmseg
  - override /dataset: coco

experiment:
  title: "Table 1: PQ against lam"
  sweeps:
    - ["schedule.lam=0.8,0.9,1.0,1.1,1.2,1.3,1.4,1.5"]
  guesses:
    - The paper names no sampler, step count or seed. We use LDMSeg's own DDIM with 50 steps.
    - The paper writes out the x0 step alone. We power the whole table; schedule.apply=x0 is the other reading.
  published:
    model: [ldmseg]
    dataset: [coco]
    items: 5000
    rows:
      - {schedule.lam: 0.8, precision: 70.6, recall: 52.8, pq: 49.3}
      - {schedule.lam: 0.9, precision: 74.2, recall: 53.8, pq: 51.1}
      - {schedule.lam: 1.0, precision: 76.1, recall: 54.2, pq: 51.9}
      - {schedule.lam: 1.1, precision: 77.4, recall: 54.2, pq: 52.4}
      - {schedule.lam: 1.2, precision: 78.3, recall: 54.1, pq: 52.6}
      - {schedule.lam: 1.3, precision: 78.9, recall: 53.8, pq: 52.7}
      - {schedule.lam: 1.4, precision: 79.1, recall: 53.4, pq: 52.5}
      - {schedule.lam: 1.5, precision: 79.8, recall: 52.9, pq: 52.5}
