"""Where a job's time and resources went."""
