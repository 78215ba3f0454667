"""Which task of a sweep is the best. `metrics` and the terminal UI rank by the same standings."""

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.registration.selection import Pick, Result
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import TaskScore
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Outcome


class NoWinnerError(ComputeAIError):
    """The job has left models, and none of them can be named as its result."""


def standing_of(result: Result) -> TaskScore:
    history = result.history
    has_failed = history.recorded_ending and not (history.ending and history.ending.outcome is Outcome.DONE)
    values = result.standing.values
    is_nan = result.has_diverged and result.pick is None
    return TaskScore(values, has_failed or is_nan, history.plan.checkpoints.goal)


def best(histories: list[TaskRecords]) -> tuple[TaskRecords, Pick] | None:
    entrants: list[tuple[TaskRecords, Pick, TaskScore]] = []
    has_diverged = False
    for result in map(Result, histories):
        if result.pick:
            entrants.append((result.history, result.pick, standing_of(result)))
        has_diverged |= result.has_diverged
    if not entrants and has_diverged:
        raise NoWinnerError("every model that it saved is NaN")
    if len(entrants) < 2:
        return entrants[0][:2] if entrants else None
    goal = goals.goal_among([standing for _, _, standing in entrants])
    if goal is None:
        return _without_a_goal(entrants)
    history, pick, _ = min(entrants, key=lambda entrant: entrant[2].place(goal))
    return history, pick._replace(why=f"{pick.why}, of the task with {goal}")


def _without_a_goal(entrants: list[tuple[TaskRecords, Pick, TaskScore]]) -> tuple[TaskRecords, Pick]:
    history, pick, _ = entrants[0]
    names = sorted({name for _, _, standing in entrants for name in standing.values})
    if not names:
        return history, pick._replace(why=f"{pick.why}, of the first task, since no task has metrics")
    metric = next(filter(goals.is_held_out, names), names[0])
    sweep = history.job.name
    raise NoWinnerError(
        f"it is not clear whether a lower or a higher {metric} makes the best task",
        fix=f"computeai metrics {sweep} --sort {metric}:min, and then computeai models add {sweep}/N",
    )
