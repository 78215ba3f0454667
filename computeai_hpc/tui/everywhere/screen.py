"""The unfinished jobs of every cluster. Each is asked by itself, so that a silent one holds up no other."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar, NamedTuple

from textual.binding import Binding, BindingType

from computeai_hpc.client import Client
from computeai_hpc.client.remote import fan_out
from computeai_hpc.client.remote.ssh.prompts import LoginError
from computeai_hpc.common.units import format_duration
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.jobs.status.job_list import ActiveJobs
from computeai_hpc.tui.store import ACTIVE
from computeai_hpc.tui.widgets.listing import Listing
from computeai_hpc.tui.widgets.table import Cell, Column

_AFTER_A_FAILURE = 12  # looks


class ClusterJobRow(NamedTuple):
    cluster: str
    name: str = ""
    state: str = ""
    elapsed: str = ""
    note: str = ""


class EverywhereScreen(Listing):
    EMPTY = "Reading…"
    COLUMNS = (
        Column("CLUSTER", 12),
        Column("JOB", 16, grows=1),
        Column("STATE", 11),
        Column("TIME", 7, right=True),
        Column("NOTE", 20, grows=2),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "go", "Open cluster", tooltip="Log in, and show it on every screen")
    ]

    def __init__(self) -> None:
        super().__init__()
        self._rows: dict[str, list[ClusterJobRow]] = {}
        self._clients: dict[str, Client] = {}
        self._rests: dict[str, float] = {}

    def on_mount(self) -> None:
        self.set_interval(5, lambda: self.look() if self.is_current else None)

    def look(self) -> None:
        self.ask("names", partial(fan_out.names, self.main.environ), self._ask_each)

    def _ask_each(self, names: list[str]) -> None:
        for name in names:
            self._rows.setdefault(name, [ClusterJobRow(name, note="asking…")])
            self._rests[name] = self._rests.get(name, 0) - 1
            if self._rests[name] < 0:
                self._rests[name] = float("inf")
                self.ask(
                    f"cluster {name}",
                    partial(self._live, name),
                    partial(self._answered, name),
                    partial(self._failed, name),
                )
        self._got([row for rows in self._rows.values() for row in rows])

    def _live(self, name: str) -> ActiveJobs:
        client = self._clients[name] = self._clients.get(name) or fan_out.client_of(self.main.environ, name, False)
        return client.for_screen(self.main.is_idle).board.live()

    def _answered(self, name: str, live: ActiveJobs) -> None:
        rows = [
            ClusterJobRow(name, line.name, line.state, format_duration(line.elapsed), line.note)
            for line in live.lines
            if line.state in ACTIVE
        ]
        self._rows[name], self._rests[name] = rows or [ClusterJobRow(name, note="no job waits or runs")], 0
        self._ask_each([])

    def _failed(self, name: str, error: ComputeAIError) -> None:
        needs_login = isinstance(error, LoginError)  # which is not tried again, lest the account be locked
        self._rows[name] = [ClusterJobRow(name, "", "UNREACHABLE", "", f"{'Enter logs in. ' * needs_login}{error}")]
        self._rests[name] = float("inf") if needs_login else _AFTER_A_FAILURE
        self._ask_each([])

    def identity(self, row: ClusterJobRow) -> object:
        return row[:2]

    def cells(self, row: ClusterJobRow) -> Sequence[Cell]:
        tone = {"RUNNING": "good", "UNREACHABLE": "bad"}.get(row.state, "warn")
        return [row.cluster, row.name, (row.state, tone), row.elapsed, (row.note.partition("\n")[0], "muted")]

    def describe(self, row: ClusterJobRow) -> str:
        return row.note

    def action_go(self) -> None:
        if row := self.current:
            self.main.exit(row.cluster)


SCREEN = EverywhereScreen
