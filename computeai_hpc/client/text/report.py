"""A job's report as text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from computeai_hpc.common.text import aligned
from computeai_hpc.common.units import format_duration, format_size, plural

if TYPE_CHECKING:
    from computeai_hpc.jobs.report.job_report import JobReport, TaskSummary
    from computeai_hpc.jobs.report.options import Advice
    from computeai_hpc.jobs.report.resource_use import GpuUse, NodeUse
    from computeai_hpc.jobs.report.slow_ranks import SlowRank

_MOST_ROWS = 16
_MOST_SLOW_RANKS = 4
_BAR_WIDTH = 20
_MEANINGS = {
    "queue": "waiting for nodes",
    "startup": "before the first step and after the last",
    "data": "waiting for batches",
    "compute": "training steps",
    "checkpoint": "saving",
    "repeated": "work done again after an interruption",
    "not split": "on nodes",
}


def format_report(report: JobReport) -> list[str]:
    """Return the lines of `computeai report`."""
    sections = [
        [_format_headline(report)],
        _format_times(report),
        _format_tasks(report.tasks) or _format_gpus(report.gpus),
        [] if report.tasks else _format_nodes(report.nodes),
        [_format_slow_rank(slow) for slow in (report.slow_ranks or [])[:_MOST_SLOW_RANKS]],
        report.unknown,
        _format_advice(report.advice),
    ]
    lines = [line for section in sections if section for line in ("", *section)]
    return lines[1:]


def format_summary(report: JobReport) -> str:
    """Return the line that --wait ends with."""
    ran = _format_seconds(report.allocated)
    parts = [f"Its tasks ran for {ran} in all" if report.tasks else f"It ran for {ran}"]
    if report.shared_gpu_seconds:
        parts.append(f"side by side in {_format_seconds(report.shared_gpu_seconds)} of GPU time")
    if not report.tasks and (report.time.queue or 0) >= 1:
        parts[0] += f" after {_format_seconds(report.time.queue or 0)} in the queue"
    if report.goodput is not None:
        parts.append(f"goodput {report.goodput:.0%}")
    if report.gpu_percent is not None:
        parts.append(f"GPU use {report.gpu_percent:.0f}%")
    if report.nodes:
        parts.append(f"peak memory {format_size(max(node.peak_memory for node in report.nodes))}")
    label = "Advice" if report.advice else "More"
    return f"{', '.join(parts)}. {label}: computeai report {report.name}"


def format_outputs(report: JobReport) -> list[str]:
    """Return a line for each folder that has the job's files."""
    first, *others = report.folders.values()
    return [f"Outputs: {first}", *(f"     and {folder}" for folder in others)]


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.1f}s" if 0.05 <= seconds < 9.95 else format_duration(seconds)


def _format_share(share: float | None) -> str | None:
    return None if share is None else f"{share:.0%}"


def _format_percent(percent: float | None) -> str | None:
    return None if percent is None else f"{percent:.0f}%"


def _format_part_of(size: int | None, whole: int | None) -> str | None:
    if size is None:
        return None
    return f"{format_size(size)} of {format_size(whole)}" if whole else format_size(size)


def _format_headline(report: JobReport) -> str:
    headline = f"{report.name}: {report.state}."
    is_live = report.state in ("RUNNING", "PENDING")
    if not report.attempts:
        return f"{headline} It has not started." if is_live else f"{headline} It never started."
    so_far = " so far" if is_live else ""
    count = plural(len(report.tasks), "task") if report.tasks else plural(report.attempts, "attempt")
    headline += f" {_format_seconds(report.wall)}{so_far} over {count}."
    if report.goodput is not None:
        headline += f" Goodput {report.goodput:.0%} of the {_format_seconds(report.allocated)} on nodes."
    if report.shared_gpu_seconds:
        headline += f" Side by side, they took {_format_seconds(report.shared_gpu_seconds)} of GPU time."
    return headline


