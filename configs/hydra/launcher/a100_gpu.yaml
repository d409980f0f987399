# Runs one point on each GPU.
defaults:
  - a100_node
  - _self_

gpus_per_node: 1
cpus_per_task: 4
mem_gb: 32
timeout_min: 240
