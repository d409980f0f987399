defaults:
  - model
  - _self_

name: linear
