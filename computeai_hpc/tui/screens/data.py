"""Datasets, with a preview of each."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.client import Client
from computeai_hpc.client.text import registry
from computeai_hpc.errors import InputError
from computeai_hpc.tui.screens.versions import VersionsScreen
from computeai_hpc.tui.widgets.form import Answers, Question, split_words

if TYPE_CHECKING:
    from computeai_hpc.client.types import Collection

_WAYS_TO_ADD = ("copy", "link", "no-extract")
_PREVIEW_ROWS = 20


class DataScreen(VersionsScreen):
    EMPTY_TEXT = "No datasets yet. Press a to add one."
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("e", "edit", "Edit", tooltip="Add, replace or remove files, as a new version"),
        Binding("f", "preview", "Preview", show=False, tooltip="Of any one file"),
    ]

    def get_collection(self, client: Client) -> Collection:
        return client.datasets

    def action_add(self) -> None:
        def add(answers: Answers) -> str:
            how = answers["How"] or "copy"
            if how not in _WAYS_TO_ADD:
                raise InputError(f'there is no way "{how}"', fix=", ".join(_WAYS_TO_ADD))
            item = self.shared.make_client().datasets.add(
                self.full_path(answers["Source"]),
                answers["Name"] or None,
                extract=how != "no-extract",
                link=how == "link",
                watcher=self.report_progress,
            )
            return registry.format_added(item)

        questions = [
            Question("Source", "a path, an archive, a URL or hf://ORG/NAME"),
            Question("Name", "the source's own"),
            Question("How", ", ".join(_WAYS_TO_ADD)),
        ]
        self.ask_and_perform("Add a dataset", questions, add)

    def action_edit(self) -> None:
        item = self.current
        if item is None:
            return

        def edit(answers: Answers) -> str:
            additions = []
            if answers["Add"]:
                additions.append((self.full_path(answers["Add"]), answers["As"] or "./"))
            datasets = self.shared.make_client().datasets
            edited = datasets.edit(item.reference, additions, split_words(answers["Remove"]), self.report_progress)
            return registry.format_added(edited)

        questions = [
            Question("Add", "a file or folder"),
            Question("As", "its path in the dataset"),
            Question("Remove", "paths or globs"),
        ]
        self.ask_and_perform(f"A new version from {item.reference}", questions, edit)

    def action_preview(self) -> None:
        item = self.current
        if item is None:
            return

        def preview(answers: Answers) -> str:
            return registry.format_previews(self.collection.contents(item.reference, answers["File"], _PREVIEW_ROWS))

        questions = [Question("File", "its path in the dataset")]
        show = partial(self.show_text, item.reference)
        self.ask_and_perform(f"Preview in {item.reference}", questions, preview, on_result=show)
