# Runs one point on each node, as one task, which starts a worker for each of the 8 GPUs.
defaults:
  - submitit_slurm
  - _self_

name: noiseknob
gpus_per_node: 8
cpus_per_task: 16
mem_gb: 128
timeout_min: 120
max_num_timeout: 20
additional_parameters:
  requeue: true
