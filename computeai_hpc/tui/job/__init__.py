"""One job, opened from the list."""
