defaults:
  - model
  - _self_

name: cosine
