"""Hours and cost. Slurm's accounting is asked only when the screen is opened or its question is changed."""

from collections.abc import Sequence
from typing import ClassVar, get_args

from textual.binding import Binding, BindingType

from computeai_hpc.client.text import teams
from computeai_hpc.cluster.teams.usage import By, UsageReport, UsageRow
from computeai_hpc.common.text import aligned
from computeai_hpc.tui.widgets.form import Answers, Form, Question
from computeai_hpc.tui.widgets.listing import Listing
from computeai_hpc.tui.widgets.table import Cell, Column

_QUESTIONS = (
    Question("Since", "the start of the month; or 2026-03, 30d"),
    Question("Until", "now"),
    Question("Project", "all of yours"),
    Question("User", "all"),
)
_MOST_BARS = 24


class UsageScreen(Listing):
    EMPTY = "No job ran in this period. f changes it."
    COLUMNS = (
        Column("", 12, grows=1),
        Column("JOBS", 7, right=True),
        Column("ATTEMPTS", 8, right=True, from_width=100),
        Column("GPU HOURS", 11, right=True),
        Column("CPU HOURS", 12, right=True),
        Column("LOST GPU H", 10, right=True),
        Column("LOST CPU H", 10, right=True, from_width=100),
        Column("COST", 14, right=True),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("b", "by", "Group by", tooltip="Project, user, job or month"),
        Binding("f", "filter", "Filter", tooltip="The period, a project or a user"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._by: By = "project"
        self._answers: Answers = {}
        self._report = UsageReport(since=0, until=0, currency="", lines=[], notes=[])

    def fetch(self) -> list[UsageRow]:
        since, until, project, user = (self._answers.get(question.label) or None for question in _QUESTIONS)
        self._report = self.main.actor().cluster.usage(self._by, since, until, project, user)
        return self._report.lines

    def identity(self, row: UsageRow) -> str:
        return row.key

    def cells(self, row: UsageRow) -> Sequence[Cell]:
        return teams.usage_cells(row, self._report.currency)

    def describe(self, row: UsageRow) -> str:
        title, amounts = teams.to_plot(self._report.lines[:_MOST_BARS], self._by)
        return "\n".join([title, *aligned(teams.bars(amounts, 40)), *self._report.notes])

    def action_by(self) -> None:
        ways = get_args(By)
        self._by = ways[(ways.index(self._by) + 1) % len(ways)]
        self.look()

    def action_filter(self) -> None:
        def keep(answers: Answers | None) -> None:
            self._answers = answers or self._answers

        self.app.push_screen(Form("Usage of", _QUESTIONS, self._answers), keep)


SCREEN = UsageScreen
