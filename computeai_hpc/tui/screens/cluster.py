"""Free GPUs by type and partition, the queue's depth, and scratch."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static

from computeai_hpc.common.units import format_duration, format_size
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.tui.screens.base import BaseScreen
from computeai_hpc.tui.widgets.cells import draw_bar, format_age, plain
from computeai_hpc.tui.widgets.table import Cell, Column, Table

if TYPE_CHECKING:
    from computeai_hpc.client.types import Capacity, SubmitChoices

_BAR_WIDTH = 16
_COLUMNS = (
    Column("PARTITION", 14),
    Column("TYPE", 10),
    Column("FREE", 11, right=True),
    Column("", _BAR_WIDTH),
    Column("DOWN", 5, right=True),
    Column("WAITING", 8, right=True),
    Column("LIMIT", 7, right=True),
)


class ClusterScreen(BaseScreen):
    AUTO_FOCUS = "Table"
    RELOAD_SECONDS = 5
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "app.page('jobs')", "Back")]

    def compose_body(self) -> ComposeResult:
        yield Static("Free GPUs", classes="heading")
        yield Table(_COLUMNS, empty_text="Asking Slurm…")
        yield Static(id="age", classes="note")
        yield Static("Scratch", classes="heading")
        yield Static(id="scratch", classes="note")

    def reload(self) -> None:
        shared = self.shared
        is_idle = shared.is_idle

        def fetch() -> tuple[SubmitChoices, Capacity]:
            cluster = shared.polling_client.cluster
            return cluster.offer(), cluster.capacity(cached_only=is_idle)

        self.call_in_background("load", fetch, lambda found: self._show(*found), self._show_note)

    def _show_note(self, note: str | ComputeAIError) -> None:
        self.query_one("#age", Static).update(plain(note))

    def _show(self, choices: SubmitChoices, capacity: Capacity) -> None:
        table = self.query_one(Table)
        table.show(_make_rows(choices, capacity))
        load = capacity.load
        if load is None:
            table.empty_text = "There is no Slurm here: jobs run as local processes."
        else:
            table.empty_text = "Slurm has not answered."
            note = "! Slurm is silent. " if load.error else ""
            if load.answered:
                note += f"{sum(load.waiting.values()):,} jobs wait, as of {format_age(load.answered)} ago."
            self._show_note(note)
        self.query_one("#scratch", Static).update(plain(_format_scratch(capacity)))


def _format_scratch(capacity: Capacity) -> str:
    bar = draw_bar(capacity.disk_used / (capacity.disk_size or 1), 20)
    use = f"{bar} {format_size(capacity.disk_used)} of {format_size(capacity.disk_size)} on its file system"
    if capacity.purge_days:
        use += f"; purged after {capacity.purge_days} days"
    return f"{use}\n{capacity.workspace}\n"


def _make_rows(choices: SubmitChoices, capacity: Capacity) -> list[list[Cell]]:
    """Return a row for each type of GPU in each partition, starting with the default partition."""
    load = capacity.load
    if load is None:
        return []
    rows: list[list[Cell]] = []
    last_partition = None
    for pool in sorted(load.pools, key=lambda pool: (pool.partition != choices.default_partition, pool.partition)):
        name = waiting = limit = ""
        if pool.partition != last_partition:  # What is true of a whole partition is said in its first row.
            last_partition = pool.partition
            name, limit = _describe_partition(choices, pool.partition)
            waiting = f"{load.waiting.get(pool.partition, 0):,}"
        bar = (draw_bar(pool.free / (pool.total or 1), _BAR_WIDTH), "good" if pool.free else "muted")
        down = (str(pool.down or ""), "bad")
        rows.append([name, pool.gpu_type or "CPU nodes", f"{pool.free:,} of {pool.total:,}", bar, down, waiting, limit])
    return rows


def _describe_partition(choices: SubmitChoices, partition: str) -> tuple[str, str]:
    """Return a partition's name, with a star for the default, and its time limit."""
    name = f"{partition}*" if partition == choices.default_partition else partition
    seconds = choices.time_limits.get(partition)
    return name, format_duration(seconds) if seconds else ""
