"""What the tabs of the job screen show."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from rich.text import Text
from textual.containers import VerticalScroll
from textual.widget import Widget
from textual.widgets import Static

from computeai_hpc.client.text.sooner import list_suggestions
from computeai_hpc.common.units import format_duration, format_size
from computeai_hpc.tui.widgets.cells import draw_sparkline, format_age, format_number, plain
from computeai_hpc.tui.widgets.plot import Plot
from computeai_hpc.tui.widgets.table import Cell, Column, Table

if TYPE_CHECKING:
    from computeai_hpc.client.types import AttemptStatus, CheckpointReport, Explanation, NodeUsage

TABS = ("logs", "curves", "checkpoints", "attempts", "why", "usage", "script")

_TIMELINE_WIDTH = 24
_SPARKLINE_WIDTH = 10
_CHECKPOINT_COLUMNS = (
    Column("EPOCH", 5, right=True),
    Column("STEP", 7, right=True),
    Column("SIZE", 8, right=True),
    Column("AGE", 6, right=True),
    Column("LOSS", 8, right=True),
    Column("ACC", 6, right=True),
    Column("STATE", 14, grows=1),
    Column("FILE", 14, grows=2),
)
_ATTEMPT_COLUMNS = (
    Column("TRY", 3, right=True),
    Column("START", 5),
    Column("TIME", 6, right=True),
    Column("TIMELINE", _TIMELINE_WIDTH),
    Column("ENDING", 12),
    Column("FROM", 12, grows=2),
    Column("NODES", 8, grows=1),
    Column("SLURM ID", 9, from_width=96),
)
_USAGE_COLUMNS = (
    Column("NODE", 10, grows=1),
    Column("CPUS", 5, right=True),
    Column("", _SPARKLINE_WIDTH),
    Column("MEMORY", 8, right=True),
    Column("PEAK", 8, right=True),
    Column("GPU", 5, right=True),
    Column("", _SPARKLINE_WIDTH),
    Column("GPU MEM", 8, right=True),
)


def make_widgets(tab: str) -> list[Widget]:
    """Return the empty widgets of any tab but "logs", which the screen keeps."""
    match tab:
        case "curves":
            return [Plot(), Plot()]
        case "checkpoints":
            return [Table(_CHECKPOINT_COLUMNS, _make_checkpoint_cells, "No checkpoints have been found.")]
        case "attempts":
            return [Table(_ATTEMPT_COLUMNS, empty_text="The job has not started.")]
        case "usage":
            return [Table(_USAGE_COLUMNS, empty_text="No samples yet.")]
        case _:
            return [VerticalScroll(Static())]


def sort_checkpoints(checkpoints: list[CheckpointReport]) -> list[CheckpointReport]:
    """Return the checkpoints with the newest first, and those that were set aside last."""
    in_place = [checkpoint for checkpoint in checkpoints if checkpoint.problem != "set aside"]
    set_aside = [checkpoint for checkpoint in checkpoints if checkpoint.problem == "set aside"]
    return [*reversed(in_place), *set_aside]


def _make_checkpoint_cells(checkpoint: CheckpointReport) -> list[Cell]:
    if checkpoint.problem:
        state = (f"✗ {checkpoint.problem}", "bad")
    elif checkpoint.resumes:
        state = ("✓ resumes here", "good")
    else:
        state = ("✓ intact", "good")
    return [
        "" if checkpoint.epoch is None else str(checkpoint.epoch),
        "" if checkpoint.step is None else str(checkpoint.step),
        format_size(checkpoint.size),
        format_age(checkpoint.modified),
        format_number(checkpoint.loss),
        format_number(checkpoint.accuracy),
        state,
        os.path.basename(checkpoint.path),
    ]


def make_attempt_rows(attempts: list[AttemptStatus]) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    for attempt in attempts:
        tone = _choose_tone(attempt)
        rows.append(
            [
                str(attempt.number),
                time.strftime("%H:%M", time.localtime(attempt.started)),
                format_duration(attempt.seconds),
                (_draw_timeline(attempt, attempts), tone),
                (attempt.cause or "running", tone),
                attempt.origin.removeprefix("from "),
                attempt.nodes,
                attempt.slurm_id or "",
            ]
        )
    return rows


def _choose_tone(attempt: AttemptStatus) -> str:
    if attempt.cause is None:
        return "accent"
    if attempt.cause == "completed":
        return "good"
    return "bad" if attempt.failure else "warn"


def _draw_timeline(attempt: AttemptStatus, attempts: list[AttemptStatus]) -> str:
    """Return a line for the job's whole life, which is solid while this attempt ran."""
    job_start = attempts[0].started
    job_end = attempts[-1].started + attempts[-1].seconds
    job_seconds = job_end - job_start or 1
    lead_width = min(_TIMELINE_WIDTH - 1, int((attempt.started - job_start) / job_seconds * _TIMELINE_WIDTH))
    own_width = max(1, round(attempt.seconds / job_seconds * _TIMELINE_WIDTH))
    line = "·" * lead_width + "━" * own_width
    return line.ljust(_TIMELINE_WIDTH, "·")[:_TIMELINE_WIDTH]


