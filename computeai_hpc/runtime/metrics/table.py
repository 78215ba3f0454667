"""A task's metrics as one table."""

from itertools import islice

import msgspec

from computeai_hpc.runtime.metrics import merging, sources
from computeai_hpc.runtime.metrics.merging import By
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.runtime.metrics.sources import Kind, MetricsSource, Sources
from computeai_hpc.spec import goals
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Continued, ResumePoint


class MetricsTable(msgspec.Struct, frozen=True, kw_only=True):
    rows: list[MetricsRow] = []
    source: str | None = None
    notes: list[str] = []

    @property
    def last(self) -> MetricsRow:
        """Return the last place, with the last value of each metric."""
        if not self.rows:
            return MetricsRow()
        values = {name: value for row in self.rows for name, value in row.values.items()}
        return MetricsRow(self.rows[-1].epoch, self.rows[-1].step, values)


def first_rows(attempt: AttemptRecords, count: int) -> list[MetricsRow]:
    """Return the first rows that an attempt logged or printed, without reading the rest."""
    logged = list(islice(sources.recorded(attempt.folder, "logged"), count))
    return logged or list(islice(sources.printed(attempt), count))


def choose(
    all_sources: Sources, by: By | None = None, metric: str | None = None, kind: Kind | None = None
) -> MetricsSource | None:
    """Return the best source that has what is asked for, or else the best."""

    def suits(source: MetricsSource) -> bool:
        has_metric = metric is None or goals.match_metric(metric, source.names)
        return bool(has_metric and (by is None or any(getattr(row, by) is not None for row in source.rows)))

    if kind:
        return all_sources.best(lambda source: source.kind == kind)
    return all_sources.best(suits) or all_sources.best()


def notes_on(all_sources: Sources, source: MetricsSource | None) -> list[str]:
    """Return what the user should know about a source, and about the files that could not be read."""
    notes = source.notes if source else []
    return notes + [f"Not read: {problem}." for problem in all_sources.unread]


def read_source(history: TaskRecords, source: MetricsSource, by: By | None = None) -> list[MetricsRow]:
    """Return the rows of one source, one for each epoch or step."""
    return merging.table(_up_to_resume_point(history, source), by)


def read_task_metrics(
    history: TaskRecords, logs: list[str], by: By | None = None, metric: str | None = None, kind: Kind | None = None
) -> MetricsTable:
    """Return a task's metrics from its best source. `logs` are its files that may hold some."""
    all_sources = Sources(history, logs)
    told = history.plan.told_goal
    if told and not metric:
        metric = told.metric
    source = choose(all_sources, by, metric, kind)
    notes = notes_on(all_sources, source)
    if source is None:
        return MetricsTable(notes=notes)
    return MetricsTable(rows=read_source(history, source, by), source=source.label, notes=notes)


def _up_to_resume_point(history: TaskRecords, source: MetricsSource) -> list[MetricsRow]:
    """Drop the rows that are lost with the last interruption, while the resumed script has given none of its own."""
    point = _find_resume_point(history)
    if point is None or _may_have_rows_of(source, history.attempts[-1].number):
        return source.rows
    if point.step is not None:
        return _rows_up_to(source.rows, "step", point.step)
    if point.epoch is None:
        return source.rows
    prints_one_higher = 0 not in source.epochs and 0 in history.first_epochs_saved
    last_epoch = point.epoch + 1 if prints_one_higher else point.epoch
    return _rows_up_to(source.rows, "epoch", last_epoch)


def _find_resume_point(history: TaskRecords) -> ResumePoint | None:
    """Return the checkpoint that the last attempt was offered, if the script went on from that one."""
    if not history.attempts:
        return None
    last = history.attempts[-1]
    point = last.offered
    if point and isinstance(last.verdict, Continued) and last.verdict.path in (None, point.path):
        return point
    return None


def _may_have_rows_of(source: MetricsSource, attempt: int) -> bool:
    return any(run.rows and run.attempt in (None, attempt) for series in source.series for run in series)


def _rows_up_to(rows: list[MetricsRow], by: By, last: int) -> list[MetricsRow]:
    return [row for row in rows if getattr(row, by) is None or getattr(row, by) <= last]
