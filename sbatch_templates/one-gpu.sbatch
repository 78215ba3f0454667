#!/bin/bash
# One GPU. Copy, edit, and submit with: computeai-sbatch one-gpu.sbatch --epochs 90
#SBATCH --job-name=one-gpu
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --output=%x-%j.out
# Remove one # from a line to use it.
##SBATCH --partition=gpu
##SBATCH --account=my-project

# Load your environment here: module load …, or source …/bin/activate

# Save to $CHECKPOINT_DIR, and load $COMPUTEAI_RESUME_CHECKPOINT if it is set: then a preemption loses little.
# Under srun, the script gets SIGTERM as soon as the grace time begins.
srun computeai exec python3 train.py "$@"
