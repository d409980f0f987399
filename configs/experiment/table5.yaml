# @package _global_
defaults:
  - override /model: ldmseg
  - override /dataset: coco

experiment:
  title: "Table 5: other schedules at inference"
  sweeps:
    - ["schedule=scaled_linear,cosine,geodiff_sigmoid"]
    - ["schedule.lam=1.3"]
  guesses:
    - The paper gives no parameters for the other schedules. We use those of LDMSeg's scheduler.
  published:
    model: [ldmseg]
    dataset: [coco]
    items: 5000
    rows:
      - {precision: 76.1, recall: 54.2, pq: 51.9}
      - {schedule.name: cosine, precision: 16.2, recall: 19.8, pq: 13.1}
      - {schedule.name: geodiff_sigmoid, precision: 75.5, recall: 52.9, pq: 51.0}
      - {schedule.lam: 1.3, precision: 78.9, recall: 53.8, pq: 52.7}
