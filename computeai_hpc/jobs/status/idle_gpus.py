"""Which running tasks have idle GPUs, as their supervisors have recorded."""

from collections.abc import Iterator

from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.common.units import format_duration
from computeai_hpc.jobs.status.shared_gpus import add_up_gpus
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import IdleGpus

_LONGEST_TASK_LIST = 200


def _find_flag(task: TaskRecords, state: TaskState) -> IdleGpus:
    if state.state is not JobState.RUNNING:
        return IdleGpus()
    attempt = task.last
    if attempt is None or attempt.ended:
        return IdleGpus()
    return attempt.last(IdleGpus) or IdleGpus()


def count(tasks: list[tuple[TaskRecords, TaskState]]) -> int:
    """Return how many GPUs of these tasks are idle now. No other file is read for this."""
    return add_up_gpus((task, _find_flag(task, state).count) for task, state in tasks)


def warn_of_task(task: TaskRecords, state: TaskState) -> Iterator[str]:
    """Yield the warning about a task's idle GPUs, if it has any."""
    flag = _find_flag(task, state)
    if not flag.count or task.last is None:
        return
    seconds = task.last.seconds
    idle_for = max(seconds - flag.since, task.plan.idle.flag_seconds or 1)
    sentences = [f"{_name_gpus(flag)} been idle for {format_duration(idle_for)}."]
    if task.plan.kind.runs_user_script:
        sentences.append("Only its first node is watched.")
    if flag.ends_at is not None:
        left = format_duration(max(flag.ends_at - seconds, 1))
        sentences.append(f"Unless a GPU gets work, the job is ended in about {left} (gpu_idle_timeout).")
    if flag.count < flag.of:
        sentences.append("If it cannot use them all, ask for fewer next time.")
    elif not task.plan.kind.is_service:
        sentences.append(f"It may hang, or run on the CPU. See: computeai logs {task.name}")
    yield " ".join(sentences)


def warn_of_sweep(tasks: list[tuple[TaskRecords, TaskState]]) -> Iterator[str]:
    """Yield one warning that names all the tasks with idle GPUs."""
    idle = [task.index for task, state in tasks if _find_flag(task, state).count]
    if idle:
        yield f"These tasks have idle GPUs: {str(TaskSet.from_numbers(idle))[:_LONGEST_TASK_LIST]}."


def _name_gpus(flag: IdleGpus) -> str:
    """Return the subject and the verb of a sentence about the idle GPUs."""
    if flag.of == 1:
        return "Its GPU has"
    if flag.count == flag.of:
        return f"All of its {flag.of:,} GPUs have"
    verb = "has" if flag.count == 1 else "have"
    return f"{flag.count:,} of its {flag.of:,} GPUs {verb}"
