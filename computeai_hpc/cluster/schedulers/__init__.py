"""Slurm's commands, and local processes where there is no Slurm."""
