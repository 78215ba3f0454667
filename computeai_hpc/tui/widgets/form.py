"""A few questions in a dialog."""

import shlex
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Label, Static

from computeai_hpc.errors import InputError
from computeai_hpc.tui.widgets.cells import plain

Answers = dict[str, str]  # Each answer is under its question's label.


class Question(NamedTuple):
    label: str
    hint: str = ""


def split_words(answer: str) -> list[str]:
    """Split an answer as a shell would."""
    try:
        return shlex.split(answer)
    except ValueError as error:
        raise InputError(f"{answer} cannot be split into words", f"{error}.") from None


class FormDialog(ModalScreen[Answers | None]):
    """Asks questions, starting from the given answers. It closes with the new answers, or with None after Esc."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss"),
        Binding("down", "app.focus_next"),
        Binding("up", "app.focus_previous"),
    ]

    def __init__(self, title: str, questions: Sequence[Question], answers: Answers, problem: str = "") -> None:
        super().__init__()
        self._title = title
        self._questions = questions
        self._answers = answers
        self._problem = problem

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
