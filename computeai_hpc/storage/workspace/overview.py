"""The totals of a large sweep that has ended, so that listing jobs need not read its tasks.

The last supervisor writes them, or else the first client that reads the whole sweep.
"""

from collections import Counter

import msgspec

from computeai_hpc.common import files, log
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Outcome

_FEWEST_TASKS = 20
_STATES = {
    Outcome.DONE: "COMPLETED",
    Outcome.FAILED: "FAILED",
    Outcome.CANCELLED: "CANCELLED",
    Outcome.STOPPED: "STOPPED",
}


class Overview(msgspec.Struct, frozen=True, kw_only=True):
    request: int  # A later request, such as a resume, makes the overview void.
    counts: dict[str, int]  # How many tasks are in each state.
    attempts: int
    seconds: float
    # The attempts of each task that recorded no ending. Such a task may still be requeued by hand.
    unended: dict[int, list[int]]


def keep(tasks: list[tuple[TaskRecords, str]]) -> None:
    """Write the overview of a large sweep, given all of its tasks, each with its last state."""
    if len(tasks) < _FEWEST_TASKS:
        return
    records = tasks[0][0].records
    attempts = []
    unended = {}
    for task, _ in tasks:
        attempts += task.attempts
        if not task.ending and not task.cancelled:
            unended[task.index] = [attempt.number for attempt in task.attempts]
    overview = Overview(
        request=max(records.requests),
        counts=Counter(state for _, state in tasks),
        attempts=len(attempts),
        seconds=sum(attempt.seconds for attempt in attempts),
        unended=unended,
    )
    with log.on_error("cannot write a sweep's overview", OSError):
        records.folder.overview.parent.mkdir(exist_ok=True)
        files.replace(records.folder.overview, overview)


def keep_if_last(job: JobFolder) -> None:
    """Write a sweep's overview if every task has recorded its ending."""
    records = JobRecords(job)
    tasks = []
    # An unfinished task is met soonest from the end.
    for position in reversed(range(len(records.tasks))):
        task = TaskRecords(records, records.tasks[position])
        if task.ending is None:
            return
        tasks.append((task, _STATES[task.ending.outcome]))
    keep(tasks)


def summarise_sweep(records: JobRecords) -> Overview | None:
    """Return a job's overview, if the job has one and has not changed since."""
    if len(records.tasks) < _FEWEST_TASKS:
        return None
    job = records.folder
    overview = files.read_if_whole(job.overview, Overview)
    if overview is None or overview.request != max(records.requests):
        return None
    is_unchanged = all(job.task(index).attempt_numbers() == numbers for index, numbers in overview.unended.items())
    return overview if is_unchanged else None
