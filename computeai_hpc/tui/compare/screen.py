"""The curves of the chosen jobs or of a sweep's tasks, and their ranking."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Goal, TaskScore
from computeai_hpc.tui.widgets.base import Base
from computeai_hpc.tui.widgets.plot import LETTERS, Curve, Plot, style_of
from computeai_hpc.tui.widgets.states import number, sparkline
from computeai_hpc.tui.widgets.table import Cell, Column, Table

if TYPE_CHECKING:
    from computeai_hpc.jobs.status.results import Curves

_LATEST = 5  # jobs to show when none were chosen
_MOST_JOBS = 200


class CompareScreen(Base):
    CSS_PATH = "screen.tcss"
    AUTO_FOCUS = "Table"
    REFRESH_EVERY = 3
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.page('jobs')", "Back"),
        Binding("enter", "open", "Open", tooltip="This job's logs and curves"),
        Binding("m", "metric", "Metric", tooltip="Rank and plot by the next metric"),
        Binding("v", "reverse", "Reverse", tooltip="Whether lower or higher is better"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.table = Table([], self._cells, "Mark jobs with Space in the list, or stand on a sweep, and press c.")
        self.metric = ""
        self._found: list[Curves] = []
        self._lowest_first: bool | None = None  # None while nothing tells which way is better.
        self._parameters: list[str] = []
        self._plotted: dict[str, int] = {}  # each one's colour, which it keeps as the ranking changes

    def body(self) -> ComposeResult:
        yield Plot()
        yield self.table

    def look(self) -> None:
        app = self.main
        lines = app.compared or [line for line in app.store.lines() if line.losses or line.tasks][:_LATEST]

        def read() -> list[Curves]:
            return list(
                {
                    one.name: one for line in lines[:_MOST_JOBS] for one in app.watcher.jobs.curves(line.id, True)
                }.values()
            )

        self.ask("curves", read, self._got, lambda _: app.compared.clear())

    @property
    def _metrics(self) -> list[str]:
        return list(dict.fromkeys(name for one in self._found for name in one.points))

    def _got(self, found: list[Curves]) -> None:
        self._found = found
        if self.metric not in self._metrics:
            goal = goals.goal_among([one.standing for one in found if one.standing])
            if goal and goal.metric in self._metrics:
                self.metric, self._lowest_first = goal
            else:
                self._choose(next(iter(self._metrics), ""))
        self._rank()

    def _choose(self, metric: str) -> None:
        self.metric = metric
        self._lowest_first = goals.lower_is_better(metric)

    def _ranked(self) -> list[Curves]:
        if self._lowest_first is None:
            return self._found
        goal = Goal(self.metric, self._lowest_first)
        return sorted(self._found, key=lambda one: (one.standing or TaskScore({})).place(goal))

    def _title(self, axis: str) -> str:
        if self._lowest_first is None:
            return f"{self.metric} by {axis}, not ranked until you press v"
        return f"{self.metric} by {axis}, {'lowest' if self._lowest_first else 'highest'} first"

    def _rank(self) -> None:
        self._parameters = list(dict.fromkeys(name for one in self._found for name in one.parameters))
        widths = {
            name: max(len(name), *(len(one.parameters.get(name, "")) for one in self._found))
            for name in self._parameters
        }
        self.table.columns = [
            Column("#", 3, right=True),
            Column("", 3),
            Column("JOB", min(30, max((len(one.name) + 1 for one in self._found), default=8))),
            Column("MODEL", 9, right=True),
            Column("LAST", 9, right=True),
            Column("BEST", 9, right=True),
            Column("AT", 11, right=True),
            Column("", 10),
            *(Column(name, min(width, 20) + 1) for name, width in widths.items()),
        ]
        self.table.show(list(enumerate(self._ranked(), 1)))
        self.table.styles.height = max(4, min(len(self._found) + 1, 9))
        self.on_table_moved()

    def on_table_moved(self) -> None:
        """The best are plotted, and the one under the cursor."""
        ranked = [one for _, one in self.table.rows]
        shown = ranked[: len(LETTERS) - 1] + ranked[max(self.table.cursor, len(LETTERS) - 1) :][:1]
        # Epochs and steps cannot share an axis: the cursor says which it is.
        shown = [one for one in shown if one.axis == ranked[self.table.cursor].axis]
        self._plotted = {one.name: self._plotted[one.name] for one in shown if one.name in self._plotted}
        for one in shown:
            self._plotted.setdefault(one.name, min({*range(len(LETTERS))} - {*self._plotted.values()}, default=0))
        title = self._title(shown[0].axis) if self.metric else "No metrics yet."
        self.query_one(Plot).show(
            title, [Curve(one.points.get(self.metric, []), self._plotted[one.name]) for one in shown]
        )
        self.table.refresh()

    def _cells(self, row: tuple[int, Curves]) -> list[Cell]:
        place, one = row
        points, colour = one.points.get(self.metric, []), self._plotted.get(one.name)
        values = [value for _, value in points]
        choose = min if self._lowest_first else max
        best = None if self._lowest_first is None else choose(values, default=None)
        return [
            str(place),
            "" if colour is None else (f"━ {LETTERS[colour]}", style_of(colour)),
            one.name,
            number(one.standing.values.get(self.metric) if one.standing else None),
            number(values[-1] if values else None),
            number(best),
            f"{one.axis} {points[-1][0]}" if points else "",
            (sparkline(values[:: -(len(values) // 10 + 1)][::-1]), "muted" if colour is None else style_of(colour)),
            *(one.parameters.get(name, "") for name in self._parameters),
        ]

    def action_metric(self) -> None:
        if metrics := self._metrics:
            self._choose(metrics[(metrics.index(self.metric) + 1) % len(metrics)])
            self._rank()

    def action_reverse(self) -> None:
        self._lowest_first = not self._lowest_first
        self._rank()

    def action_open(self) -> None:
        if self.table.current:
            name = self.table.current[1].name
            self.ask("open", lambda: self.main.watcher.board.tasks(name)[0], self.main.open_job)

    def on_table_opened(self) -> None:
        self.action_open()


SCREEN = CompareScreen
