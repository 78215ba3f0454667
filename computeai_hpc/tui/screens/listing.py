"""The base of screens that have a table, the details of the row under the cursor, and actions on that row."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import ScrollableContainer
from textual.widgets import Static

from computeai_hpc.client.text.registry import format_progress
from computeai_hpc.common.progress import Progress
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.tui.background_calls import ErrorHandler, T
from computeai_hpc.tui.screens.base import BaseScreen
from computeai_hpc.tui.widgets.cells import plain
from computeai_hpc.tui.widgets.dialogs import NoticeDialog, ask_to_confirm
from computeai_hpc.tui.widgets.form import Answers, FormDialog, Question
from computeai_hpc.tui.widgets.table import Cell, Column, Table

Row = TypeVar("Row")


class ListingScreen(BaseScreen, Generic[Row]):
    """A listing sets COLUMNS and EMPTY_TEXT, and defines the first four methods."""

    AUTO_FOCUS = "Table"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "app.page('jobs')", "Back", show=False)]
    COLUMNS: ClassVar[Sequence[Column]]
    EMPTY_TEXT: ClassVar[str]

    def fetch_rows(self) -> Sequence[Row]:
        """Return the rows. This runs off the UI's thread."""
        raise NotImplementedError

    def fetch_details(self, row: Row) -> str:
        """Return the text under the table. This runs off the UI's thread."""
        raise NotImplementedError

    def make_cells(self, row: Row) -> Sequence[Cell]:
        """Return a row's cell for each of COLUMNS."""
        raise NotImplementedError

    def identify(self, row: Row) -> object:
        """Return what stays the same in a row from one reload to the next, so that the cursor can keep to the row."""
        raise NotImplementedError

    def compose_body(self) -> ComposeResult:
        yield Table(self.COLUMNS, self.make_cells, empty_text="Reading…", id="listing")
        with ScrollableContainer(id="details"):
            yield Static()
        yield Static(id="doing", classes="note")

    @property
    def current(self) -> Row | None:
        """Return the row under the cursor."""
        row: Row | None = self.query_one(Table).current
        return row

    def reload(self) -> None:
        self.call_in_background("rows", self.fetch_rows, self.show_rows, self._show_details)

    def show_rows(self, rows: Sequence[Row]) -> None:
        before = self.current
        cursor = None
        if before is not None:
            wanted = self.identify(before)
            cursor = next((index for index, row in enumerate(rows) if self.identify(row) == wanted), None)
        table = self.query_one(Table)
        table.empty_text = self.EMPTY_TEXT
        table.show(rows, cursor)
        self.on_table_moved()

    def on_table_moved(self) -> None:
        row = self.current

        def fetch() -> str:
            return "" if row is None else self.fetch_details(row)

        self.call_in_background("details", fetch, self._show_details, self._show_details)

    def _show_details(self, details: str | ComputeAIError) -> None:
        self.query_one("#details Static", Static).update(plain(details))

    def _show_activity(self, text: str) -> None:
        self.query_one("#doing", Static).update(plain(text))

    def report_progress(self, progress: Progress) -> None:
        """Show how far an action has come. This may be called off the UI's thread."""
        self.call_later(self._show_activity, format_progress(progress))

    def show_text(self, title: str, text: str) -> None:
        self.app.push_screen(NoticeDialog(title, text))

    def perform(
        self,
        work: Callable[[], T],
        on_result: Callable[[T], object] | None = None,
        on_error: ErrorHandler | None = None,
    ) -> None:
        """Run an action in the background, and then reload. By default, its result is shown as a notice."""

        def show_as_notice(result: T) -> None:
            self.shared.show_notice(str(result))

        def finish(handler: Callable[[Any], object], value: object) -> None:
            self._show_activity("")
            handler(value)
            self.reload()

        self._show_activity("Working…")
        self.call_in_background(
            f"action {id(work)}",
            work,
            lambda result: finish(on_result or show_as_notice, result),
            lambda error: finish(on_error or self.shared.show_error, error),
        )

    def ask_and_perform(
        self,
        title: str,
        questions: Sequence[Question],
        work: Callable[[Answers], T],
        answers: Answers | None = None,
        on_result: Callable[[T], object] | None = None,
    ) -> None:
        """Open a form, and run an action with its answers. After an error, the form comes back as it was filled."""

        def take_answers(given: Answers | None) -> None:
            if given is not None:
                self.perform(lambda: work(given), on_result, lambda error: ask_again(given, error))

        def ask_again(given: Answers, error: ComputeAIError) -> None:
            if self.is_current:
                self.app.push_screen(FormDialog(title, questions, given, str(error)), take_answers)
            else:
                self.shared.show_error(error)

        self.app.push_screen(FormDialog(title, questions, answers or {}), take_answers)

    def confirm_and_perform(self, question: str, detail: str, verb: str, work: Callable[[], str]) -> None:
        ask_to_confirm(self.app, question, detail, verb, lambda: self.perform(work))
