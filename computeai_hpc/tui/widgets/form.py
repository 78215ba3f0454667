"""A few questions in a dialog."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Label, Static

from computeai_hpc.tui.widgets.base import plain

Answers = dict[str, str]


class Question(NamedTuple):
    label: str
    hint: str = ""


class Form(ModalScreen[Answers | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss"),
        Binding("down", "app.focus_next"),
        Binding("up", "app.focus_previous"),
    ]

    def __init__(self, title: str, questions: Sequence[Question], answers: Answers, problem: str = "") -> None:
        super().__init__()
        self._title, self._questions, self._answers, self._problem = title, questions, answers, problem

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain(f"{self._title}\n", "bold"))
            for label, hint in self._questions:
                with Horizontal(classes="question"):
                    yield Label(label)
                    yield Input(self._answers.get(label, ""), placeholder=hint, name=label, compact=True)
            if self._problem:
                yield Static(plain(f"\n{self._problem}"), classes="problem")
            yield Static(plain("\nTab moves, Enter goes ahead, Esc closes", "dim"))

    def on_input_submitted(self) -> None:
        self.dismiss({field.name or "": field.value.strip() for field in self.query(Input)})


class NoticeDialog(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,enter,q", "dismiss")]

    def __init__(self, title: str, text: str) -> None:
        super().__init__()
        self._title, self._text = title, text

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog"):
            yield Static(plain(f"{self._title} (Esc closes)\n", "bold"))
            yield Static(plain(self._text))
