"""What the tabs of one job show."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from rich.text import Text

from computeai_hpc.common.units import format_duration, format_size
from computeai_hpc.tui.widgets.base import age, plain
from computeai_hpc.tui.widgets.states import number, sparkline
from computeai_hpc.tui.widgets.table import Cell, Column

if TYPE_CHECKING:
    from computeai_hpc.jobs.status.diagnosis import Explanation
    from computeai_hpc.jobs.status.reports import AttemptStatus
    from computeai_hpc.jobs.status.results import CheckpointReport, NodeUsage

CHECKPOINTS = (
    Column("EPOCH", 5, right=True),
    Column("STEP", 7, right=True),
    Column("SIZE", 8, right=True),
    Column("AGE", 6, right=True),
    Column("LOSS", 8, right=True),
    Column("ACC", 6, right=True),
    Column("STATE", 14, grows=1),
    Column("FILE", 14, grows=2),
)
TIMELINE = 24
ATTEMPTS = (
    Column("TRY", 3, right=True),
    Column("START", 5),
    Column("TIME", 6, right=True),
    Column("TIMELINE", TIMELINE),
    Column("ENDING", 12),
    Column("FROM", 12, grows=2),
    Column("NODES", 8, grows=1),
    Column("SLURM ID", 9, from_width=96),
)
USAGE = (
    Column("NODE", 10, grows=1),
    Column("CPUS", 5, right=True),
    Column("", 10),
    Column("MEMORY", 8, right=True),
    Column("PEAK", 8, right=True),
    Column("GPU", 5, right=True),
    Column("", 10),
    Column("GPU MEM", 8, right=True),
)


def checkpoint_cells(one: CheckpointReport) -> list[Cell]:
    state = (f"✗ {one.problem}", "bad") if one.problem else ("✓ resumes here" if one.resumes else "✓ intact", "good")
    places = ["" if place is None else str(place) for place in (one.epoch, one.step)]
    return [
        *places,
        format_size(one.size),
        age(one.modified),
        number(one.loss),
        number(one.accuracy),
        state,
        os.path.basename(one.path),
    ]


def attempt_rows(attempts: list[AttemptStatus]) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    for one in attempts:
        first, whole = attempts[0].started, attempts[-1].started + attempts[-1].seconds - attempts[0].started or 1
        start = min(TIMELINE - 1, int((one.started - first) / whole * TIMELINE))
        span = ("·" * start + "━" * max(1, round(one.seconds / whole * TIMELINE))).ljust(TIMELINE, "·")[:TIMELINE]
        tone = {None: "accent", "completed": "good"}.get(one.cause, "bad" if one.failure else "warn")
        origin = one.origin.removeprefix("from ")
        began = time.strftime("%H:%M", time.localtime(one.started))
        ending = (one.cause or "running", tone)
        rows.append(
            [
                str(one.number),
                began,
                format_duration(one.seconds),
                (span, tone),
                ending,
                origin,
                one.nodes,
                one.slurm_id or "",
            ]
        )
    return rows


def usage_rows(samples: list[NodeUsage]) -> list[list[Cell]]:
    """Of the last attempt that has any."""
    rows: list[list[Cell]] = []
    latest = [one.sample for one in samples if one.attempt == samples[-1].attempt]
    for host in dict.fromkeys(sample.host for sample in latest):
        own = [sample for sample in latest if sample.host == host]
        gpu, last = [sample.gpu_percent for sample in own if sample.gpu_percent is not None], own[-1]
        cells: list[Cell] = [
            host,
            f"{last.cpus:.1f}",
            (sparkline([0, *(sample.cpus for sample in own[-10:])])[1:], "accent"),
        ]
        cells += [format_size(last.memory), format_size(max(sample.memory for sample in own))]
        cells += [f"{gpu[-1]:.0f}%" if gpu else "-", (sparkline([0, 100, *gpu[-10:]])[2:], "accent")]
        rows.append([*cells, format_size(last.gpu_memory) if last.gpu_memory else "-"])
    return rows


def explanation(why: Explanation) -> Text:
    parts = [plain(why.summary, "bold")]
    for finding in why.findings:
        evidence = "".join(f"\n    {line}" for line in finding.evidence.splitlines())
        parts.append(plain(finding.text) + plain(evidence, "dim"))
    if why.expected_start:
        parts.append(
            plain(f"Slurm expects it to start in {format_duration(max(0, why.expected_start - time.time()))}.")
        )
    for option in why.sooner:
        parts.append(
            plain(f"With {option.options} it would start in {format_duration(max(0, option.start - time.time()))}.")
        )
    if why.state == "PENDING" and why.has_queue and not why.sooner:
        parts.append(plain("Press o to ask Slurm for a request that would start sooner.", "dim"))
    parts += [plain(f"! {warning}") for warning in why.warnings]
    if why.next and why.is_over:
        parts.append(plain(f"Try: {why.next}", "bold"))
    return Text("\n\n").join(parts)
