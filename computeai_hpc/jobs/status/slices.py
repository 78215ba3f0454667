"""Plain words for how far a job with --time-min has come."""

from computeai_hpc.common.units import format_duration, plural
from computeai_hpc.runtime.supervisor import slices
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Outcome


def describe_slices(task: TaskRecords) -> str | None:
    """Say how much of its time the task has had, and what its next slice asks for."""
    plan = task.plan
    attempts = task.list_attempts(task.number)
    if not plan.allocation.min_seconds or not plan.recovery.total_seconds or not attempts:
        return None
    had = format_duration(sum(attempt.seconds for attempt in attempts))
    total = format_duration(plan.recovery.total_seconds)
    text = f"It has had {had} of {total}, in {plural(len(attempts), 'slice')}."
    if not _has_new_job(task):
        return text
    wanted = slices.read_next(task)
    if wanted.min_seconds <= plan.allocation.min_seconds:
        return text
    least = format_duration(wanted.min_seconds)
    return f"{text} The next is to have at least {least}, since {_explain_longer_slice(task)}."


def _has_new_job(task: TaskRecords) -> bool:
    """Return whether a new Slurm job waits to run the next slice. A requeued job cannot ask for another length."""
    last = task.last
    if last is None or last.ended is None or task.recorded_ending:
        return False
    has_finished_slice = last.ended.cause is Cause.TIME_LIMIT and last.ended.outcome is Outcome.AGAIN
    return has_finished_slice and last.started.slurm_id in task.records.handovers


def _explain_longer_slice(task: TaskRecords) -> str:
    attempts = task.list_attempts(task.number)
    if slices.is_seen_to_start_over(attempts[-1]):
        return "the script does not resume"
    if len(attempts) + 1 >= task.plan.recovery.max_attempts:
        return "it is the last that --max-attempts allows"
    return "a shorter one left no newer checkpoint"
