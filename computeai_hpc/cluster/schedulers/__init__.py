"""The Scheduler interface, and its two implementations: Slurm, and local processes where there is no Slurm."""
