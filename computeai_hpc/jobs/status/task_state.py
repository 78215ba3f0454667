"""The state of one task: by its own records where they settle it, and else by its scheduler."""

from typing import NamedTuple

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.schedulers.base import Presence
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.cluster.schedulers.slurm.states import JobState, has_ended, translate
from computeai_hpc.runtime.supervisor import causes
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Ended, Limit, Outcome, Stopping

_OUTCOMES = {
    Outcome.DONE: JobState.COMPLETED,
    Outcome.FAILED: JobState.FAILED,
    Outcome.CANCELLED: JobState.CANCELLED,
    Outcome.STOPPED: JobState.STOPPED,
}
_STATES_BY_CAUSE = {
    Cause.CANCELLED: JobState.CANCELLED,
    Cause.STOPPED_EARLY: JobState.STOPPED,
    Cause.BUDGET: JobState.STOPPED,
}


class TaskState(NamedTuple):
    """The state of a task, and for one that has ended, the reason."""

    state: JobState
    cause: Cause | None = None
    limit: Limit | None = None
    entry: QueueEntry | None = None
    settled: bool = False  # No later query can change the state.
    slurm_state: str | None = None  # An ending that only Slurm knows, and will forget.
    tasks: int = 1  # In a brief report, one task stands for all those that wait with it.

    @property
    def is_live(self) -> bool:
        """Return whether the task waits or runs."""
        return self.state in (JobState.PENDING, JobState.RUNNING)


def needs_slurm(task: TaskRecords) -> bool:
    """Return whether it takes a look at the queue to know the task's state."""
    return make_scheduler(task.plan.scheduler).has_queue and not task.recorded_ending


def read_task_state(task: TaskRecords, queue: Queue) -> TaskState:
    """Return the task's state. The scheduler is asked only if the records show no ending."""
    recorded = _read_recorded_ending(task)
    if recorded:
        return recorded
    now = _ask_scheduler(task, queue.for_cluster(task.records.cluster))
    # These conclusions are drawn from what is absent, and a damaged record may hold it.
    is_inferred = now.cause in (Cause.NOT_SUBMITTED, Cause.NOT_STARTED) or now.limit is Limit.NO_WAY_BACK
    if is_inferred and task.records.damaged:
        return TaskState(JobState.UNKNOWN)
    return now


def _read_recorded_ending(task: TaskRecords) -> TaskState | None:
    ending = task.ending
    if ending:
        return TaskState(_OUTCOMES[ending.outcome], ending.cause, ending.limit, settled=True)
    if task.is_out_of_budget:
        return TaskState(JobState.STOPPED, Cause.BUDGET, settled=True)
    if task.cancelled:
        return TaskState(JobState.CANCELLED, Cause.CANCELLED, settled=True)
    dead_end = task.dead_end
    if dead_end and dead_end.barred:
        return TaskState(JobState.CANCELLED, Cause.DEPENDENCY, settled=True)
    if dead_end:
        last = task.last
        cause = last.ended.cause if last and last.ended else Cause.NOT_STARTED
        return TaskState(JobState.FAILED, cause, Limit.NO_WAY_BACK, settled=True)
    final_state = task.final_state
    if final_state:
        return _infer_ending(task, final_state.slurm_state)
    return None


def _ask_scheduler(task: TaskRecords, queue: Queue) -> TaskState:
    observed = make_scheduler(task.plan.scheduler).observe(task, queue)
    match observed.presence:
        case Presence.WAITING:
            return TaskState(JobState.PENDING, entry=observed.entry)
        case Presence.RUNNING:
            return TaskState(JobState.RUNNING, entry=observed.entry)
        case Presence.NO_NEWS:
            is_running = task.last and not task.last.ended
            return TaskState(JobState.RUNNING if is_running else JobState.PENDING)
        case Presence.NOT_SUBMITTED:
            return TaskState(JobState.FAILED, Cause.NOT_SUBMITTED, settled=observed.is_final)
        case Presence.JUST_ENDED:
            return read_task_state(task.again(), queue)
        case Presence.GONE:
            to_remember = observed.slurm_state if has_ended(observed.slurm_state) else None
            return _infer_ending(task, observed.slurm_state)._replace(slurm_state=to_remember)


def _infer_ending(task: TaskRecords, slurm_state: str) -> TaskState:
    """Return the state of a task that has left the scheduler with no final word from its supervisor."""
    last = task.last
    if last and last.ended:
        return _infer_between_attempts(task, last.ended, slurm_state)
    state, cause = translate(slurm_state)
    if last and state is not JobState.COMPLETED:
        return _infer_killed_attempt(task, last, cause)
    if cause is None:
        return TaskState(JobState.UNKNOWN)
    if cause is Cause.LOST:
        cause = Cause.NOT_STARTED
    return TaskState(state, cause, settled=True)


def _infer_between_attempts(task: TaskRecords, ended: Ended, slurm_state: str) -> TaskState:
    """Return the state of a task that was to start another attempt, and never did."""
    state, cause = translate(slurm_state)
    if cause is None and make_scheduler(task.plan.scheduler).has_queue:
        # The task may have been cancelled while it waited in the queue.
        return TaskState(JobState.UNKNOWN)
    # Slurm says COMPLETED of a user's own script that has ended in its grace time.
    if state is JobState.CANCELLED or (state is JobState.COMPLETED and ended.limit):
        return TaskState(state, cause, settled=True)
    return TaskState(JobState.FAILED, ended.cause, ended.limit or Limit.NO_WAY_BACK, settled=True)


def _infer_killed_attempt(task: TaskRecords, attempt: AttemptRecords, by_slurm: Cause | None) -> TaskState:
    """Return the state of a task whose supervisor died during an attempt. `by_slurm` is the cause that Slurm gives."""
    by_log = causes.in_slurm_log(task.scheduler_log(attempt))
    cause: Cause | None
    # Slurm's plain FAILED says less than any other source, and its log is surer about running out of memory.
    if by_slurm not in (None, Cause.LOST) and by_log is not Cause.OUT_OF_MEMORY:
        cause = by_slurm
    else:
        stopping = attempt.last(Stopping)
        by_supervisor = stopping.cause if stopping else None
        cause = by_log or by_supervisor or by_slurm
    if cause is None:
        return TaskState(JobState.UNKNOWN)
    state = _STATES_BY_CAUSE.get(cause, JobState.FAILED)
    return TaskState(state, cause, settled=by_slurm is not None)
