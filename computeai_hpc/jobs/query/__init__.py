"""SQL over a user's jobs, their parameters and their metrics."""
