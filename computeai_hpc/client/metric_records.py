"""Gather what `computeai metrics` shows as flat records, which become a table, a plot, CSV or JSON."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from computeai_hpc.client import Client
from computeai_hpc.errors import ComputeAIError, InputError, nearest
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Goal, Metrics

if TYPE_CHECKING:
    from computeai_hpc.client.types import JobStatus, MetricsGrouping, MetricsSource, TaskMetrics

Record = dict[str, Any]
SOURCES = ("logged", "probe", "tensorboard", "csv", "trainer-state", "printed")
_USAGE = ("host", "seconds", "cpus", "memory", "gpu_percent", "gpu_memory")


class MetricsQuery(NamedTuple):
    """The options of `computeai metrics` that decide what is read."""

    plot: str | None
    by: MetricsGrouping | None
    sort: str | None
    source: MetricsSource | None
    usage: bool

    @property
    def asks_for_rows(self) -> bool:
        """Return whether an option asks for each task's own rows, rather than for a sweep's ranking."""
        return self.plot is not None or bool(self.usage or self.by or self.source)

    @property
    def metric(self) -> str | None:
        """Return the metric that the user has named, so that a source which has it is preferred."""
        typed = self.plot or self.sort or ""
        return typed.lower().partition(":")[0] or None


class MetricRecords(NamedTuple):
    records: list[Record]
    notes: list[str]
    needs_job_column: bool


def read(client: Client, jobs: list[JobStatus], query: MetricsQuery) -> MetricRecords:
    """Return a record for each task of a sweep, or else for each epoch, step or sample of usage."""
    if any(job.tasks for job in jobs) and not query.asks_for_rows:
        return _rank_tasks(client, jobs, query.sort)
    tasks = _list_started_tasks(jobs)
    notes: list[str] = []
    if query.usage:
        records = _read_usage(client, tasks)
    else:
        records, notes = _read_rows(client, tasks, query)
    if query.sort:
        records = _sort_records(records, query.sort)
    return MetricRecords(records, notes, needs_job_column=len(tasks) > 1)


def has_finite_value(record: Record, metric: str) -> bool:
    value = record.get(metric)
    return isinstance(value, int | float) and math.isfinite(value)


def make_unknown_metric_error(metric: str, known: list[str], option: str) -> InputError:
    fix = ""
    if known:
        fix = f"{option} {nearest(metric, known) or known[0]}"
    return InputError(f'there is no metric "{metric}"', f"There are: {', '.join(known)}.", fix)


def _restore_nans(values: Metrics) -> dict[str, float]:
    """Turn None back into NaN, which a table must tell from a missing value. In JSON it is null again."""
    return {name: math.nan if value is None else value for name, value in values.items()}


def _parse_sort(sort: str, known: list[str]) -> Goal:
    goal = goals.parse_goal(sort, "--sort")
    if goal.metric in known:
        return goal
    meant = goals.match_metric(goal.metric, known)
    if not meant:
        raise make_unknown_metric_error(goal.metric, known, "--sort")
    return goal._replace(metric=meant[0])


def _rank_tasks(client: Client, jobs: list[JobStatus], sort: str | None) -> MetricRecords:
    """Return a record for each task, the winner first."""
    tasks: list[TaskMetrics] = []
    states: dict[str, str] = {}
    for job in jobs:
        tasks += client.jobs.scores(job.id)
        states[job.name] = job.state
        states |= {task.name: task.state for task in job.tasks}
    notes = _list_task_notes(tasks)
    notes += _sort_tasks(tasks, sort)
    parameters = {name for task in tasks for name in task.parameters}
    records = [_make_task_record(task, states.get(task.name, ""), parameters) for task in tasks]
    return MetricRecords(records, notes, needs_job_column=True)


def _list_task_notes(tasks: list[TaskMetrics]) -> list[str]:
    sources = [task.source for task in tasks if task.source]
    notes = [f"From {sources[0]}."] if sources else []
    for task in tasks:
        notes += [f"{task.name}: {note}" for note in task.notes]
    return notes


def _list_metrics(tasks: list[TaskMetrics]) -> list[str]:
    return list(dict.fromkeys(name for task in tasks for name in task.score.values))


def _choose_goal(tasks: list[TaskMetrics], sort: str | None) -> Goal | None:
    if sort:
        return _parse_sort(sort.removeprefix("last_"), _list_metrics(tasks))
    return goals.goal_among([task.score for task in tasks])


def find_best(tasks: list[TaskMetrics], sort: str | None) -> TaskMetrics:
    """Return the task that the ranking puts first, or raise an error if the tasks cannot be ranked."""
    known = _list_metrics(tasks)
    if not known:
        raise ComputeAIError("no task has reported a metric", fix="again once a task has printed or logged one")
    goal = _choose_goal(tasks, sort)
    if goal is None:
        title = "no metric's name tells whether lower or higher is better"
        raise InputError(title, f"There are: {', '.join(known)}.", f"--sort {known[0]}:min, or {known[0]}:max")
    best = min(tasks, key=lambda task: task.score.place(goal))
    if best.score.values.get(goal.metric) is None:
        raise ComputeAIError(f"no task has a finite {goal.metric}")
    return best


def _sort_tasks(tasks: list[TaskMetrics], sort: str | None) -> list[str]:
    """Sort the tasks in place, the winner first, and return notes that say how they were ranked."""
    goal = _choose_goal(tasks, sort)
    if goal:
        tasks.sort(key=lambda task: task.score.place(goal))
        return [f"Ranked by {goal}, of the model that each task leaves."]
    if _list_metrics(tasks):
        return ["Not ranked, since no name tells which way is better. Try: --sort METRIC:min, or METRIC:max"]
    return []


def _make_task_record(task: TaskMetrics, state: str, parameters: set[str]) -> Record:
    """Return a task's record. Names that clash get a prefix: a script may log its own lr, which is a parameter too."""
    own_columns = {"job": task.name, "state": state}
    record: Record = dict(own_columns)
    for name, given in task.parameters.items():
        column = f"given_{name}" if name in own_columns else name
        record[column] = given
    results = {"epoch": task.epoch, "step": task.step} | _restore_nans(task.score.values)
    for name, value in results.items():
        column = f"last_{name}" if name in own_columns or name in parameters else name
        record[column] = value
    return record


