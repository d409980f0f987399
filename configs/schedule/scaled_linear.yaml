defaults:
  - model
  - _self_

name: scaled_linear
