defaults:
  - scaled_linear
  - _self_

name: geodiff_sigmoid
