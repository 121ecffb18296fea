#!/bin/bash
# Checks the GPUs that Slurm allocated, on every node, before the job starts on them.
#
#   sbatch --nodes=2 --gpus-per-node=4 train.sbatch job.yaml torchrun ... train.py
#
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
set -u

if [ $# -lt 2 ]; then
    echo "usage: sbatch [OPTIONS] train.sbatch JOB COMMAND..." >&2
    exit 2
fi
job=$1
shift

# One task a node sees all of that node's share, through the variables and the cgroup that Slurm sets up.
# srun ends with its tasks' highest status: 1 rejected, 2 wrong job file, 3 cannot tell.
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --label --kill-on-bad-exit=0 \
    gpuprobe preflight "$job" --set "nodes=$SLURM_JOB_NUM_NODES" \
    --set "gpus=${SLURM_GPUS_ON_NODE:?the job has no GPUs; give --gpus-per-node}" || exit

exec srun "$@"
