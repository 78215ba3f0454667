"""The one place where a scheduler's name becomes a scheduler."""

from functools import cache

from computeai_hpc.cluster.schedulers.base import Scheduler


@cache
def make_scheduler(name: str) -> Scheduler:
    """Return the scheduler that a profile or a stored plan names. Only that scheduler's code is imported."""
    if name == "slurm":
        from computeai_hpc.cluster.schedulers.slurm.scheduler import SlurmScheduler

        return SlurmScheduler()
    from computeai_hpc.cluster.schedulers.local import LocalScheduler

    return LocalScheduler()
