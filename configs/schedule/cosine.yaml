defaults:
  - scaled_linear
  - _self_

name: cosine
