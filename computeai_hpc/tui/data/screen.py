"""Datasets, with a preview of each."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.client.text import registry
from computeai_hpc.errors import InputError
from computeai_hpc.tui.widgets.form import Answers, NoticeDialog, Question
from computeai_hpc.tui.widgets.listing import words_of
from computeai_hpc.tui.widgets.versions import VersionsScreen

_WAYS = ("copy", "link", "no-extract")


class DataScreen(VersionsScreen):
    TOPIC = "datasets"
    EMPTY = "No datasets yet. Press a to add one."
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("e", "edit", "Edit", tooltip="Add, replace or remove files, as a new version"),
        Binding("f", "preview", "Preview", show=False, tooltip="Of any one file"),
    ]

    def action_add(self) -> None:
        def add(answers: Answers) -> str:
            if (how := answers["How"] or "copy") not in _WAYS:
                raise InputError(f'there is no way "{how}"', fix=", ".join(_WAYS))
            source, name = self.located(answers["Source"]), answers["Name"] or None
            return registry.added(
                self.main.actor().datasets.add(
                    source, name, extract=how != "no-extract", link=how == "link", watcher=self.watch_progress
                )
            )

        source = Question("Source", "a path, an archive, a URL or hf://ORG/NAME")
        self.inquire(
            "Add a dataset", [source, Question("Name", "the source's own"), Question("How", ", ".join(_WAYS))], add
        )

    def action_edit(self) -> None:
        def edit(answers: Answers) -> str:
            put = [(self.located(answers["Add"]), answers["As"] or "./")] if answers["Add"] else []
            datasets = self.main.actor().datasets
            return registry.added(datasets.edit(item.reference, put, words_of(answers["Remove"]), self.watch_progress))

        if item := self.current:
            questions = [
                Question("Add", "a file or folder"),
                Question("As", "its path in the dataset"),
                Question("Remove", "paths or globs"),
            ]
            self.inquire(f"A new version from {item.reference}", questions, edit)

    def action_preview(self) -> None:
        if item := self.current:
            self.inquire(
                f"Preview in {item.reference}",
                [Question("File", "its path in the dataset")],
                lambda answers: registry.previews(self.collection.contents(item.reference, answers["File"], 20)),
                done=lambda text: self.app.push_screen(NoticeDialog(item.reference, text)),
            )


SCREEN = DataScreen
