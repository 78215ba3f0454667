"""The place where a supervisor runs: a Slurm job, or this machine. factory.py chooses between them."""
