"""What a job has produced: its checkpoints and its metrics."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import msgspec

from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.scan import find_logs, scan_task
from computeai_hpc.runtime.checkpoints.scores import Scores
from computeai_hpc.runtime.metrics import sources, table
from computeai_hpc.runtime.metrics.merging import By
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.runtime.metrics.sources import Kind
from computeai_hpc.runtime.metrics.table import MetricsTable
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.runtime.registration import winner
from computeai_hpc.runtime.registration.selection import TaskResult
from computeai_hpc.runtime.resuming import fits, outlook
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import TaskScore
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.samples import UsageSample, read_samples

_ACCURACY = r"(?<![a-z])(acc(uracy)?|top-?1)(?![a-z])"


class CheckpointReport(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    epoch: int | None = None
    step: int | None = None
    size: int
    modified: float
    intact: bool
    problem: str | None = None
    resumes: bool = False  # The next attempt would be given this checkpoint.
    by_probe: bool = False  # The probe saved it, and removes it when the job completes.
    loss: float | None = None
    accuracy: float | None = None
    metrics: dict[str, float | None] = {}


class TaskMetrics(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    parameters: dict[str, str]
    epoch: int | None = None
    step: int | None = None
    score: TaskScore
    source: str | None = None
    notes: list[str] = []


class Curves(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    parameters: dict[str, str]
    axis: By
    points: dict[str, list[tuple[int | float, float]]]  # The keys are the names of metrics.
    score: TaskScore | None
    loss: str | None  # These two name the metrics to plot as the loss and the accuracy.
    accuracy: str | None
    interruptions: list[int]  # Where on the axis each attempt but the last ended.


class NodeUsage(msgspec.Struct, frozen=True):
    attempt: int
    sample: UsageSample


def choose_loss(names: Iterable[str]) -> str | None:
    """Return the metric to show as the loss: the plain "loss", or else a loss on held-out data."""
    names = list(names)
    return "loss" if "loss" in names else _choose_metric(names, "loss")


def choose_accuracy(names: Iterable[str]) -> str | None:
    """Return the metric to show as the accuracy, preferring an accuracy on held-out data."""
    return _choose_metric(names, _ACCURACY)


def _choose_metric(names: Iterable[str], pattern: str) -> str | None:
    matching = [name for name in names if re.search(pattern, name) and goals.is_quality(name)]
    return min(matching, key=lambda name: (goals.is_summary(name), not goals.is_held_out(name), name), default=None)


def checkpoints(task: TaskRecords) -> list[CheckpointReport]:
    """Report the script's own checkpoints, oldest first, then the probe's saves, and then the files set aside."""
    probe_log = ProbeLog(task.task)
    scan = scan_task(task, probe_log)
    catalog = Catalog(scan)
    own_checkpoints = catalog.all()
    chosen = catalog.choose(outlook.needs_epoch(task, probe_log)).chosen
    resume_path = outlook.forecast_resume(task, scan.search, probe_log, chosen).path
    scores = Scores(task, scan.logs, own_checkpoints)
    reports = []
    for checkpoint in own_checkpoints:
        with suppress(FileNotFoundError):  # The job has just pruned it.
            reports.append(_report_checkpoint(checkpoint, scores.metrics_for(checkpoint), resume_path))
    reports.sort(key=_rank_by_progress)
    for save in fits.autosaves(probe_log):
        if report := _report_path(save.path):
            reports.append(msgspec.structs.replace(report, resumes=save.path == resume_path, by_probe=True))
    for attempt in task.attempts:
        reports += filter(None, (_report_path(path, problem="set aside") for path in attempt.set_aside))
    return reports


def _report_checkpoint(
    checkpoint: Checkpoint, values: dict[str, float | None], resume_path: str | None
) -> CheckpointReport:
    loss_name = choose_loss(filter(goals.is_held_out, values)) or choose_loss(values)
    return CheckpointReport(
        path=checkpoint.path,
        epoch=checkpoint.listed_epoch,
        step=checkpoint.step,
        size=checkpoint.size,
        modified=checkpoint.modified,
        intact=checkpoint.problem is None,
        problem=checkpoint.problem,
        resumes=checkpoint.path == resume_path,
        loss=values.get(loss_name or ""),
        accuracy=values.get(choose_accuracy(values) or ""),
        metrics=values,
    )


def _rank_by_progress(report: CheckpointReport) -> tuple[bool, int, int, float]:
    is_unnumbered = report.epoch is None and report.step is None
    # Only those of the Trainer's saves that end an epoch have an epoch.
    epoch = 0 if report.path.endswith(f"/checkpoint-{report.step}") else report.epoch
    return is_unnumbered, epoch or 0, report.step or 0, report.modified


def _report_path(name: str, problem: str | None = None) -> CheckpointReport | None:
    """Report a file or folder that is not among the script's own checkpoints, unless it is gone."""
    path = Path(name)
    with suppress(FileNotFoundError):
        parts = path.rglob("*") if path.is_dir() else [path]
        size = sum(part.lstat().st_size for part in parts)
        return CheckpointReport(
            path=name, size=size, modified=path.stat().st_mtime, intact=not problem, problem=problem
        )
    return None


