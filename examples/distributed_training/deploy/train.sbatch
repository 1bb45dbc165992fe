#!/bin/bash
# Train on Slurm. Submit from the folder that holds cifar10_dist.py, which all nodes must see,
# with gluondist on the PATH:
#
#     sbatch deploy/train.sbatch --epochs 10
#     sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 deploy/train.sbatch
#
# Each task is a worker. If the nodes have no internet, run `gluondist data cifar10` first.
# A job that is requeued, or submitted again, resumes from its checkpoint.

#SBATCH --job-name=gluondist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --open-mode=append

set -euo pipefail

# Only nodes that hold this can join. srun hands it to them in the environment.
GLUONDIST_SECRET=$(head -c 32 /dev/urandom | base64)
export GLUONDIST_SECRET

# Slurm 22.05 does not pass --cpus-per-task on to srun by itself.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" gluondist launch cifar10_dist.py "$@"