def make_usage_rows(usages: list[NodeUsage]) -> list[list[Cell]]:
    """Return a row for each node of the last attempt that has samples."""
    by_node: dict[str, list[NodeUsage]] = {}
    for usage in usages:
        if usage.attempt == usages[-1].attempt:
            by_node.setdefault(usage.sample.host, []).append(usage)
    return [_make_usage_row(node_usages) for node_usages in by_node.values()]


def _make_usage_row(node_usages: list[NodeUsage]) -> list[Cell]:
    samples = [usage.sample for usage in node_usages]
    last = samples[-1]
    cpus = [sample.cpus for sample in samples]
    gpu_percents = [sample.gpu_percent for sample in samples if sample.gpu_percent is not None]
    return [
        last.host,
        f"{last.cpus:.1f}",
        (_draw_recent(cpus, scale_includes=[0]), "accent"),
        format_size(last.memory),
        format_size(max(sample.peak_memory for sample in samples)),
        f"{gpu_percents[-1]:.0f}%" if gpu_percents else "-",
        (_draw_recent(gpu_percents, scale_includes=[0, 100]), "accent"),
        format_size(last.gpu_memory) if last.gpu_memory else "-",
    ]


def _draw_recent(values: list[float], scale_includes: list[float]) -> str:
    """Return a sparkline of the last values, on a scale that also covers some fixed values."""
    return draw_sparkline([*scale_includes, *values[-_SPARKLINE_WIDTH:]])[len(scale_includes) :]


def render_explanation(why: Explanation) -> Text:
    paragraphs = [plain(why.summary, "bold")]
    for finding in why.findings:
        evidence = "".join(f"\n    {line}" for line in finding.evidence.splitlines())
        paragraphs.append(plain(finding.text) + plain(evidence, "dim"))
    paragraphs += _render_expected_starts(why)
    paragraphs += [plain(f"! {warning}") for warning in why.warnings]
    if why.next and why.is_over:
        paragraphs.append(plain(f"Try: {why.next}", "bold"))
    return Text("\n\n").join(paragraphs)


def _render_expected_starts(why: Explanation) -> list[Text]:
    paragraphs = []
    if why.expected_start:
        paragraphs.append(plain(f"Slurm expects it to start in {_format_time_until(why.expected_start)}."))
    suggestions = list_suggestions(why.sooner, why.maybe_sooner)
    paragraphs += map(plain, suggestions)
    if why.in_place_change:
        paragraphs.append(plain(f"Press u to give it {why.in_place_change.options}.", "bold"))
    elif why.sooner:
        paragraphs.append(plain(f"Try: {why.next}", "bold"))
    if why.state == "PENDING" and why.has_queue and not suggestions:
        paragraphs.append(plain("Press o to ask Slurm for a request that would start sooner.", "dim"))
    return paragraphs


def _format_time_until(moment: float) -> str:
    return format_duration(max(0, moment - time.time()))


def render_script(script: str) -> Text:
    text = plain(script or "It runs as local processes, so it has no sbatch file.")
    text.highlight_regex(r"(?m)^#(?!SBATCH).*$|^#SBATCH", "dim")
    return text
