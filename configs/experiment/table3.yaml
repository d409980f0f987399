# @package _global_
defaults:
  - override /model: ldmseg
  - override /dataset: coco

experiment:
  title: "Table 3: PQ under haze"
  sweeps:
    - ["dataset.haze=0,0.05,0.10,0.15", "schedule.lam=1.0,1.1,1.2,1.3,1.4,1.5"]
  guesses:
    - Haze is added at the photo's own size and is not saved as JPEG again. The paper does not say what it did.
  published:
    model: [ldmseg]
    dataset: [coco, hazy_coco]
    items: 5000
    rows:
      - {dataset.haze: 0.0, schedule.lam: 1.0, pq: 51.9}
      - {dataset.haze: 0.0, schedule.lam: 1.1, pq: 52.4}
      - {dataset.haze: 0.0, schedule.lam: 1.2, pq: 52.6}
      - {dataset.haze: 0.0, schedule.lam: 1.3, pq: 52.7}
      - {dataset.haze: 0.0, schedule.lam: 1.4, pq: 52.5}
      - {dataset.haze: 0.0, schedule.lam: 1.5, pq: 52.5}
      - {dataset.haze: 0.05, schedule.lam: 1.0, pq: 51.0}
      - {dataset.haze: 0.05, schedule.lam: 1.1, pq: 51.4}
      - {dataset.haze: 0.05, schedule.lam: 1.2, pq: 51.6}
      - {dataset.haze: 0.05, schedule.lam: 1.3, pq: 51.5}
      - {dataset.haze: 0.05, schedule.lam: 1.4, pq: 51.4}
      - {dataset.haze: 0.05, schedule.lam: 1.5, pq: 51.3}
      - {dataset.haze: 0.1, schedule.lam: 1.0, pq: 48.3}
      - {dataset.haze: 0.1, schedule.lam: 1.1, pq: 48.5}
      - {dataset.haze: 0.1, schedule.lam: 1.2, pq: 48.6}
      - {dataset.haze: 0.1, schedule.lam: 1.3, pq: 48.6}
      - {dataset.haze: 0.1, schedule.lam: 1.4, pq: 48.3}
      - {dataset.haze: 0.1, schedule.lam: 1.5, pq: 48.0}
      - {dataset.haze: 0.15, schedule.lam: 1.0, pq: 41.8}
      - {dataset.haze: 0.15, schedule.lam: 1.1, pq: 42.0}
      - {dataset.haze: 0.15, schedule.lam: 1.2, pq: 41.8}
      - {dataset.haze: 0.15, schedule.lam: 1.3, pq: 41.6}
      - {dataset.haze: 0.15, schedule.lam: 1.4, pq: 41.1}
      - {dataset.haze: 0.15, schedule.lam: 1.5, pq: 40.2}
