"""The process that sbatch starts: it runs each attempt, and decides whether another follows."""
