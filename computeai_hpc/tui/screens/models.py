"""Models, with their lineage and what they lack to be served."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.client import Client
from computeai_hpc.client.text import registry
from computeai_hpc.client.types import CallingOptions
from computeai_hpc.tui.screens.deploy_form import ask_and_deploy
from computeai_hpc.tui.screens.versions import VersionsScreen
from computeai_hpc.tui.widgets.form import Answers, Question

if TYPE_CHECKING:
    from computeai_hpc.client.types import Collection, Interface, VersionInfo

_CALLING_QUESTIONS = (
    Question("Inputs", "x:float32:-1,3,224,224"),
    Question("Outputs", "y:float32:-1,1000"),
    Question("Loader", "module:function, for bare weights"),
)


class ModelsScreen(VersionsScreen):
    EMPTY_TEXT = "No models yet. A completed job's model appears here. Press a to add your own."
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("e", "set", "Tensors", tooltip="Say how it is called"),
        Binding("d", "deploy", "Deploy", tooltip="Serve this version"),
    ]

    def get_collection(self, client: Client) -> Collection:
        return client.models

    def fetch_interface(self, item: VersionInfo) -> Interface:
        return self.shared.make_client().models.interface(item.reference)

    def _make_calling(self, answers: Answers) -> CallingOptions:
        return CallingOptions(
            inputs=answers["Inputs"].split(),
            outputs=answers["Outputs"].split(),
            loader=answers["Loader"] or None,
            folder=self.shared.project,
        )

    def action_add(self) -> None:
        def add(answers: Answers) -> str:
            item = self.shared.make_client().models.add(
                self.full_path(answers["Source"]),
                answers["Name"] or None,
                calling=self._make_calling(answers),
                watcher=self.report_progress,
            )
            return registry.format_added(item)

        questions = [Question("Source", "a file, a folder or hf://ORG/NAME"), Question("Name", "the source's own")]
        self.ask_and_perform("Add a model", [*questions, *_CALLING_QUESTIONS], add)

    def action_deploy(self) -> None:
        if self.current:
            ask_and_deploy(self, self.current.reference)

    def action_set(self) -> None:
        item = self.current
        if item is None:
            return

        def save(answers: Answers) -> str:
            saved = self.shared.make_client().models.set_calling(item.reference, self._make_calling(answers))
            return f"Saved {saved.reference}"

        self.ask_and_perform(f"How {item.reference} is called (empty keeps what is there)", _CALLING_QUESTIONS, save)
