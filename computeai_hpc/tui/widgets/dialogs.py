"""Small screens over a screen."""

from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from rich.table import Table
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Button, DirectoryTree, Static

from computeai_hpc.tui.widgets.base import plain


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)"),
        Binding("n,escape", "dismiss(False)"),
        Binding("left,right", "app.focus_next"),
    ]

    def __init__(self, question: str, detail: str, verb: str) -> None:
        super().__init__()
        self._question, self._detail, self._verb = question, detail, verb

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain(self._question, "bold"))
            yield Static(plain(self._detail))
            with Horizontal(classes="buttons"):
                yield Button("No (n)", id="no", compact=True)  # first, so that a stray Enter loses nothing
                yield Button(f"{self._verb} (y)", "error", id="yes", compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id == "yes")


class KeysDialog(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss")]

    def __init__(self, bindings: list[Binding]) -> None:
        super().__init__()
        self._described = [binding for binding in bindings if binding.description and not binding.system]

    def compose(self) -> ComposeResult:
        actions: dict[str, list[Binding]] = {}
        for binding in self._described:
            if not binding.action.startswith(("scroll_", "page_", "screen.copy", "cursor_", "delete_", "app.focus")):
                actions.setdefault(binding.description, []).append(binding)
        table = Table.grid(padding=(0, 2))
        for description, bindings in actions.items():
            keys = " ".join(dict.fromkeys(map(self.app.get_key_display, bindings)))
            table.add_row(plain(keys, "bold"), plain(description), plain(bindings[0].tooltip, "dim"))
        with VerticalScroll(classes="dialog"):
            yield Static(plain("Keys here (Esc closes)\n", "bold"))
            yield Static(table)


class _Scripts(DirectoryTree):
    ICON_NODE, ICON_NODE_EXPANDED, ICON_FILE = "▸ ", "▾ ", "  "

    def filter_paths(self, paths: Iterable[Path]) -> Iterable[Path]:
        shown = (path for path in paths if path.name.isprintable() and not path.name.startswith((".", "__")))
        return [path for path in shown if path.suffix in (".py", ".sh") or path.is_dir()]


class PickScript(ModalScreen[Path | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain("Pick a script (Enter chooses, Esc closes)\n", "bold"))
            yield _Scripts(self._folder)

    def on_directory_tree_file_selected(self, event: DirectoryTree.FileSelected) -> None:
        self.dismiss(event.path)
