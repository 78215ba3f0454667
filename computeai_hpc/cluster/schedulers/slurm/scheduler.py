"""Slurm, as a Scheduler."""

from computeai_hpc.cluster.schedulers.base import Scheduler


class SlurmScheduler(Scheduler):
    name = "slurm"
    has_queue = True
    has_compute_nodes = True
    has_accounts = True
