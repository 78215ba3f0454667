"""Run a model over a dataset. `shard` runs in the job, and the rest on the login node."""
