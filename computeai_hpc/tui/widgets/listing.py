"""A screen with a table, the details of the row under the cursor, and actions that ask first."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import ScrollableContainer
from textual.widgets import Static

from computeai_hpc.client.text import registry
from computeai_hpc.common.progress import Progress
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.tui.widgets.base import Base, plain
from computeai_hpc.tui.widgets.dialogs import Confirm
from computeai_hpc.tui.widgets.form import Answers, Form, Question
from computeai_hpc.tui.widgets.table import Cell, Column, Table

T = TypeVar("T")


def words_of(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{text} cannot be split into words", f"{error}.") from None


class Listing(Base):
    AUTO_FOCUS = "Table"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "app.page('jobs')", "Back", show=False)]
    COLUMNS: ClassVar[Sequence[Column]]
    EMPTY: ClassVar[str]

    def fetch(self) -> Sequence[Any]:
        """Off the UI's thread, like `describe`."""
        raise NotImplementedError

    def describe(self, row: Any) -> str:
        raise NotImplementedError

    def cells(self, row: Any) -> Sequence[Cell]:
        raise NotImplementedError

    def identity(self, row: Any) -> object:
        return row.name

    def body(self) -> ComposeResult:
        yield Table(self.COLUMNS, self.cells, empty="Reading…", id="listing")
        with ScrollableContainer(id="details"):
            yield Static()
        yield Static(id="doing", classes="note")

    @property
    def current(self) -> Any:
        return self.query_one(Table).current

    def look(self) -> None:
        self.ask("rows", self.fetch, self._got, lambda error: self._show(str(error)))

    def _got(self, rows: Sequence[Any]) -> None:
        table, before = self.query_one(Table), self.current and self.identity(self.current)
        table.empty = self.EMPTY
        table.show(rows, next((at for at, row in enumerate(rows) if self.identity(row) == before), None))
        self.on_table_moved()

    def on_table_moved(self) -> None:
        row = self.current
        self.ask("details", lambda: self.describe(row) if row else "", self._show, lambda error: self._show(str(error)))

    def _show(self, text: str) -> None:
        self.query_one("#details Static", Static).update(plain(text))

    def say_doing(self, text: str) -> None:
        self.query_one("#doing", Static).update(plain(text))

    def watch_progress(self, now: Progress) -> None:
        self.call_later(self.say_doing, registry.progress(now))

    def act(
        self,
        work: Callable[[], T],
        done: Callable[[T], object] | None = None,
        failed: Callable[[ComputeAIError], object] | None = None,
    ) -> None:
        """By default, what `work` returns is told."""

        def finish(deliver: Callable[[Any], object], value: object) -> None:
            self.say_doing("")
            deliver(value)
            self.look()

        self.say_doing("Working…")
        self.ask(
            f"action {id(work)}",
            work,
            lambda value: finish(done or (lambda text: self.main.tell(str(text))), value),
            lambda error: finish(failed or self.main.complain, error),
        )

    def inquire(
        self,
        title: str,
        questions: Sequence[Question],
        work: Callable[[Answers], T],
        answers: Answers | None = None,
        done: Callable[[T], object] | None = None,
        problem: str = "",
    ) -> None:
        """After a refusal the form comes back as it was filled."""

        def go(given: Answers | None) -> None:
            def again(error: ComputeAIError) -> None:
                if self.is_current:
                    self.inquire(title, questions, work, given, done, str(error))
                else:
                    self.main.complain(error)

            if given is not None:
                self.act(lambda: work(given), done, again)

        self.app.push_screen(Form(title, questions, answers or {}, problem), go)

    def confirm(self, question: str, detail: str, verb: str, work: Callable[[], str]) -> None:
        self.app.push_screen(Confirm(question, detail, verb), lambda yes: self.act(work) if yes else None)
