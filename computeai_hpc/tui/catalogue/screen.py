"""Listed models, each a key press from being served."""

from collections.abc import Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.jobs.naming import new_id
from computeai_hpc.library.catalogue import Listed
from computeai_hpc.library.models import Calling
from computeai_hpc.serving.options import Serving
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.text import labelled
from computeai_hpc.spec.units import format_size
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
        def serve() -> str:
            deployments = self.main.actor().deployments
            if now := next((d for d in deployments.all() if d.model == row.reference and not d.is_over), None):
                return now.name
            calling = Calling(folder=self.main.project)
            return deployments.serve(
                row.reference, JobSpec(), Serving(), calling, new_id(), watcher=self.watch_progress
            ).name

        if row := self.current:
            self.act(serve, lambda name: self.main.action_page("serve"))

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
