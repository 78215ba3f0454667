"""Plan, submit, follow and explain jobs."""
