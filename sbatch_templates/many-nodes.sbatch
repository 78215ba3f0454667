#!/bin/bash
# Distributed training, one rank for each GPU. Submit with: computeai-sbatch many-nodes.sbatch --epochs 90
#SBATCH --job-name=many-nodes
#SBATCH --nodes=2
# Keep these two equal. With --gpus-per-task instead, set_device(LOCAL_RANK) would fail.
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --output=%x-%j.out

# Load your environment here: module load …, or source …/bin/activate

# `computeai exec` sets RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and the rest, as torchrun would.
# Without --kill-on-bad-exit, one crashed rank leaves the others waiting until the time limit.
# srun does not inherit --cpus-per-task in every release of Slurm.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" computeai exec python3 train.py "$@"
