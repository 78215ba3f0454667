"""Models, with their lineage and what they lack to be served."""

from typing import Any, ClassVar

import msgspec
from textual.binding import Binding, BindingType

from computeai_hpc.client.text import registry
from computeai_hpc.registry.collection import VersionInfo
from computeai_hpc.registry.models import Calling
from computeai_hpc.tui.widgets.deploy import deploy
from computeai_hpc.tui.widgets.form import Answers, Question
from computeai_hpc.tui.widgets.versions import VersionsScreen

_CALLING = (
    Question("Inputs", "x:float32:-1,3,224,224"),
    Question("Outputs", "y:float32:-1,1000"),
    Question("Loader", "module:function, for bare weights"),
)


class ModelsScreen(VersionsScreen):
    TOPIC = "models"
    EMPTY = "No models yet. A completed job's model comes by itself; a adds your own."
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("e", "set", "Tensors", tooltip="Say how it is called"),
        Binding("d", "deploy", "Deploy", tooltip="Serve this version"),
    ]

    def more(self, item: VersionInfo) -> dict[str, Any]:
        return msgspec.structs.asdict(self.main.actor().models.interface(item.reference))

    def _calling(self, answers: Answers) -> Calling:
        inputs, outputs = answers["Inputs"].split(), answers["Outputs"].split()
        return Calling(inputs=inputs, outputs=outputs, loader=answers["Loader"] or None, folder=self.main.project)

    def action_add(self) -> None:
        def add(answers: Answers) -> str:
            source, name, models = self.located(answers["Source"]), answers["Name"] or None, self.main.actor().models
            return registry.added(models.add(source, name, calling=self._calling(answers), watcher=self.watch_progress))

        source = Question("Source", "a file, a folder or hf://ORG/NAME")
        self.inquire("Add a model", [source, Question("Name", "the source's own"), *_CALLING], add)

    def action_deploy(self) -> None:
        if item := self.current:
            deploy(self, item.reference)

    def action_set(self) -> None:
        def save(answers: Answers) -> str:
            return f"Saved {self.main.actor().models.set_calling(item.reference, self._calling(answers)).reference}"

        if item := self.current:
            self.inquire(f"How {item.reference} is called (empty keeps what is there)", _CALLING, save)


SCREEN = ModelsScreen
