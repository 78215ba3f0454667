"""The time to a result, and the work repeated, under plain sbatch, submitit and computeai."""
