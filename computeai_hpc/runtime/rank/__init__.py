"""The process that srun starts for each rank: it sets the rank's variables and runs the user's command."""
