"""The base of the screens of datasets, code and models."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.client import Client
from computeai_hpc.client.text import registry
from computeai_hpc.common.text import resolve_path
from computeai_hpc.common.units import format_day, format_size, plural
from computeai_hpc.tui.screens.listing import ListingScreen
from computeai_hpc.tui.widgets.form import Answers, Question
from computeai_hpc.tui.widgets.table import Cell, Column

if TYPE_CHECKING:
    from computeai_hpc.client.types import Collection, Interface, VersionInfo

_MOST_CHANGES = 1000


class VersionsScreen(ListingScreen["VersionInfo"]):
    """A screen of versions defines `get_collection` and `action_add`."""

    RELOAD_SECONDS = 30
    COLUMNS = (
        Column("NAME", 16, grows=1),
        Column("VERSION", 10),
        Column("FILES", 9, right=True),
        Column("SIZE", 8, right=True),
        Column("ADDED", 10, from_width=100),
        Column("NOTE", 20, grows=2),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("a", "add", "Add", tooltip="A new one, or the next version"),
        Binding("v", "versions", "Versions", tooltip="Show every version, or only the latest"),
        Binding("o", "get", "Copy out", tooltip="To a folder of yours"),
        Binding("c", "diff", "Changes", tooltip="Since the version before"),
        Binding("n", "name", "Alias", tooltip="Set an alias or the description"),
        Binding("p", "publish", "Publish", show=False, tooltip="Copy it to a project"),
        Binding("D", "remove", "Remove", tooltip="This version"),
    ]
    _shows_every_version = False

    def get_collection(self, client: Client) -> Collection:
        """Return the client's topic that holds this screen's versions."""
        raise NotImplementedError

    def fetch_interface(self, item: VersionInfo) -> Interface | None:
        """Return how a version is called, if it is a model."""
        return None

    @property
    def collection(self) -> Collection:
        """Return the collection for what the user has asked for."""
        return self.get_collection(self.shared.make_client())

    def fetch_rows(self) -> list[VersionInfo]:
        return self.get_collection(self.shared.polling_client).all(None, self._shows_every_version)

    def identify(self, row: VersionInfo) -> str:
        return row.reference

    def make_cells(self, row: VersionInfo) -> Sequence[Cell]:
        if not row.whole:
            tone = "bad"
        elif row.warnings:
            tone = "warn"
        else:
            tone = "muted"
        return [
            row.full_name,
            registry.format_version(row),
            f"{row.files:,}",
            format_size(row.size),
            format_day(row.added),
            (registry.format_note(row), tone),
        ]

    def fetch_details(self, row: VersionInfo) -> str:
        details = registry.format_details(row, self.collection.contents(row.reference), self.fetch_interface(row))
        return "\n".join([*(f"! {warning}" for warning in row.warnings), details])

    def full_path(self, typed: str) -> str:
        return resolve_path(typed, self.shared.project)

    def action_versions(self) -> None:
        self._shows_every_version = not self._shows_every_version
        self.reload()

    def action_get(self) -> None:
        item = self.current
        if item is None:
            return

        def copy_out(answers: Answers) -> str:
            folder = self.full_path(answers["To"])
            paths = self.collection.get(item.reference, folder, watcher=self.report_progress)
            return f"Copied {plural(len(paths), 'file')} to {folder}"

        self.ask_and_perform(f"Copy out {item.reference}", [Question("To")], copy_out, {"To": item.name})

    def action_diff(self) -> None:
        item = self.current
        if item is None:
            return

        def list_changes() -> str:
            return registry.format_changes(self.collection.diff(item.reference)[:_MOST_CHANGES])

        self.perform(list_changes, partial(self.show_text, f"Changes in {item.reference}"))

    def action_name(self) -> None:
        item = self.current
        if item is None:
            return

        def save(answers: Answers) -> str:
            if answers["Alias"]:
                self.collection.alias(item.reference, answers["Alias"].removeprefix("@"))
            saved = self.collection.describe(item.reference, answers["About"])
            return f"Saved {saved.reference}"

        questions = [Question("Alias", "prod"), Question("About")]
        self.ask_and_perform(item.reference, questions, save, {"About": item.description})

    def action_publish(self) -> None:
        item = self.current
        if item is None:
            return

        def publish(answers: Answers) -> str:
            copy = self.collection.publish(item.reference, answers["Project"], watcher=self.report_progress)
            return registry.format_added(copy)

        self.ask_and_perform(f"Publish {item.reference}", [Question("Project")], publish)

    def action_remove(self) -> None:
        item = self.current
        if item is None:
            return

        def remove() -> str:
            removed = self.collection.remove(item.reference)
            return f"Removed {removed[0].reference}"

        self.confirm_and_perform(f"Remove {item.reference}?", registry.format_removal([item]), "Remove", remove)
