"""How much of the best result --stop-early keeps, and for how much of the compute."""
