"""What `status` says of a search: why a trial was stopped, and what has kept the search from working."""

from collections.abc import Iterator

from computeai_hpc.common.units import format_duration, plural
from computeai_hpc.errors import nearest
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Cause, GoalMissing

_MOST_NAMES = 8
_LONGEST_LIST = 200


def summarise_stop(task: TaskRecords, cause: Cause) -> tuple[str, str]:
    """Return why a task was stopped, and what to type to go on."""
    if cause is Cause.BUDGET:
        what = "It was stopped" if task.last else "It did not start"
        return f"{what}, since the sweep's {_describe_budget(task)} was spent.", _suggest_more_budget(task, task.name)
    reason = task.ending.detail if task.ending else ""
    return f"It was stopped early. {reason}".strip(), f"computeai resume {task.name}"


def _describe_budget(task: TaskRecords) -> str:
    return f"budget of {format_duration(task.plan.stopping.budget or 0)} of GPU time"


def suggest_for_stopped_sweep(tasks: list[tuple[TaskRecords, TaskState]]) -> str:
    """Return what to type next for a sweep in which no task has completed."""
    name = tasks[0][0].job.name
    unpaid = next((task for task, state in tasks if state.cause is Cause.BUDGET), None)
    return _suggest_more_budget(unpaid, name) if unpaid else f"computeai resume {name} --stopped"


def _suggest_more_budget(task: TaskRecords, name: str) -> str:
    return f"computeai resume {name} --budget {format_duration(2 * (task.plan.stopping.budget or 0))}"


def describe_spending(tasks: list[tuple[TaskRecords, TaskState]]) -> str:
    """Return a sentence on a sweep's budget, with a space before it, or nothing."""
    latest = max((task for task, _ in tasks), key=lambda task: task.number)
    if not latest.plan.stopping.budget:
        return ""
    spent = latest.folder.search.count_spent() + latest.plan.stopping.unclaimed
    verb = "used or claimed" if any(state.is_live for _, state in tasks) else "used"
    text = f" It has {verb} {format_duration(spent)} of its {_describe_budget(latest)}"
    stopped = sum(state.tasks for _, state in tasks if state.cause is Cause.BUDGET)
    return f"{text}, which has stopped {plural(stopped, 'task')}." if stopped else f"{text}."


def warn_of_tasks(tasks: list[TaskRecords]) -> Iterator[str]:
    """Name the tasks that have not reported the goal, and those for which the sampler has failed."""
    yield from _warn_of_missing_goal(tasks)
    trials = {task.index: task.records.values.read_trial(task.index) for task in tasks}
    problems = {index: trial.problem for index, trial in trials.items() if trial and trial.problem}
    if problems:
        reason = next(iter(problems.values()))
        yield f"The sampler failed, so these tasks have random values: {_format_numbers(list(problems))}. ({reason})"


def _warn_of_missing_goal(tasks: list[TaskRecords]) -> Iterator[str]:
    goal = tasks[0].plan.goal
    if goal is None:
        return
    records = {task.index: task.attempts[-1].last(GoalMissing) for task in tasks if task.attempts}
    missing = {index: record for index, record in records.items() if record and record.is_missing}
    if not missing:
        return
    names = sorted({name for record in missing.values() for name in record.metrics})
    who = f"These tasks have not reported {goal.metric}: {_format_numbers(list(missing))}."
    if tasks[0].records.sweep is None:
        who = f"It has not reported {goal.metric}."
    elif tasks[0].plan.stopping.stop_early:
        who += " Such a task is never stopped early."
    reported = f"The metrics that were found are: {', '.join(names[:_MOST_NAMES]) or 'none'}."
    meant = nearest(goal.metric, names)
    yield f"{who} {reported} Did you mean --goal {meant}?" if meant else f"{who} {reported}"


def _format_numbers(numbers: list[int]) -> str:
    return str(TaskSet.from_numbers(numbers))[:_LONGEST_LIST]
