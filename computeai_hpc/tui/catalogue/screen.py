"""Listed models, each a key press from being served."""

from collections.abc import Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.common.text import labelled
from computeai_hpc.common.units import format_size
from computeai_hpc.jobs.submission.naming import new_id
from computeai_hpc.registry.catalogue import Listed
from computeai_hpc.registry.models import Calling
from computeai_hpc.serving.deployments.options import Serving
from computeai_hpc.serving.deployments.status import DeploymentStatus
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.tui.widgets.deploy import deploy
from computeai_hpc.tui.widgets.listing import Listing
from computeai_hpc.tui.widgets.table import Cell, Column


class CatalogueScreen(Listing):
    EMPTY = "Nothing is listed. `computeai catalogue add` lists a model."
    COLUMNS = (
        Column("MODEL", 22, grows=1),
        Column("FORMAT", 12),
        Column("SIZE", 8, right=True),
        Column("ABOUT", 20, grows=2),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Deploy or open", priority=True, tooltip="Open its deployment, or make one"),
        Binding("d", "deploy", "Deploy with options"),
        Binding("D", "withdraw", "Delist"),
    ]

    def fetch(self) -> list[Listed]:
        return self.main.watcher.catalogue.all()

    def identity(self, row: Listed) -> str:
        return row.reference

    def cells(self, row: Listed) -> Sequence[Cell]:
        return [row.reference, row.format, format_size(row.size), row.description]

    def describe(self, row: Listed) -> str:
        return "\n".join(
            [row.reference, *labelled([("about", row.description), ("by", row.author), ("price", row.charges)])]
        )

    def action_open(self) -> None:
        def serve() -> DeploymentStatus:
            deployments, calling = self.main.actor().deployments, Calling(folder=self.main.project)
            if now := next((d for d in deployments.all() if d.model == row.reference and not d.is_over), None):
                return now
            has_gpus = row.is_language_model and any(self.main.actor().cluster.offer().gpu_types.values())
            spec = JobSpec(gpus="1" if has_gpus else None)
            return deployments.status(
                deployments.serve(row.reference, spec, Serving(), calling, new_id(), watcher=self.watch_progress).name
            )

        def show(now: DeploymentStatus) -> None:
            self.main.to_chat_with = now.name if now.can_chat and now.state == "READY" else None
            self.main.action_page("chat" if self.main.to_chat_with else "serve")

        if row := self.current:
            self.act(serve, show)

    def action_deploy(self) -> None:
        if row := self.current:
            deploy(self, row.reference)

    def action_withdraw(self) -> None:
        if row := self.current:
            self.confirm(
                f"Take {row.reference} off the list?",
                "The model stays.",
                "Delist",
                lambda: f"Delisted {self.main.actor().catalogue.withdraw(row.reference).reference}",
            )


SCREEN = CatalogueScreen
