# @package _global_
defaults:
  - override /model: ldmseg
  - override /dataset: hazy_coco
  - override /evaluator: consistency

dataset:
  haze: 0.10

experiment:
  title: "Table 7: agreement between clean and hazy masks"
  sweeps:
    - ["schedule.lam=1.0,1.3"]
  guesses:
    - >-
      The paper does not say which overlap it measured. Its mIoU and Dice satisfy Dice = 2 IoU / (1 + IoU), as one
      pooled overlap would, so we set them beside the pooled figures (labelled against void pixels).
  published:
    model: [ldmseg]
    dataset: [coco, hazy_coco]
    items: 5000
    rows:
      - {dataset.haze: 0.1, schedule.lam: 1.0, pooled_iou: 0.926, pooled_dice: 0.962}
      - {dataset.haze: 0.1, schedule.lam: 1.3, pooled_iou: 0.948, pooled_dice: 0.973}
