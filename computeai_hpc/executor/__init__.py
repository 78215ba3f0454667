"""submitit's interface, over the same plan and supervisor as every job."""
