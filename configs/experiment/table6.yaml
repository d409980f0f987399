# @package _global_
defaults:
  - override /model: ldmseg
  - override /dataset: ade20k

experiment:
  title: "Table 6: transfer to ADE20K"
  sweeps:
    - ["schedule.lam=1.0,1.3"]
  guesses:
    - The paper does not say which ADE20K release it used. We default to the 2,000 validation images of the challenge.
  published:
    model: [ldmseg]
    dataset: [ade20k]
    items: 2000
    rows:
      - {schedule.lam: 1.0, precision: 67.92, recall: 36.84, pq: 38.24}
      - {schedule.lam: 1.3, precision: 70.82, recall: 36.37, pq: 38.61}
