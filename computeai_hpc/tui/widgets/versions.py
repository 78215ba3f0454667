"""What the screens of datasets, code and models share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.client.text import registry
from computeai_hpc.common.text import located
from computeai_hpc.common.units import format_day, format_size, plural
from computeai_hpc.registry.collection import Collection, VersionInfo
from computeai_hpc.tui.widgets.form import Answers, NoticeDialog, Question
from computeai_hpc.tui.widgets.listing import Listing
from computeai_hpc.tui.widgets.table import Cell, Column


class VersionsScreen(Listing):
    TOPIC: ClassVar[str]
    REFRESH_EVERY = 30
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
    _every_version = False

    @property
    def collection(self) -> Collection:
        found: Collection = getattr(self.main.actor(), self.TOPIC)
        return found

    def more(self, item: VersionInfo) -> dict[str, Any]:
        return {}

    def fetch(self) -> list[VersionInfo]:
        found: list[VersionInfo] = getattr(self.main.watcher, self.TOPIC).all(None, self._every_version)
        return found

    def identity(self, row: VersionInfo) -> str:
        return row.reference

    def cells(self, row: VersionInfo) -> Sequence[Cell]:
        day, note = format_day(row.added), registry.note(row, {})
        tone = "bad" if not row.whole else "warn" if row.warnings else "muted"
        return [row.full_name, registry.version(row), f"{row.files:,}", format_size(row.size), day, (note, tone)]

    def describe(self, row: VersionInfo) -> str:
        details = registry.details(row, self.collection.contents(row.reference), self.more(row))
        return "\n".join([*(f"! {warning}" for warning in row.warnings), details])

    def located(self, typed: str) -> str:
        return located(typed, self.main.project)

    def action_versions(self) -> None:
        self._every_version = not self._every_version
        self.look()

    def action_get(self) -> None:
        def get(answers: Answers) -> str:
            folder = self.located(answers["To"])
            paths = self.collection.get(item.reference, folder, watcher=self.watch_progress)
            return f"Copied {plural(len(paths), 'file')} to {folder}"

        if item := self.current:
            self.inquire(f"Copy out {item.reference}", [Question("To")], get, {"To": item.name})

    def action_diff(self) -> None:
        if item := self.current:
            self.act(
                lambda: registry.changes(self.collection.diff(item.reference)[:1000]),
                lambda text: self.app.push_screen(NoticeDialog(f"Changes in {item.reference}", text)),
            )

    def action_name(self) -> None:
        def name(answers: Answers) -> str:
            if answers["Alias"]:
                self.collection.alias(item.reference, answers["Alias"].removeprefix("@"))
            return f"Saved {self.collection.describe(item.reference, answers['About']).reference}"

        if item := self.current:
            self.inquire(
                item.reference, [Question("Alias", "prod"), Question("About")], name, {"About": item.description}
            )

    def action_publish(self) -> None:
        def publish(answers: Answers) -> str:
            return registry.added(
                self.collection.publish(item.reference, answers["Project"], watcher=self.watch_progress)
            )

        if item := self.current:
            self.inquire(f"Publish {item.reference}", [Question("Project")], publish)

    def action_remove(self) -> None:
        if item := self.current:
            self.confirm(
                f"Remove {item.reference}?",
                registry.removal([item]),
                "Remove",
                lambda: f"Removed {self.collection.remove(item.reference)[0].reference}",
            )
