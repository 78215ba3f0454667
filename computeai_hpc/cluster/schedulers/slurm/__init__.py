"""Everything that knows Slurm's flags and output."""
