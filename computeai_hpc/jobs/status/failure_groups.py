"""Group the failed tasks of a sweep by what went wrong."""

import re
from collections import defaultdict
from typing import TYPE_CHECKING

import msgspec

from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.records import Cause

if TYPE_CHECKING:
    from computeai_hpc.jobs.status.reports import TaskStatus


class FailureGroup(msgspec.Struct, frozen=True, kw_only=True):
    cause: Cause | None
    error: str  # The last line of the first task's error.
    count: int
    tasks: str
    example: str


def _read_last_error(task: "TaskStatus") -> str:
    failure = task.attempts[-1].failure if task.attempts else None
    if failure is None:
        return ""
    last_line = failure.tail.rpartition("\n")[2]
    return last_line[:200] or f"exit status {failure.code}"


def group_failures(tasks: list["TaskStatus"]) -> list[FailureGroup]:
    """Group the failed tasks by cause and error, largest group first. Numbers in an error make no difference."""
    groups = defaultdict[tuple[Cause | None, str], list["TaskStatus"]](list)
    for task in tasks:
        if task.state is JobState.FAILED:
            without_numbers = re.sub(r"[-+.\de]*\d", "", _read_last_error(task))
            groups[task.cause, without_numbers].append(task)
    return [
        FailureGroup(
            cause=members[0].cause,
            error=_read_last_error(members[0]),
            count=len(members),
            tasks=str(TaskSet.from_numbers(task.task for task in members)),
            example=members[0].name,
        )
        for members in sorted(groups.values(), key=len, reverse=True)
    ]
