"""Machine learning on Slurm."""

__version__ = "0.1.0"
