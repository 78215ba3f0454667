"""What a job has produced: its checkpoints and its metrics."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import msgspec

from computeai_hpc.common import files
from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.scan import logs_of, scan_task
from computeai_hpc.runtime.checkpoints.scores import Scores
from computeai_hpc.runtime.metrics import sources, table
from computeai_hpc.runtime.metrics.merging import By
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.runtime.metrics.sources import Kind
from computeai_hpc.runtime.metrics.table import MetricsTable
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.runtime.registration import winner
from computeai_hpc.runtime.registration.selection import Result
from computeai_hpc.runtime.resuming import fits, outlook
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import TaskScore
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import UsageSample


class CheckpointReport(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    epoch: int | None = None
    step: int | None = None
    size: int
    modified: float
    intact: bool
    problem: str | None = None
    resumes: bool = False  # the one that the next attempt would be given
    by_probe: bool = False  # The probe saved it, and removes it when the job completes.
    loss: float | None = None
    accuracy: float | None = None
    metrics: dict[str, float | None] = {}


class TaskMetrics(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    parameters: dict[str, str]
    epoch: int | None = None
    step: int | None = None
    standing: TaskScore
    source: str | None = None
    notes: list[str] = []


class Curves(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    parameters: dict[str, str]
    axis: By
    points: dict[str, list[tuple[int | float, float]]]  # by metric
    standing: TaskScore | None
    loss: str | None  # which of them is that
    accuracy: str | None
    interruptions: list[int]  # where on the axis each attempt but the last ended


class NodeUsage(msgspec.Struct, frozen=True):
    attempt: int
    sample: UsageSample


def headline(metrics: Mapping[str, object], kind: Literal["loss", "accuracy"]) -> str | None:
    """Name the one to show: a plain loss, or else one of held-out data."""
    pattern = "loss" if kind == "loss" else r"(?<![a-z])(acc(uracy)?|top-?1)(?![a-z])"
    names = [name for name in metrics if re.search(pattern, name) and goals.is_quality(name)]
    if kind == "loss" and "loss" in names:
        return "loss"
    return min(names, key=lambda name: (goals.is_summary(name), not goals.is_held_out(name), name), default=None)


def checkpoints(history: TaskRecords) -> list[CheckpointReport]:
    """Oldest first."""
    ledger = ProbeLog(history.task)
    scan = scan_task(history, ledger)
    catalog = Catalog(scan)
    found = catalog.all()
    chosen = catalog.choose(outlook.needs_epoch(history, ledger)).chosen
    starred = outlook.forecast_resume(history, scan.search, ledger, chosen).path
    scores = Scores(history, scan.logs, found)
    reports = []
    for checkpoint in found:
        with suppress(FileNotFoundError):  # pruned as we look
            metrics = scores.of(checkpoint)
            held_out = dict.fromkeys(filter(goals.is_held_out, metrics))
            report = CheckpointReport(
                path=checkpoint.path,
                epoch=checkpoint.epoch,
                step=checkpoint.step,
                size=checkpoint.size,
                modified=checkpoint.modified,
                intact=checkpoint.problem is None,
                problem=checkpoint.problem,
                resumes=checkpoint.path == starred,
                loss=metrics.get(headline(held_out, "loss") or headline(metrics, "loss") or ""),
                accuracy=metrics.get(headline(metrics, "accuracy") or ""),
                metrics=metrics,
            )
            reports.append(report)
    reports.sort(
        key=lambda report: (
            report.epoch is None and report.step is None,
            report.epoch or 0,
            report.step or 0,
            report.modified,
        )
    )
    for write in fits.autosaves(ledger):
        reports += _by_size(write.path, intact=True, resumes=write.path == starred, by_probe=True)
    for path in (path for attempt in history.attempts for path in attempt.set_aside):
        reports += _by_size(path, intact=False, problem="set aside")
    return reports


def _by_size(name: str, **fields: Any) -> list[CheckpointReport]:
    """Report a file or folder that is not among the script's own, unless it is gone."""
    path = Path(name)
    with suppress(FileNotFoundError):
        size = sum(part.lstat().st_size for part in (path.rglob("*") if path.is_dir() else [path]))
        return [CheckpointReport(path=name, size=size, modified=path.stat().st_mtime, **fields)]
    return []


def metrics(
    history: TaskRecords, by: By | None = None, metric: str | None = None, source: Kind | None = None
) -> MetricsTable:
    return (
        table.read_task_metrics(history, logs_of(history), by, metric, source) if history.attempts else MetricsTable()
    )


def standing(history: TaskRecords) -> TaskMetrics:
    """Return what a task is ranked by."""
    parameters = history.records.parameters(history.index)
    if not history.attempts:
        return TaskMetrics(name=history.name, parameters=parameters, standing=TaskScore({}))
    result = Result(history)
    return TaskMetrics(
        name=history.name,
        parameters=parameters,
        epoch=result.standing.epoch,
        step=result.standing.step,
        standing=winner.standing_of(result),
        source=result.scores.source.label if result.scores.source else None,
        notes=result.scores.notes,
    )


def _axis(rows: list[MetricsRow]) -> By:
    epochs = [row.epoch for row in rows]
    is_each_epoch = None not in epochs and len(set(epochs)) == len(epochs)
    return "epoch" if is_each_epoch or all(row.step is None for row in rows) else "step"


def curves(history: TaskRecords, with_standing: bool, most: int = 400) -> Curves:
    rows = metrics(history).rows
    axis = _axis(rows)
    points: dict[str, list[tuple[int | float, float]]] = {}
    for row in rows:
        place = row.step if axis == "step" else row.epochs_done
        for name, value in row.values.items():
            if value is not None and place is not None:
                points.setdefault(name, []).append((place, value))
    ends = []
    for before, after in pairwise(history.attempts):
        each = (list(sources.recorded(before.folder, stem)) for stem in ("logged", "seen", "parsed"))
        seen = [row for row in next(filter(None, each), []) if row.values]
        ends.append(getattr(seen[-1] if seen else after.offered, axis, None))
    return Curves(
        name=history.name,
        parameters=history.records.parameters(history.index),
        axis=axis,
        points={name: line[:: -(len(line) // most + 1)][::-1] for name, line in points.items()},
        standing=standing(history).standing if with_standing else None,
        loss=headline(points, "loss"),
        accuracy=headline(points, "accuracy"),
        interruptions=[end for end in ends if end is not None],
    )


def usage(history: TaskRecords) -> list[NodeUsage]:
    decoder = msgspec.json.Decoder(UsageSample)
    return [
        NodeUsage(attempt.number, sample)
        for attempt in history.attempts
        for path in sorted(attempt.folder.path.glob("usage-*.jsonl"))
        for sample in files.read_lines(path, decoder)
    ]