def _list_started_tasks(jobs: list[JobStatus]) -> list[tuple[str, str]]:
    """Return the name and the reference of each plain job, and of each task of a sweep that has started."""
    tasks = []
    for job in jobs:
        if job.tasks:
            tasks += [(task.name, f"{job.id}/{task.task}") for task in job.tasks if task.attempts]
        else:
            tasks.append((job.name, job.id))
    return tasks


def _read_usage(client: Client, tasks: list[tuple[str, str]]) -> list[Record]:
    return [
        {"job": name, "attempt": node.attempt} | {column: getattr(node.sample, column) for column in _USAGE}
        for name, reference in tasks
        for node in client.jobs.usage(reference)
    ]


def _read_rows(client: Client, tasks: list[tuple[str, str]], query: MetricsQuery) -> tuple[list[Record], list[str]]:
    """Return a record for each epoch or step of each task, and notes."""
    records = []
    notes = []
    for name, reference in tasks:
        table = client.jobs.metrics(reference, query.by, query.metric, query.source)
        prefix = f"{name}: " if len(tasks) > 1 else ""
        if table.source:
            notes.append(f"{prefix}From {table.source}.")
        notes += [prefix + note for note in table.notes]
        for row in table.rows:
            position: Record = {"job": name, "epoch": row.epoch, "step": row.step}
            if row.progress is not None:
                position["epochs_done"] = row.epochs_done
            # The position's columns come first, and a metric of the same name does not replace them.
            records.append(position | _restore_nans(row.values) | position)
    return records, notes


def _sort_records(records: list[Record], sort: str) -> list[Record]:
    """Return the records with the best first, and those that lack the metric last."""
    known = [name for record in records for name, value in record.items() if isinstance(value, float)]
    goal = _parse_sort(sort, list(dict.fromkeys(known)))
    ranked = [record for record in records if has_finite_value(record, goal.metric)]
    unranked = [record for record in records if not has_finite_value(record, goal.metric)]
    return sorted(ranked, key=goal.rank) + unranked
