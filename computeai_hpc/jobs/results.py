"""What a job has produced: its checkpoints and its metrics."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import msgspec

from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.scan import logs_of, of_task
from computeai_hpc.runtime.checkpoints.scores import Scores
from computeai_hpc.runtime.metrics import table
from computeai_hpc.runtime.metrics.lines import Row
from computeai_hpc.runtime.resuming import fits, outlook
from computeai_hpc.runtime.seen.ledger import Ledger
from computeai_hpc.workspace import files
from computeai_hpc.workspace.history import History
from computeai_hpc.workspace.records import Usage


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


class TaskMetrics(msgspec.Struct, frozen=True):
    name: str
    parameters: dict[str, str]
    last: Row


class Curves(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    parameters: dict[str, str]
    axis: table.By
    points: dict[str, list[tuple[int, float]]]  # by metric
    loss: str | None  # which of them is that
    accuracy: str | None
    interruptions: list[int]  # where on the axis each attempt but the last ended


class NodeUsage(msgspec.Struct, frozen=True):
    attempt: int
    sample: Usage


def headline(metrics: Mapping[str, object], kind: Literal["loss", "accuracy"]) -> str | None:
    """The name of the plain one if there is one, else the validation's."""
    pattern = "loss" if kind == "loss" else r"(?<![a-z])acc(uracy)?(?![a-z])"
    names = (name for name in metrics if re.search(pattern, name))
    return min(
        names, key=lambda name: (not re.fullmatch(pattern, name), not name.startswith(("val", "eval"))), default=None
    )


def checkpoints(history: History) -> list[CheckpointReport]:
    """Oldest first."""
    ledger = Ledger(history.task)
    scan = of_task(history, ledger)
    catalog = Catalog(scan)
    found = catalog.all()
    chosen = catalog.choose(outlook.needs_epoch(history, ledger)).chosen
    starred = outlook.of(history, scan.search, ledger, chosen).path
    scores = Scores(history, scan.logs, found)
    reports = []
    for checkpoint in found:
        with suppress(FileNotFoundError):  # pruned as we look
            metrics = scores.of(checkpoint)
            report = CheckpointReport(
                path=checkpoint.path,
                epoch=checkpoint.epoch,
                step=checkpoint.step,
                size=checkpoint.size,
                modified=checkpoint.modified,
                intact=checkpoint.problem is None,
                problem=checkpoint.problem,
                resumes=checkpoint.path == starred,
                loss=metrics.get(headline(metrics, "loss") or ""),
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


def metrics(history: History, by: table.By | None) -> list[Row]:
    return table.of_task(history, logs_of(history), by)


def latest_metrics(histories: Iterable[History]) -> list[TaskMetrics]:
    """For each task, the last value of each metric."""
    found = []
    for history in histories:
        rows = metrics(history, None) if history.attempts else []
        last = (
            Row(rows[-1].epoch, rows[-1].step, {k: v for row in rows for k, v in row.values.items()}) if rows else Row()
        )
        found.append(TaskMetrics(history.name, history.records.parameters(history.index), last))
    return found


def curves(history: History, most: int = 400) -> Curves:
    rows = metrics(history, None) if history.attempts else []
    epochs = [row.epoch for row in rows]
    axis: table.By = "epoch" if None not in epochs and len(set(epochs)) == len(epochs) else "step"
    points: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        for name, value in row.values.items():
            if value is not None and (place := getattr(row, axis)) is not None:
                points.setdefault(name, []).append((place, value))
    ends = []
    for before, after in pairwise(history.attempts):
        seen = table.of_attempt(before.folder, "logged") or table.of_attempt(before.folder, "parsed")
        ends.append(getattr(seen[-1] if seen else after.offered, axis, None))
    return Curves(
        name=history.name,
        parameters=history.records.parameters(history.index),
        axis=axis,
        points={name: line[:: -(len(line) // most + 1)][::-1] for name, line in points.items()},
        loss=headline(points, "loss"),
        accuracy=headline(points, "accuracy"),
        interruptions=[end for end in ends if end is not None],
    )


def usage(history: History) -> list[NodeUsage]:
    decoder = msgspec.json.Decoder(Usage)
    return [
        NodeUsage(attempt.number, sample)
        for attempt in history.attempts
        for path in sorted(attempt.folder.path.glob("usage-*.jsonl"))
        for sample in files.read_lines(path, decoder)
    ]