def _format_times(report: JobReport) -> list[str]:
    parts = {name: getattr(report.time, name, None) for name in _MEANINGS}
    parts["repeated"] = report.time.repeated or None
    parts["not split"] = report.unsplit or None
    if not report.attempts:
        parts = {"queue": parts["queue"]}
    rows: list[Sequence[object]] = []
    for name, seconds in parts.items():
        if seconds is not None:
            share = seconds / report.wall if report.wall else 0.0
            bar = "#" * round(share * _BAR_WIDTH)
            rows.append((name, _format_seconds(seconds).rjust(6), f"{share:4.0%}", bar, _MEANINGS[name]))
    lines = aligned(rows) if rows else []
    if report.unsaved >= 1:
        lines.append(f"The last {_format_seconds(report.unsaved)} of training were never saved, so goodput omits them.")
    return lines


def _format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Return the first rows as a table, without the columns that have no value."""
    if not rows:
        return []
    shown = rows[:_MOST_ROWS]
    columns = [index for index in range(len(header)) if any(row[index] is not None for row in shown)]
    lines = aligned([[row[index] for index in columns] for row in (header, *shown)])
    if len(rows) > _MOST_ROWS:
        lines.append(f"--json lists {len(rows) - _MOST_ROWS:,} more.")
    return lines


def _format_gpus(gpus: list[GpuUse]) -> list[str]:
    if len(gpus) > _MOST_ROWS:
        gpus = sorted(gpus, key=lambda gpu: gpu.percent or 0)
    rows = [
        (
            gpu.host,
            "all" if gpu.index is None else gpu.index,
            _format_percent(gpu.percent),
            _format_part_of(gpu.peak_memory, gpu.capacity),
            gpu.name or None,
        )
        for gpu in gpus
    ]
    return _format_table(("NODE", "GPU", "USE", "PEAK MEMORY", "TYPE"), rows)


def _format_nodes(nodes: list[NodeUse]) -> list[str]:
    if len(nodes) > _MOST_ROWS:
        nodes = sorted(nodes, key=lambda node: -node.peak_memory)
    rows = [
        (
            node.host,
            f"{node.cpus:.1f} of {node.cpu_limit}" if node.cpu_limit else f"{node.cpus:.1f}",
            _format_part_of(node.peak_memory, node.memory_limit),
            format_size(node.shm_files) if node.shm_files > node.peak_memory / 20 else None,
        )
        for node in nodes
    ]
    return _format_table(("NODE", "CPUS BUSY", "PEAK MEMORY", "YOUR FILES IN /dev/shm"), rows)


def _format_tasks(tasks: list[TaskSummary]) -> list[str]:
    if len(tasks) > _MOST_ROWS:
        tasks = sorted(tasks, key=lambda task: (not task.allocated, task.goodput or 0))
    rows = [
        (
            task.name,
            task.state,
            _format_seconds(task.allocated),
            _format_share(task.goodput),
            _format_percent(task.gpu_percent),
            _format_part_of(task.peak_memory, None),
            ",".join(map(str, task.slow_ranks)) or None,
        )
        for task in tasks
    ]
    return _format_table(("TASK", "STATE", "RAN", "GOODPUT", "GPU USE", "PEAK MEMORY", "SLOW RANKS"), rows)


def _format_slow_rank(slow: SlowRank) -> str:
    own = _format_step(slow.own_seconds)
    usual = _format_step(slow.usual_seconds)
    line = f"Rank {slow.rank} on {slow.host} is slow: it works {own} of each step, and the other ranks {usual}."
    if slow.extra_data_seconds > (slow.own_seconds - slow.usual_seconds) / 2:
        line += " It waits longer for its batches."
    return line


def _format_step(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def _format_advice(pieces: list[Advice]) -> list[str]:
    lines = []
    for piece in pieces:
        changes = ", and ".join(filter(None, (piece.options, piece.script)))
        lines += [piece.title, f"  {piece.evidence}", f"  Next time: {changes}"]
    return lines
