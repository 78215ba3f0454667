"""The models that projects and the site offer, each a key press from being served."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.client.arguments import new_job_id
from computeai_hpc.client.types import CallingOptions, ServeOptions
from computeai_hpc.common.text import labelled
from computeai_hpc.common.units import format_size
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.tui.screens.deploy_form import ask_and_deploy
from computeai_hpc.tui.screens.listing import ListingScreen
from computeai_hpc.tui.widgets.table import Cell, Column

if TYPE_CHECKING:
    from computeai_hpc.client.types import DeploymentStatus, Listed


class CatalogueScreen(ListingScreen["Listed"]):
    EMPTY_TEXT = "Nothing is listed. `computeai catalogue add` lists a model."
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

    def fetch_rows(self) -> list[Listed]:
        return self.shared.polling_client.catalogue.all()

    def identify(self, row: Listed) -> str:
        return row.reference

    def make_cells(self, row: Listed) -> Sequence[Cell]:
        return [row.reference, row.format, format_size(row.size), row.description]

    def fetch_details(self, row: Listed) -> str:
        fields = [("about", row.description), ("by", row.author), ("price", row.charges)]
        return "\n".join([row.reference, *labelled(fields)])

    def action_open(self) -> None:
        if self.current:
            self.perform(partial(self._find_or_deploy, self.current), self._open_deployment)

    def _find_or_deploy(self, model: Listed) -> DeploymentStatus:
        client = self.shared.make_client()
        for deployment in client.deployments.all():
            if deployment.model == model.reference and not deployment.is_over:
                return deployment
        uses_gpu = model.is_language_model and any(client.cluster.offer().gpu_types.values())
        spec = JobSpec(gpus="1" if uses_gpu else None)
        calling = CallingOptions(folder=self.shared.project)
        launched = client.deployments.serve(
            model.reference, spec, ServeOptions(), calling, new_job_id(), watcher=self.report_progress
        )
        return client.deployments.status(launched.name)

    def _open_deployment(self, deployment: DeploymentStatus) -> None:
        if deployment.can_chat and deployment.state == "READY":
            self.shared.to_chat_with = deployment.name
            self.shared.action_page("chat")
        else:
            self.shared.to_chat_with = None
            self.shared.action_page("serve")

    def action_deploy(self) -> None:
        if self.current:
            ask_and_deploy(self, self.current.reference)

    def action_withdraw(self) -> None:
        model = self.current
        if model is None:
            return

        def withdraw() -> str:
            withdrawn = self.shared.make_client().catalogue.withdraw(model.reference)
            return f"Delisted {withdrawn.reference}"

        self.confirm_and_perform(f"Take {model.reference} off the list?", "The model stays.", "Delist", withdraw)
