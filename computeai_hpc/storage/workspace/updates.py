"""What `computeai update` leaves in a submission: the requests that it replaced, and the tasks that keep them."""

import msgspec

from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Plan
from computeai_hpc.spec.tasks import Runs, TaskSet

_LONGEST_UPDATE = 120  # An update that is still unconfirmed after so many seconds was killed.


class Replaced(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A submission's options and plan as they were before one update."""

    time: float  # This is when the update was made.
    spec: JobSpec
    plan: Plan
    script: str  # This is the suffix of its sbatch file, among the request's files.
    tasks: Runs = []  # These tasks of a sweep were not waiting, so Slurm still has them as they were.
    is_unconfirmed: bool = False  # Slurm has yet to take the update, which may still be undone.


def is_under_way(replaced: list[Replaced], now: float) -> bool:
    """Return whether the last update is still waiting for Slurm's answer."""
    if not replaced or not replaced[-1].is_unconfirmed:
        return False
    # The login node's clock may be ahead of this one.
    return abs(now - replaced[-1].time) < _LONGEST_UPDATE


def find_kept(replaced: list[Replaced], task: int) -> Replaced | None:
    """Return the replaced request that still holds for a task, or None if the task has the newest one."""
    return next((earlier for earlier in replaced if task in TaskSet(earlier.tasks)), None)
