"""Projects, with their quotas and their members' jobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.client.text import teams
from computeai_hpc.common.text import aligned
from computeai_hpc.common.units import format_duration
from computeai_hpc.tui.screens.listing import ListingScreen
from computeai_hpc.tui.widgets.table import Cell, Column

if TYPE_CHECKING:
    from computeai_hpc.client.types import Project

_MOST_JOBS = 200


class ProjectsScreen(ListingScreen["Project"]):
    EMPTY_TEXT = "You are in no project. An admin can add you to one."
    COLUMNS = (Column("PROJECT", 16, grows=1), Column("TENANT", 14), Column("", 8), Column("LEFT", 20, grows=3))
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "use", "Use", priority=True, tooltip="Charge new jobs to this project")
    ]

    def fetch_rows(self) -> list[Project]:
        return self.shared.polling_client.projects.all()

    def identify(self, row: Project) -> str:
        return row.name

    def make_cells(self, row: Project) -> Sequence[Cell]:
        left = ", ".join(f"{quota.format_amount(quota.left)} {quota.what}" for quota in row.quota)
        in_use = "in use" if row.is_current else ""
        return [row.name, row.tenant or "", (in_use, "good"), left or "no limit"]

    def fetch_details(self, row: Project) -> str:
        quotas = [teams.format_quota_cells(row, quota) for quota in row.quota]
        jobs = [
            (job.name, job.user, job.state, job.gpus, format_duration(job.seconds), job.reason)
            for job in self.shared.polling_client.projects.jobs(row.name)[:_MOST_JOBS]
        ]
        blocks = []
        if row.folder:
            blocks.append(row.folder)
        if quotas:
            blocks.append("\n".join(aligned([("QUOTA", "USED", "LEFT", "LIMIT"), *quotas])))
        if jobs:
            blocks.append("\n".join(aligned([("JOB", "USER", "STATE", "GPUS", "TIME", ""), *jobs])))
        return "\n\n".join(blocks)

    def action_use(self) -> None:
        project = self.current
        if project:
            self.perform(lambda: self.shared.make_client().projects.use(project.name), self._announce_choice)

    def _announce_choice(self, name: str | None) -> None:
        self.shared.show_notice(f"New jobs are charged to {name}")
        self.shared.store.refresh()
