"""A task's metrics as curves for TensorBoard, each with whole-numbered steps that only rise."""

from itertools import pairwise
from typing import NamedTuple

import msgspec

from computeai_hpc.jobs.results import redaction
from computeai_hpc.runtime.checkpoints.scan import find_logs
from computeai_hpc.runtime.metrics import table
from computeai_hpc.runtime.metrics.merging import By
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.runtime.metrics.sources import Kind, Sources
from computeai_hpc.storage.workspace.history import TaskRecords


class CurvePoint(NamedTuple):
    place: int
    time: float
    value: float | None  # None stands for NaN and infinity.


class MetricCurve(NamedTuple):
    axis: By
    points: list[CurvePoint]


class TaskSeries(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    parameters: dict[str, str]
    started: float
    curves: dict[str, MetricCurve]
    notes: list[str]
    ended_attempts: int | None  # While the task has so many attempts, its curves stay. None means that it runs.


def count_ended_attempts(task: TaskRecords) -> int | None:
    """Return how many attempts a task has had, or None while the last of them may add metrics."""
    if task.attempts and not (task.attempts[-1].ended or task.final_state):
        return None
    return len(task.attempts)


def read_series(task: TaskRecords, by: By | None, kind: Kind | None, most_points: int) -> TaskSeries:
    """Read the curves of a task that has started, from the source that `metrics` would use."""
    ended_attempts = count_ended_attempts(task)
    started = task.attempts[0].started.time
    sources = Sources(task, find_logs(task))
    goal = task.plan.told_goal
    source = table.choose(sources, by, goal.metric if goal else None, kind)
    curves: dict[str, MetricCurve] = {}
    if source:
        by_step = _collect(table.read_source(task, source, "step"), "step", started)
        by_epoch = _collect(table.read_source(task, source, "epoch"), "epoch", started)
        for name in sorted(by_step.keys() | by_epoch.keys()):
            axis, points = _choose_curve(by_step.get(name, []), by_epoch.get(name, []), by)
            if points:
                curves[name] = MetricCurve(axis, _thin_out(points, most_points))
    parameters = task.records.parameters(task.index)
    return TaskSeries(
        name=task.name,
        parameters={name: redaction.show_setting(name, value) for name, value in parameters.items()},
        started=started,
        curves=curves,
        notes=table.notes_on(sources, source),
        ended_attempts=ended_attempts,
    )


def _collect(rows: list[MetricsRow], axis: By, started: float) -> dict[str, list[CurvePoint]]:
    """Return each metric's points. A row without a time gets that of the row before, since TensorBoard needs one."""
    points: dict[str, list[CurvePoint]] = {}
    time = started
    for row in rows:
        time = row.time or time
        place = getattr(row, axis)
        if place is not None:
            for name, value in row.values.items():
                points.setdefault(name, []).append(CurvePoint(place, time, value))
    return points


def _choose_curve(by_step: list[CurvePoint], by_epoch: list[CurvePoint], wanted: By | None) -> MetricCurve:
    """Prefer the axis with more points. Steps that begin anew in each epoch would double back, and are never used."""
    steps_rise = all(point.place < following.place for point, following in pairwise(by_step))
    if not steps_rise:
        by_step = []
    if wanted == "epoch" and by_epoch:
        return MetricCurve("epoch", by_epoch)
    if by_step and (wanted == "step" or len(by_step) >= len(by_epoch)):
        return MetricCurve("step", by_step)
    return MetricCurve("epoch", by_epoch)


def _thin_out(points: list[CurvePoint], most: int) -> list[CurvePoint]:
    """Return evenly spaced points, with the first and the last among them."""
    if len(points) <= most:
        return points
    return [points[number * (len(points) - 1) // (most - 1)] for number in range(most)]
