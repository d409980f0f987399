#!/bin/bash
# One sweep in one job on one node, with a worker for each GPU. From the checkout:
#   sbatch --partition=P --account=A slurm/sweep.sbatch experiment=table1
# Near its time limit, and on preemption, the job is requeued and goes on from the store.
# For a node for each point, use hydra/launcher=a100_node instead (docs/slurm.md).
#SBATCH --job-name=noiseknob
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR2@120
#SBATCH --open-mode=append
set -u

trap 'scontrol requeue "$SLURM_JOB_ID"; exit' USR2
HF_HUB_OFFLINE=1 "${NOISEKNOB_PYTHON:-.venv/bin/python}" -m noiseknob run -m "paths.out=outputs/job-$SLURM_JOB_ID" "$@" &
wait $!
