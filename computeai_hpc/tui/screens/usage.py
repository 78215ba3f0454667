"""Hours and cost. Slurm's accounting is asked only when the screen is opened or its question is changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, get_args

from textual.binding import Binding, BindingType

from computeai_hpc.client.text import teams
from computeai_hpc.client.types import UsageGrouping, UsageRow
from computeai_hpc.tui.screens.base import step_through
from computeai_hpc.tui.screens.listing import ListingScreen
from computeai_hpc.tui.widgets.form import Answers, FormDialog, Question
from computeai_hpc.tui.widgets.table import Cell, Column

if TYPE_CHECKING:
    from computeai_hpc.client.types import UsageReport

_QUESTIONS = (
    Question("Since", "the start of the month; or 2026-03, 30d"),
    Question("Until", "now"),
    Question("Project", "all of yours"),
    Question("User", "all"),
)
_MOST_BARS = 24
_BAR_WIDTH = 40


class UsageScreen(ListingScreen[UsageRow]):
    EMPTY_TEXT = "No job ran in this period. Press f to change the period."
    COLUMNS = (
        Column("", 12, grows=1),
        Column("JOBS", 7, right=True, from_width=90),
        Column("ATTEMPTS", 8, right=True, from_width=116),
        Column("GPU HOURS", 11, right=True),
        Column("IDLE", 9, right=True),
        Column("UNMEASURED", 10, right=True, from_width=100),
        Column("CPU HOURS", 12, right=True),
        Column("LOST GPU H", 10, right=True),
        Column("LOST CPU H", 10, right=True, from_width=116),
        Column("COST", 14, right=True),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("b", "by", "Group by", tooltip="Project, user, job or month"),
        Binding("f", "filter", "Filter", tooltip="The period, a project or a user"),
    ]
    _report: UsageReport  # This is set before there is any row to draw.

    def __init__(self) -> None:
        super().__init__()
        self._by: UsageGrouping = "project"
        self._filters: Answers = {}

    def fetch_rows(self) -> list[UsageRow]:
        since, until, project, user = (self._filters.get(question.label) or None for question in _QUESTIONS)
        self._report = self.shared.make_client().cluster.usage(self._by, since, until, project, user)
        return self._report.lines

    def identify(self, row: UsageRow) -> str:
        return row.key

    def make_cells(self, row: UsageRow) -> Sequence[Cell]:
        return teams.format_usage_cells(row, self._report.currency)

    def fetch_details(self, row: UsageRow) -> str:
        title, amounts = teams.choose_hours_to_plot(self._report.lines[:_MOST_BARS], self._by)
        return "\n".join([title, *teams.draw_bars(amounts, _BAR_WIDTH), *self._report.notes])

    def action_by(self) -> None:
        self._by = step_through(get_args(UsageGrouping), self._by)
        self.reload()

    def action_filter(self) -> None:
        self.app.push_screen(FormDialog("Usage of", _QUESTIONS, self._filters), self._keep_filters)

    def _keep_filters(self, answers: Answers | None) -> None:
        """Keep the answers. The screen reloads by itself when the dialog closes."""
        if answers:
            self._filters = answers
