"""The modules and packages that every job can import."""

from computeai_hpc.client.text import registry
from computeai_hpc.tui.widgets.form import Answers, Question
from computeai_hpc.tui.widgets.versions import VersionsScreen


class CodeScreen(VersionsScreen):
    TOPIC = "code"
    EMPTY = "No shared code yet. Press a to add a module or a package."

    def action_add(self) -> None:
        def add(answers: Answers) -> str:
            return registry.added(self.main.actor().code.add(self.located(answers["Source"]), answers["Name"] or None))

        self.inquire(
            "Add shared code", [Question("Source", "module.py, or a package"), Question("Name", "its own")], add
        )


SCREEN = CodeScreen
