#!/usr/bin/env bash
#SBATCH --job-name=draftree-bench
#SBATCH --array=1-8
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#
# One shard of a benchmark for each task of a job array:
#
#     sbatch scripts/bench.slurm results gsm8k math500 -m MODEL
#     draftree report results/shard-*.jsonl
#
# Submit it again to resume. To repeat only some tasks, say how many there are in all:
#
#     SHARDS=8 sbatch --array=3,5 scripts/bench.slurm results gsm8k math500 -m MODEL
set -euo pipefail

folder=${1:?give a folder for the results, and then the arguments of draftree bench}
shift
shard=${SLURM_ARRAY_TASK_ID:?submit this with sbatch, as an array that counts from 1}

exec draftree bench "$@" --verbose --shard "$shard/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}" --out "$folder/shard-$shard.jsonl"
