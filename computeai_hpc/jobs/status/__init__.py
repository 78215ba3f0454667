"""Report the state of jobs, and explain it."""