def metrics(
    task: TaskRecords, by: By | None = None, metric: str | None = None, source: Kind | None = None
) -> MetricsTable:
    """Return a task's metrics, from what it printed and from the logs that it wrote."""
    if not task.attempts:
        return MetricsTable()
    return table.read_task_metrics(task, find_logs(task), by, metric, source)


def score_task(task: TaskRecords) -> TaskMetrics:
    """Return the score by which a task is ranked in its sweep."""
    parameters = task.records.parameters(task.index)
    if not task.attempts:
        return TaskMetrics(name=task.name, parameters=parameters, score=TaskScore({}))
    result = TaskResult(task)
    return TaskMetrics(
        name=task.name,
        parameters=parameters,
        epoch=result.ranking_row.epoch,
        step=result.ranking_row.step,
        score=winner.score_task(result),
        source=result.scores.source.label if result.scores.source else None,
        notes=result.scores.notes,
    )


def curves(task: TaskRecords, with_score: bool, most: int = 400) -> Curves:
    """Return a task's metrics for a plot, with at most `most` points for each."""
    rows = metrics(task).rows
    axis = _choose_axis(rows)
    points = _collect_points(rows, axis)
    ends = [_find_end_of_attempt(attempt, following, axis) for attempt, following in pairwise(task.attempts)]
    return Curves(
        name=task.name,
        parameters=task.records.parameters(task.index),
        axis=axis,
        points={name: _thin_out(line, most) for name, line in points.items()},
        score=score_task(task).score if with_score else None,
        loss=choose_loss(points),
        accuracy=choose_accuracy(points),
        interruptions=[end for end in ends if end is not None],
    )


def _choose_axis(rows: list[MetricsRow]) -> By:
    epochs = [row.epoch for row in rows]
    has_one_row_per_epoch = None not in epochs and len(set(epochs)) == len(epochs)
    if has_one_row_per_epoch or all(row.step is None for row in rows):
        return "epoch"
    return "step"


def _collect_points(rows: list[MetricsRow], axis: By) -> dict[str, list[tuple[int | float, float]]]:
    points: dict[str, list[tuple[int | float, float]]] = {}
    for row in rows:
        place = row.step if axis == "step" else row.epochs_done
        for name, value in row.values.items():
            if value is not None and place is not None:
                points.setdefault(name, []).append((place, value))
    return points


def _thin_out(line: list[tuple[int | float, float]], most: int) -> list[tuple[int | float, float]]:
    """Return evenly spaced points. They are counted from the end, so that the last point is always among them."""
    stride = len(line) // most + 1
    first = (len(line) - 1) % stride
    return line[first::stride]


def _find_end_of_attempt(attempt: AttemptRecords, following: AttemptRecords, axis: By) -> int | None:
    """Return the epoch or step of the attempt's last metrics, or else of the checkpoint that the next was offered."""
    rows: list[MetricsRow] = []
    for source in ("logged", "seen", "parsed"):
        rows = list(sources.recorded(attempt.folder, source))
        if rows:
            break
    last = next((row for row in reversed(rows) if row.values), following.offered)
    return getattr(last, axis, None)


def usage(task: TaskRecords) -> list[NodeUsage]:
    """Return the samples of CPU, memory and GPU use of every node in every attempt."""
    samples = []
    for attempt in task.attempts:
        for of_node in read_samples(attempt.folder):
            samples += [NodeUsage(attempt.number, sample) for sample in of_node]
    return samples
