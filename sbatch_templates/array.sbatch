#!/bin/bash
# One task for each learning rate, two at a time. Submit with: computeai-sbatch array.sbatch
#SBATCH --job-name=array
#SBATCH --array=0-2%2
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --output=%x-%A_%a.out

# Load your environment here: module load …, or source …/bin/activate

# One for each index of --array.
rates=(1e-3 3e-4 1e-4)

# Each task has its own $CHECKPOINT_DIR and $JOB_OUTPUT_DIR, and comes back from a preemption alone.
srun computeai exec python3 train.py --lr "${rates[$SLURM_ARRAY_TASK_ID]}" "$@"
