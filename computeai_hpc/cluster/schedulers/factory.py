"""The one place where a scheduler's name becomes a scheduler."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

from computeai_hpc.cluster.schedulers.base import Scheduler

if TYPE_CHECKING:
    from computeai_hpc.storage.workspace.history import TaskRecords


@cache
def make_scheduler(name: str) -> Scheduler:
    """Return the scheduler that a profile or a stored plan names. Only that scheduler's code is imported."""
    if name == "slurm":
        from computeai_hpc.cluster.schedulers.slurm.scheduler import SlurmScheduler

        return SlurmScheduler()
    from computeai_hpc.cluster.schedulers.local import LocalScheduler

    return LocalScheduler()


def group_by_scheduler(tasks: Iterable[TaskRecords]) -> list[tuple[Scheduler, list[TaskRecords]]]:
    """Return each scheduler with its tasks. A sweep has several if it was partly resumed under other settings.

    A scheduler with a queue comes last, because it may be out of reach.
    """
    groups: dict[Scheduler, list[TaskRecords]] = {}
    for task in tasks:
        groups.setdefault(make_scheduler(task.plan.scheduler), []).append(task)
    return sorted(groups.items(), key=lambda group: group[0].has_queue)


def list_possible_schedulers(site_scheduler: Scheduler) -> list[Scheduler]:
    """Return the schedulers that may have a job whose records cannot be trusted. Any site can run local processes."""
    return list(dict.fromkeys([site_scheduler, make_scheduler("local")]))
