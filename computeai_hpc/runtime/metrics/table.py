"""A task's metrics as one table."""

from itertools import islice

import msgspec

from computeai_hpc.runtime.metrics import merging, sources
from computeai_hpc.runtime.metrics.merging import By
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.runtime.metrics.sources import Kind, MetricsSource, Sources
from computeai_hpc.spec import goals
from computeai_hpc.storage.workspace.history import AttemptRecords, TaskRecords
from computeai_hpc.storage.workspace.records import Continued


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
    every: Sources, by: By | None = None, metric: str | None = None, kind: Kind | None = None
) -> MetricsSource | None:
    """Return the best source that has what is asked for, or else the best."""

    def suits(source: MetricsSource) -> bool:
        has_metric = metric is None or goals.meanings(metric, source.names)
        return bool(has_metric and (by is None or any(getattr(row, by) is not None for row in source.rows)))

    if kind:
        return every.best(lambda source: source.kind == kind)
    return every.best(suits) or every.best()


def notes_on(every: Sources, source: MetricsSource | None) -> list[str]:
    return [*(source.notes if source else []), *(f"Not read: {problem}." for problem in every.unread)]


def read_source(history: TaskRecords, source: MetricsSource, by: By | None = None) -> list[MetricsRow]:
    return merging.table(_up_to_resume_point(history, source), by)


def read_task_metrics(
    history: TaskRecords, logs: list[str], by: By | None = None, metric: str | None = None, kind: Kind | None = None
) -> MetricsTable:
    every = Sources(history, logs)
    source = choose(every, by, metric or history.plan.checkpoints.keep_best, kind)
    notes = notes_on(every, source)
    if source is None:
        return MetricsTable(notes=notes)
    return MetricsTable(rows=read_source(history, source, by), source=source.label, notes=notes)


def _up_to_resume_point(history: TaskRecords, source: MetricsSource) -> list[MetricsRow]:
    """Drop the rows that are lost with the last interruption, while the resumed script has given none of its own."""
    last = history.attempts[-1] if history.attempts else None
    point = last.offered if last and isinstance(last.verdict, Continued) else None
    runs = [run for series in source.series for run in series if run.rows]
    if not (last and point) or any(run.attempt in (None, last.number) for run in runs):
        return source.rows
    if isinstance(last.verdict, Continued) and last.verdict.path not in (None, point.path):
        return source.rows
    if point.step is not None:
        return [row for row in source.rows if row.step is None or row.step <= point.step]
    if point.epoch is None:
        return source.rows
    # A script may print epoch + 1 and save epoch.
    shift = int(0 not in source.epochs and 0 in history.first_epochs_saved)
    return [row for row in source.rows if row.epoch is None or row.epoch <= point.epoch + shift]
