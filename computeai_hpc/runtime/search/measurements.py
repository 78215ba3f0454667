"""A trial's measurements of its goal, in order. Trials are compared after equal numbers of them."""

from typing import NamedTuple

from computeai_hpc.runtime.checkpoints.scan import find_logs
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.runtime.metrics.sources import MetricsSource, Sources
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Goal
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Resuming, StartedOver


class Measurements(NamedTuple):
    rows: list[MetricsRow]
    values: list[float | None]  # None stands for NaN and infinity.
    other_metrics: list[str]  # These are given only if the goal is not among the task's metrics.


def read_measurements(history: TaskRecords, goal: Goal, is_running: bool) -> Measurements:
    """Read the goal from the task's metrics, over all of its attempts."""
    # The script's own files are searched only if they are needed, since that lists its folders.
    found = _read_from(Sources(history, []), history, goal, is_running)
    return found if found.values else _read_from(Sources(history, find_logs(history)), history, goal, is_running)


def _read_from(sources: Sources, history: TaskRecords, goal: Goal, is_running: bool) -> Measurements:
    names: set[str] = set()
    for source in sources:
        metric = goal.find_in(source.names)
        if metric:
            rows = list_measured(_list_rows(source, history), metric, is_running)
            return Measurements(rows, [row.values[metric] for row in rows], [])
        names |= source.names
    return Measurements([], [], sorted(names))


def _list_rows(source: MetricsSource, history: TaskRecords) -> list[MetricsRow]:
    """Return a source's rows. Rows with no epoch or step do not show by themselves that the script has started over."""
    if any(row.has_place for row in source.rows):
        return source.rows
    first = max((attempt.number for attempt in history.attempts if _begins_afresh(attempt)), default=0)
    runs = (run for series in source.series for run in series if run.attempt is None or run.attempt >= first)
    return [row for run in runs for row in run.rows if row.values]


def _begins_afresh(attempt: AttemptRecords) -> bool:
    if attempt.verdict:
        return isinstance(attempt.verdict, StartedOver)
    resuming = attempt.last(Resuming)
    if resuming is None or resuming.point is None:
        return True
    return resuming.outlook is not None and resuming.outlook.way.starts_over


def list_measured(rows: list[MetricsRow], metric: str, is_running: bool) -> list[MetricsRow]:
    """Return the last row with the metric at each epoch or step.

    A value from before the first step says nothing of a trial, and neither does one from an epoch that is under way.
    """
    measured = [row for row in rows if metric in row.values]
    placed = [row for row in measured if row.has_place]
    if not placed:
        return measured
    by_place = {row.place: row for row in placed}
    if placed[0].step == 0:
        del by_place[placed[0].place]
    if is_running and _may_change(placed[-1], rows[-1], metric):
        by_place.pop(placed[-1].place, None)
    return list(by_place.values())


def _may_change(row: MetricsRow, newest: MetricsRow, metric: str) -> bool:
    """Return whether the script may give the metric again for the same epoch, as a progress bar does."""
    if row.step is not None or newest.epoch != row.epoch:
        return False
    is_mid_epoch = row.progress is not None and row.progress < 1
    return is_mid_epoch or not goals.is_held_out(metric)
