"""Projects, with their quotas and their members' jobs."""

from collections.abc import Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.client.text import teams
from computeai_hpc.cluster.teams.projects import Project
from computeai_hpc.common.text import aligned
from computeai_hpc.common.units import format_duration
from computeai_hpc.tui.widgets.listing import Listing
from computeai_hpc.tui.widgets.table import Cell, Column


class ProjectsScreen(Listing):
    EMPTY = "You are in no project. An admin can add you to one."
    COLUMNS = (Column("PROJECT", 16, grows=1), Column("TENANT", 14), Column("", 8), Column("LEFT", 20, grows=3))
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "use", "Use", priority=True, tooltip="Charge new jobs to this project")
    ]

    def fetch(self) -> list[Project]:
        return self.main.watcher.projects.all()

    def cells(self, row: Project) -> Sequence[Cell]:
        left = ", ".join(f"{quota.shown(quota.left)} {quota.what}" for quota in row.quota) or "no limit"
        return [row.name, row.tenant or "", ("in use" * row.is_current, "good"), left]

    def describe(self, row: Project) -> str:
        limits = [teams.quota_cells(row, quota) for quota in row.quota]
        jobs = [
            (job.name, job.user, job.state, job.gpus, format_duration(job.seconds), job.reason)
            for job in self.main.watcher.projects.jobs(row.name)[:200]
        ]
        tables: list[list[Sequence[object]]] = [
            [("QUOTA", "USED", "LEFT", "LIMIT"), *limits],
            [("JOB", "USER", "STATE", "GPUS", "TIME", ""), *jobs],
        ]
        blocks = ["\n".join(aligned(table)) for table in tables if len(table) > 1]
        return "\n\n".join([*filter(None, [row.folder]), *blocks])

    def action_use(self) -> None:
        def done(name: str | None) -> None:
            self.main.tell(f"New jobs are charged to {name}")
            self.main.store.refresh()

        if row := self.current:
            self.act(lambda: self.main.actor().projects.use(row.name), done)


SCREEN = ProjectsScreen
