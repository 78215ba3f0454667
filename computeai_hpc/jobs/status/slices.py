"""Plain words for how far a job with --time-min has come."""

from computeai_hpc.common.units import format_duration, plural
from computeai_hpc.runtime.supervisor import slices
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Cause


def describe_slices(task: TaskRecords) -> str | None:
    """Say how much of its time the task has had, and what its next slice asks for."""
    plan = task.plan
    attempts = task.list_attempts(task.number)
    if not plan.allocation.min_seconds or not plan.recovery.total_seconds or not attempts:
        return None
    had = format_duration(sum(attempt.seconds for attempt in attempts))
    total = format_duration(plan.recovery.total_seconds)
    text = f"It has had {had} of {total}, in {plural(len(attempts), 'slice')}."
    ended = attempts[-1].ended
    if ended is None or ended.cause is not Cause.TIME_LIMIT or task.recorded_ending:
        return text
    wanted = slices.read_next(task)
    if wanted.min_seconds <= plan.allocation.min_seconds:
        return text
    least = format_duration(wanted.min_seconds)
    return f"{text} The next is to have at least {least}, since {_explain_longer_slice(task)}."


def _explain_longer_slice(task: TaskRecords) -> str:
    attempts = task.list_attempts(task.number)
    if slices.is_seen_to_start_over(attempts[-1]):
        return "the script does not resume"
    if len(attempts) + 1 >= task.plan.recovery.max_attempts:
        return "it is the last that --max-attempts allows"
    return "a shorter one left no newer checkpoint"
