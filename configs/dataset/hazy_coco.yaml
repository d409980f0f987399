defaults:
  - coco
  - _self_

haze: 0.10
