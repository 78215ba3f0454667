"""The curves of the chosen jobs or of a sweep's tasks, and their ranking."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Goal, TaskScore
from computeai_hpc.tui.screens.base import BaseScreen, step_through
from computeai_hpc.tui.widgets.cells import draw_sparkline, format_number
from computeai_hpc.tui.widgets.plot import LETTERS, Plot, PlotCurve, make_curve_style
from computeai_hpc.tui.widgets.table import Cell, Column, Table

if TYPE_CHECKING:
    from computeai_hpc.client.types import Curves

_JOBS_IF_NONE_CHOSEN = 5
_MOST_JOBS = 200
_SPARKLINE_WIDTH = 10


class CompareScreen(BaseScreen):
    CSS_PATH = "compare.tcss"
    AUTO_FOCUS = "Table"
    RELOAD_SECONDS = 3
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.page('jobs')", "Back"),
        Binding("enter", "open", "Open", tooltip="This job's logs and curves"),
        Binding("m", "metric", "Metric", tooltip="Rank and plot by the next metric"),
        Binding("v", "reverse", "Reverse", tooltip="Whether lower or higher is better"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.table = Table([], self._make_cells, "Mark jobs with Space in the list, or stand on a sweep, and press c.")
        self.metric = ""
        self._tasks: list[Curves] = []
        self._lower_is_better: bool | None = None  # This is None while nothing tells which way is better.
        self._parameters: list[str] = []
        self._colours: dict[str, int] = {}  # Each plotted task keeps its colour as the ranking changes.

    def compose_body(self) -> ComposeResult:
        yield Plot()
        yield self.table

    def reload(self) -> None:
        shared = self.shared
        jobs = shared.compared
        if not jobs:
            jobs = [job for job in shared.store.list_jobs() if job.losses or job.tasks][:_JOBS_IF_NONE_CHOSEN]

        def fetch() -> list[Curves]:
            by_name = {}  # A task may have been chosen both by itself and with its sweep.
            for job in jobs[:_MOST_JOBS]:
                for task in shared.polling_client.jobs.curves(job.id, True):
                    by_name[task.name] = task
            return list(by_name.values())

        self.call_in_background("curves", fetch, self._take_tasks, lambda _: shared.compared.clear())

    def _list_metrics(self) -> list[str]:
        return list(dict.fromkeys(name for task in self._tasks for name in task.points))

    def _take_tasks(self, tasks: list[Curves]) -> None:
        self._tasks = tasks
        metrics = self._list_metrics()
        if self.metric not in metrics:
            goal = goals.goal_among([task.score for task in tasks if task.score])
            if goal and goal.metric in metrics:
                self.metric = goal.metric
                self._lower_is_better = goal.lowest
            else:
                self._choose_metric(next(iter(metrics), ""))
        self._show_ranking()

    def _choose_metric(self, metric: str) -> None:
        self.metric = metric
        self._lower_is_better = goals.lower_is_better(metric)

    def _rank_tasks(self) -> list[Curves]:
        if self._lower_is_better is None:
            return self._tasks
        goal = Goal(self.metric, self._lower_is_better)
        return sorted(self._tasks, key=lambda task: (task.score or TaskScore({})).place(goal))

    def _show_ranking(self) -> None:
        self._parameters = list(dict.fromkeys(name for task in self._tasks for name in task.parameters))
        name_width = max((len(task.name) + 1 for task in self._tasks), default=8)
        self.table.columns = [
            Column("#", 3, right=True),
            Column("", 3),
            Column("JOB", min(name_width, 30)),
            Column("MODEL", 9, right=True),
            Column("LAST", 9, right=True),
            Column("BEST", 9, right=True),
            Column("AT", 11, right=True),
            Column("", _SPARKLINE_WIDTH),
            *map(self._make_parameter_column, self._parameters),
        ]
        self.table.show(list(enumerate(self._rank_tasks(), 1)))
        self.table.styles.height = max(4, min(len(self._tasks) + 1, 9))
        self.on_table_moved()

    def _make_parameter_column(self, name: str) -> Column:
        texts = [name, *(task.parameters.get(name, "") for task in self._tasks)]
        return Column(name, min(max(map(len, texts)), 20) + 1)

    def on_table_moved(self) -> None:
        plotted = self._choose_plotted()
        self._assign_colours([task.name for task in plotted])
        title = self._format_title(plotted[0].axis) if self.metric else "No metrics yet."
        curves = [PlotCurve(task.points.get(self.metric, []), self._colours[task.name]) for task in plotted]
        self.query_one(Plot).show(title, curves)
        self.table.refresh()

    def _choose_plotted(self) -> list[Curves]:
        """Return the best tasks, as many as there are colours. The task under the cursor may take the last place."""
        ranked: list[Curves] = [task for _, task in self.table.rows]
        cursor = self.table.cursor
        plotted = ranked[: len(LETTERS)]
        if cursor >= len(LETTERS):
            plotted[-1] = ranked[cursor]
        # Epochs and steps cannot share an axis, so the task under the cursor decides.
        return [task for task in plotted if task.axis == ranked[cursor].axis]

    def _assign_colours(self, names: list[str]) -> None:
        self._colours = {name: colour for name, colour in self._colours.items() if name in names}
        for name in names:
            unused = set(range(len(LETTERS))) - set(self._colours.values())
            self._colours.setdefault(name, min(unused, default=0))

    def _format_title(self, axis: str) -> str:
        if self._lower_is_better is None:
            return f"{self.metric} by {axis}, not ranked until you press v"
        best = "lowest" if self._lower_is_better else "highest"
        return f"{self.metric} by {axis}, {best} first"

    def _find_best(self, values: list[float]) -> float | None:
        if self._lower_is_better is None or not values:
            return None
        return min(values) if self._lower_is_better else max(values)

    def _make_cells(self, row: tuple[int, Curves]) -> list[Cell]:
        place, task = row
        points = task.points.get(self.metric, [])
        values = [value for _, value in points]
        sparkline = draw_sparkline(_thin_out(values))
        legend: Cell = ""
        trend: Cell = (sparkline, "muted")
        if task.name in self._colours:
            colour = self._colours[task.name]
            legend = (f"━ {LETTERS[colour]}", make_curve_style(colour))
            trend = (sparkline, make_curve_style(colour))
        return [
            str(place),
            legend,
            task.name,
            format_number(task.score.values.get(self.metric) if task.score else None),
            format_number(values[-1] if values else None),
            format_number(self._find_best(values)),
            f"{task.axis} {points[-1][0]}" if points else "",
            trend,
            *(task.parameters.get(name, "") for name in self._parameters),
        ]

    def action_metric(self) -> None:
        metrics = self._list_metrics()
        if metrics:
            self._choose_metric(step_through(metrics, self.metric))
            self._show_ranking()

    def action_reverse(self) -> None:
        self._lower_is_better = not self._lower_is_better
        self._show_ranking()

    def action_open(self) -> None:
        if self.table.current is None:
            return
        _, task = self.table.current
        shared = self.shared
        self.call_in_background("open", lambda: shared.polling_client.board.tasks(task.name)[0], shared.open_job)

    def on_table_opened(self) -> None:
        self.action_open()


def _thin_out(values: list[float]) -> list[float]:
    """Return evenly spaced values that fit in a sparkline, and end with the last value."""
    step = len(values) // _SPARKLINE_WIDTH + 1
    return list(reversed(values[::-step]))
