"""The modules and packages that every job can import."""

from __future__ import annotations

from typing import TYPE_CHECKING

from computeai_hpc.client import Client
from computeai_hpc.client.text import registry
from computeai_hpc.tui.screens.versions import VersionsScreen
from computeai_hpc.tui.widgets.form import Answers, Question

if TYPE_CHECKING:
    from computeai_hpc.client.types import Collection


class CodeScreen(VersionsScreen):
    EMPTY_TEXT = "No shared code yet. Press a to add a module or a package."

    def get_collection(self, client: Client) -> Collection:
        return client.code

    def action_add(self) -> None:
        def add(answers: Answers) -> str:
            item = self.shared.make_client().code.add(self.full_path(answers["Source"]), answers["Name"] or None)
            return registry.format_added(item)

        questions = [Question("Source", "module.py, or a package"), Question("Name", "its own")]
        self.ask_and_perform("Add shared code", questions, add)
