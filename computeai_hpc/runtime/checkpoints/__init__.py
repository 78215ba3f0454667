"""Find, check and look after a task's checkpoints, without loading any."""
