#!/bin/bash
# Submits all of the paper's tables, each as a job that waits for the one before it, so that points which tables
# share are sampled once. The arguments go to sbatch. From the checkout:
#   slurm/paper.sh --partition=P --account=A
# TABLES chooses tables, and OVERRIDES adds Hydra overrides to each.
set -euo pipefail

read -ra overrides <<<"${OVERRIDES:-}"
after=()
for table in ${TABLES:-table1 table5 table3 table7 table6 table4}; do
  settings=("experiment=$table" "paths.out=outputs/paper/$table")
  if [ "$table" = table4 ]; then settings+=(evaluator=xiqe_minigpt4); fi  # The paper's own judge.
  job=$(sbatch --parsable --job-name="noiseknob-$table" ${after[@]+"${after[@]}"} "$@" "$(dirname "$0")/sweep.sbatch" \
    "${settings[@]}" ${overrides[@]+"${overrides[@]}"})
  echo "$table: job $job, into outputs/paper/$table"
  after=("--dependency=afterany:${job%%;*}")
done
