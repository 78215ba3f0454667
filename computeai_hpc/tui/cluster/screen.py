"""Free GPUs by type and partition, the queue's depth, and scratch."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static

from computeai_hpc.common.units import format_duration, format_size
from computeai_hpc.tui.widgets.base import Base, age, plain
from computeai_hpc.tui.widgets.states import bar
from computeai_hpc.tui.widgets.table import Cell, Column, Table

if TYPE_CHECKING:
    from computeai_hpc.cluster.capacity import Capacity, SubmitChoices

_COLUMNS = (
    Column("PARTITION", 14),
    Column("TYPE", 10),
    Column("FREE", 11, right=True),
    Column("", 16),
    Column("DOWN", 5, right=True),
    Column("WAITING", 8, right=True),
    Column("LIMIT", 7, right=True),
)


class ClusterScreen(Base):
    AUTO_FOCUS = "Table"
    REFRESH_EVERY = 5
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "app.page('jobs')", "Back")]

    def body(self) -> ComposeResult:
        yield Static("Free GPUs", classes="heading")
        yield Table(_COLUMNS, empty="Asking Slurm…")
        yield Static(id="age", classes="note")
        yield Static("Scratch", classes="heading")
        yield Static(id="scratch", classes="note")

    def look(self) -> None:
        app, idle = self.main, self.main.is_idle
        self.ask(
            "load",
            lambda: (app.watcher.cluster.offer(), app.watcher.cluster.capacity(idle)),
            self._got,
            lambda error: self._note(str(error)),
        )

    def _note(self, text: str) -> None:
        self.query_one("#age", Static).update(plain(text))

    def _got(self, found: tuple[SubmitChoices, Capacity]) -> None:
        offer, now = found
        table, load = self.query_one(Table), now.load
        table.empty = (
            "There is no Slurm here: jobs run as local processes." if load is None else "Slurm has not answered."
        )
        table.show(_rows(offer, now))
        if load:
            answer = load.answered and f"{sum(load.waiting.values()):,} jobs wait, as of {age(load.answered)} ago."
            self._note("! Slurm is silent. " * bool(load.error) + (answer or ""))
        share = now.disk_used / (now.disk_size or 1)
        purge = f"; purged after {now.purge_days} days" if now.purge_days else ""
        use = f"{bar(share, 20)} {format_size(now.disk_used)} of {format_size(now.disk_size)} on its file system{purge}"
        self.query_one("#scratch", Static).update(plain(f"{use}\n{now.workspace}\n"))


def _rows(offer: SubmitChoices, now: Capacity) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    pools, before = now.load.pools if now.load else [], None
    for pool in sorted(pools, key=lambda pool: (pool.partition != offer.default_partition, pool.partition)):
        first, before, limit = pool.partition != before, pool.partition, offer.time_limits.get(pool.partition)
        waiting = now.load.waiting.get(pool.partition, 0) if now.load else 0
        tone = "good" if pool.free else "muted"
        row: list[Cell] = [
            (pool.partition + "*" * (pool.partition == offer.default_partition)) * first,
            pool.gpu_type or "CPU nodes",
        ]
        row += [
            f"{pool.free:,} of {pool.total:,}",
            (bar(pool.free / (pool.total or 1), 16), tone),
            (str(pool.down or ""), "bad"),
        ]
        rows.append([*row, f"{waiting:,}" * first, format_duration(limit) if limit and first else ""])
    return rows


SCREEN = ClusterScreen
