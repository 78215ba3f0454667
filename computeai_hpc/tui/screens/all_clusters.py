"""The unfinished jobs of every cluster. Each cluster is asked by itself, so that a silent one holds up no other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from textual.binding import Binding, BindingType

from computeai_hpc.client import Client
from computeai_hpc.client.remote import fan_out
from computeai_hpc.client.remote.ssh.prompts import LoginError
from computeai_hpc.common.units import format_duration
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.tui.screens.listing import ListingScreen
from computeai_hpc.tui.store import ACTIVE
from computeai_hpc.tui.widgets.table import Cell, Column

if TYPE_CHECKING:
    from computeai_hpc.client.types import ActiveJobs

_RELOADS_SKIPPED_AFTER_ERROR = 12
_TONES = {"RUNNING": "good", "UNREACHABLE": "bad"}


class ClusterJobRow(NamedTuple):
    cluster: str
    name: str = ""
    state: str = ""
    elapsed: str = ""
    note: str = ""


class AllClustersScreen(ListingScreen[ClusterJobRow]):
    EMPTY_TEXT = "Reading…"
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
        self._reloads_to_skip: dict[str, float] = {}

    def on_mount(self) -> None:
        # RELOAD_SECONDS would not do, since it waits for every call, and so for the slowest cluster.
        self.set_interval(5, self._reload_if_shown)

    def _reload_if_shown(self) -> None:
        if self.is_current:
            self.reload()

    def reload(self) -> None:
        self.call_in_background("names", partial(fan_out.names, self.shared.environ), self._ask_each)

    def _ask_each(self, clusters: list[str]) -> None:
        for cluster in clusters:
            self._rows.setdefault(cluster, [ClusterJobRow(cluster, note="asking…")])
            if self._reloads_to_skip.get(cluster, 0) > 0:
                self._reloads_to_skip[cluster] -= 1
                continue
            self._reloads_to_skip[cluster] = math.inf  # The cluster is not asked again until it has answered.
            self.call_in_background(
                f"cluster {cluster}",
                partial(self._fetch_jobs, cluster),
                partial(self._take_jobs, cluster),
                partial(self._take_error, cluster),
            )
        self._show_all_rows()

    def _show_all_rows(self) -> None:
        self.show_rows([row for rows in self._rows.values() for row in rows])

    def _fetch_jobs(self, cluster: str) -> ActiveJobs:
        if cluster not in self._clients:
            self._clients[cluster] = fan_out.open_client(self.shared.environ, cluster, can_prompt=False)
        return self._clients[cluster].for_screen(self.shared.is_idle).board.live()

    def _take_jobs(self, cluster: str, active: ActiveJobs) -> None:
        rows = [
            ClusterJobRow(cluster, job.name, job.state, format_duration(job.elapsed), job.note)
            for job in active.lines
            if job.state in ACTIVE
        ]
        self._rows[cluster] = rows or [ClusterJobRow(cluster, note="no job waits or runs")]
        self._reloads_to_skip[cluster] = 0
        self._show_all_rows()

    def _take_error(self, cluster: str, error: ComputeAIError) -> None:
        if isinstance(error, LoginError):
            note = f"Enter logs in. {error}"
            self._reloads_to_skip[cluster] = math.inf  # More failed logins might lock the account.
        else:
            note = str(error)
            self._reloads_to_skip[cluster] = _RELOADS_SKIPPED_AFTER_ERROR
        self._rows[cluster] = [ClusterJobRow(cluster, state="UNREACHABLE", note=note)]
        self._show_all_rows()

    def identify(self, row: ClusterJobRow) -> object:
        return row.cluster, row.name

    def make_cells(self, row: ClusterJobRow) -> Sequence[Cell]:
        first_line = row.note.partition("\n")[0]
        return [row.cluster, row.name, (row.state, _TONES.get(row.state, "warn")), row.elapsed, (first_line, "muted")]

    def fetch_details(self, row: ClusterJobRow) -> str:
        return row.note

    def action_go(self) -> None:
        if self.current:
            self.shared.exit(self.current.cluster)
