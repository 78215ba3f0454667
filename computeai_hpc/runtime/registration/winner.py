"""Which task of a sweep is the best. `metrics` and the terminal UI rank by the same scores."""

from typing import NamedTuple

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.registration.selection import Pick, TaskResult
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import TaskScore
from computeai_hpc.storage.workspace.history import TaskRecords


class NoWinnerError(ComputeAIError):
    """The job has left models, and none of them can be named as its result."""


class _TaskWithModel(NamedTuple):
    history: TaskRecords
    pick: Pick
    score: TaskScore


def score_task(result: TaskResult) -> TaskScore:
    """Return the score by which a task is ranked among those of its sweep."""
    history = result.history
    # A stopped trial competes with the model that it has saved, if any.
    has_result = history.has_completed or (history.is_stopped and result.pick is not None)
    has_failed = history.recorded_ending and not has_result
    values = result.ranking_row.values
    is_nan = result.has_diverged and result.pick is None
    return TaskScore(values, has_failed or is_nan, history.plan.told_goal)


def choose_best(histories: list[TaskRecords]) -> tuple[TaskRecords, Pick] | None:
    """Return the best of these tasks with its model, or None if none has left a model."""
    tasks = _list_tasks_with_models(histories)
    if not tasks:
        return None
    if len(tasks) == 1:
        return tasks[0].history, tasks[0].pick
    goal = goals.goal_among([task.score for task in tasks])
    if goal is None:
        _refuse_if_any_has_metrics(tasks)
        winner = tasks[0]
        reason = "of the first task, since no task has metrics"
    else:
        winner = min(tasks, key=lambda task: task.score.place(goal))
        reason = f"of the task with {goal}"
    return winner.history, winner.pick._replace(why=f"{winner.pick.why}, {reason}")


def _list_tasks_with_models(histories: list[TaskRecords]) -> list[_TaskWithModel]:
    """Return the tasks that have left a sound model. Raise NoWinnerError if there were only models that are NaN."""
    tasks = []
    has_diverged = False
    for history in histories:
        result = TaskResult(history)
        if result.pick:
            tasks.append(_TaskWithModel(history, result.pick, score_task(result)))
        if result.has_diverged:
            has_diverged = True
    if not tasks and has_diverged:
        raise NoWinnerError("every model that it saved is NaN")
    return tasks


def _refuse_if_any_has_metrics(tasks: list[_TaskWithModel]) -> None:
    """Ask the user to choose, where the tasks have metrics and no metric's name says which direction is better."""
    names = sorted({name for task in tasks for name in task.score.values})
    if not names:
        return
    metric = next(filter(goals.is_held_out, names), names[0])
    sweep = tasks[0].history.job.name
    raise NoWinnerError(
        f"it is not clear whether a lower or a higher {metric} makes the best task",
        fix=f"computeai metrics {sweep} --sort {metric}:min, and then computeai models add {sweep}/N",
    )
