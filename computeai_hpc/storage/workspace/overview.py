"""The totals of a large sweep that has ended, so that listing jobs need not read its tasks.

The last supervisor writes them, or else the first client that reads the whole sweep.
"""

from collections import Counter
from contextlib import suppress

import msgspec

from computeai_hpc.common import files
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Outcome

_FEWEST_TASKS = 20
_STATES = {Outcome.DONE: "COMPLETED", Outcome.FAILED: "FAILED", Outcome.CANCELLED: "CANCELLED"}


class Overview(msgspec.Struct, frozen=True, kw_only=True):
    request: int  # A later one, such as a resume, makes this void.
    counts: dict[str, int]  # The tasks in each state.
    attempts: int
    seconds: float
    unended: dict[int, list[int]]  # The attempts of the tasks that recorded no ending, which may be requeued by hand.


def keep(tasks: list[tuple[TaskRecords, str]]) -> None:
    """Write the overview of all of a sweep's tasks, each with its last state."""
    records = tasks[0][0].records
    if len(tasks) < _FEWEST_TASKS:
        return
    attempts = [attempt for history, _ in tasks for attempt in history.attempts]
    unended = (history for history, _ in tasks if not history.ending and not history.cancelled)
    overview = Overview(
        request=max(records.requests),
        counts=Counter(state for _, state in tasks),
        attempts=len(attempts),
        seconds=sum(attempt.seconds for attempt in attempts),
        unended={history.index: [attempt.number for attempt in history.attempts] for history in unended},
    )
    with suppress(OSError):
        records.folder.overview.parent.mkdir(exist_ok=True)
        files.replace(records.folder.overview, overview)


def keep_if_last(job: JobFolder) -> None:
    """Write it if every task has recorded its ending."""
    records = JobRecords(job)
    tasks = []
    # An unfinished task is met soonest from the end.
    for position in reversed(range(len(records.tasks))):
        history = TaskRecords(records, records.tasks[position])
        if history.ending is None:
            return
        tasks.append((history, _STATES[history.ending.outcome]))
    keep(tasks)


def summarise_sweep(records: JobRecords) -> Overview | None:
    job = records.folder
    kept = files.read_if_whole(job.overview, Overview) if len(records.tasks) >= _FEWEST_TASKS else None
    if kept is None or kept.request != max(records.requests):
        return None
    is_unchanged = all(job.task(index).attempt_numbers() == numbers for index, numbers in kept.unended.items())
    return kept if is_unchanged else None
