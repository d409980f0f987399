defaults:
  - model
  - _self_

name: geodiff_sigmoid
