"""Projects, quotas and usage, from Slurm's accounts."""
