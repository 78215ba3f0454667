"""Small screens that open over another screen."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

from rich.table import Table
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Button, DirectoryTree, Static

from computeai_hpc.tui.widgets.cells import plain

# Textual's own keys for moving and editing would crowd the list of keys.
_UNLISTED_ACTIONS = ("scroll_", "page_", "screen.copy", "cursor_", "delete_", "app.focus")


class ConfirmDialog(ModalScreen[bool]):
    """Asks a question, with a button that says `verb` for yes."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)"),
        Binding("n,escape", "dismiss(False)"),
        Binding("left,right", "app.focus_next"),
    ]

    def __init__(self, question: str, detail: str, verb: str) -> None:
        super().__init__()
        self._question = question
        self._detail = detail
        self._verb = verb

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain(self._question, "bold"))
            yield Static(plain(self._detail))
            with Horizontal(classes="buttons"):
                yield Button("No (n)", id="no", compact=True)  # It is first, so that a stray Enter loses nothing.
                yield Button(f"{self._verb} (y)", "error", id="yes", compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id == "yes")


def ask_to_confirm(app: App[Any], question: str, detail: str, verb: str, on_yes: Callable[[], object]) -> None:
    """Open a ConfirmDialog, and call `on_yes` if the user agrees."""

    def take_answer(agrees: bool | None) -> None:
        if agrees:
            on_yes()

    app.push_screen(ConfirmDialog(question, detail, verb), take_answer)


class NoticeDialog(ModalScreen[None]):
    """Shows a text until it is closed."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,enter,q", "dismiss")]

    def __init__(self, title: str, text: str) -> None:
        super().__init__()
        self._title = title
        self._text = text

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog"):
            yield Static(plain(f"{self._title} (Esc closes)\n", "bold"))
            yield Static(plain(self._text))


class KeysDialog(ModalScreen[None]):
    """Lists the keys of the screen beneath it."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss")]

    def __init__(self, bindings: list[Binding]) -> None:
        super().__init__()
        self._by_description: dict[str, list[Binding]] = {}
        for binding in bindings:
            if binding.description and not binding.system and not binding.action.startswith(_UNLISTED_ACTIONS):
                self._by_description.setdefault(binding.description, []).append(binding)

    def compose(self) -> ComposeResult:
        table = Table.grid(padding=(0, 2))
        for description, bindings in self._by_description.items():
            keys = " ".join(dict.fromkeys(map(self.app.get_key_display, bindings)))
            table.add_row(plain(keys, "bold"), plain(description), plain(bindings[0].tooltip, "dim"))
        with VerticalScroll(classes="dialog"):
            yield Static(plain("Keys here (Esc closes)\n", "bold"))
            yield Static(table)


class _ScriptTree(DirectoryTree):
    ICON_NODE = "▸ "
    ICON_NODE_EXPANDED = "▾ "
    ICON_FILE = "  "

    def filter_paths(self, paths: Iterable[Path]) -> Iterable[Path]:
        visible = (path for path in paths if path.name.isprintable() and not path.name.startswith((".", "__")))
        return [path for path in visible if path.suffix in (".py", ".sh") or path.is_dir()]


class PickScriptDialog(ModalScreen[Path | None]):
    """Lets the user choose a script under a folder."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain("Pick a script (Enter chooses, Esc closes)\n", "bold"))
            yield _ScriptTree(self._folder)

    def on_directory_tree_file_selected(self, event: DirectoryTree.FileSelected) -> None:
        self.dismiss(event.path)
