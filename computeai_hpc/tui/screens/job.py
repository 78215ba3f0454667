"""One job or task. Only the tab in view is kept fresh."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import msgspec
from rich.style import Style
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.widgets import Input, Static

from computeai_hpc.common.units import format_size, plural
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.tui.background_calls import ErrorHandler, T
from computeai_hpc.tui.screens import job_tabs
from computeai_hpc.tui.screens.base import step_through
from computeai_hpc.tui.screens.job_actions import JobActionsScreen
from computeai_hpc.tui.screens.job_tabs import TABS
from computeai_hpc.tui.widgets.cells import make_click_style, make_state_cell, plain
from computeai_hpc.tui.widgets.log_view import LogSource, LogView
from computeai_hpc.tui.widgets.plot import Plot, PlotCurve
from computeai_hpc.tui.widgets.table import Table

if TYPE_CHECKING:
    from computeai_hpc.client import Client
    from computeai_hpc.client.types import CheckpointReport, Curves, Explanation, JobRow, JobStatus, NodeUsage

# Each of these actions works only on one tab.
_TAB_OF_ACTION = {
    "search": "logs",
    "search_again": "logs",
    "rank": "logs",
    "attempt": "logs",
    "metric": "curves",
    "sooner": "why",
    "update": "why",
}
_THEME_COLOURS = {"good": "text-success", "bad": "text-error", "warn": "text-warning"}


class JobScreen(JobActionsScreen):
    CSS_PATH = "job.tcss"
    AUTO_FOCUS = "LogView"
    RELOAD_SECONDS = 1.5
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "back", "Back"),
        Binding("tab", "tab(1)", "Next tab", priority=True),
        Binding("shift+tab", "tab(-1)", "Previous tab", show=False, priority=True),
        Binding("slash", "search", "Search", key_display="/", priority=True, tooltip="The whole log, from here back"),
        Binding("n", "search_again(True)", "Earlier match", show=False),
        Binding("N", "search_again(False)", "Later match", show=False),
        Binding("right_square_bracket", "rank(1)", "Rank", key_display="]", tooltip="The next rank's log"),
        Binding("left_square_bracket", "rank(-1)", "Previous rank", show=False, key_display="["),
        Binding("a", "attempt", "Attempt", tooltip="The log of the attempt before"),
        Binding("m", "metric", "Metric", tooltip="Another metric on the second plot"),
        Binding("o", "sooner", "Sooner", tooltip="Ask Slurm what would start sooner"),
        Binding("u", "update", "Update", show=False, tooltip="Take the best of those, and keep the place in the queue"),
    ]

    def __init__(self, job: JobRow) -> None:
        super().__init__()
        self.job = job
        self.tab = "logs"
        self.log_view = LogView()
        self._status: JobStatus | None = None
        self._rank = 0
        self._attempt: int | None = None  # None follows the newest attempt.
        self._curves: Curves | None = None
        self._second_metric = ""
        self._keeps_explanation = False  # A reload would drop the sooner starts that the user has asked for.
        self._explanation: Explanation | None = None

    def compose_body(self) -> ComposeResult:
        yield Static(id="title")
        yield Static(id="tabs")
        with Vertical(id="logs", classes="pane"):
            yield self.log_view
            yield Input(placeholder="Search", classes="prompt", compact=True)
            yield Static(id="place", classes="note")

    def on_mount(self) -> None:
        self.query_one("#tabs").auto_links = False
        self._show_tab_names()

    def switch_job(self, job: JobRow) -> None:
        """Forget the job that was shown, and show another job's log."""
        self.job = job
        self._status = None
        self._curves = None
        self._rank = 0
        self._attempt = None
        if self.is_mounted:
            self.log_view.close()
            self.query_one(Input).remove_class("-open")
            self._set_tab("logs")
            self.set_focus(self.log_view)
            self._show_title("")
            self.on_log_view_changed()
            self.reload()

    def list_chosen_jobs(self) -> list[JobRow]:
        return [self.job]

    def after_action(self, removes_jobs: bool) -> None:
        if removes_jobs:
            self.app.pop_screen()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "tab":
            return not self.job.foreign
        return _TAB_OF_ACTION.get(action, self.tab) == self.tab

    def call_in_background(
        self, key: str, work: Callable[[], T], on_result: Callable[[T], object], on_error: ErrorHandler | None = None
    ) -> None:
        """Drop a result that arrives after another job or tab has been opened. A tab's calls have its name as key."""
        job_id = self.job.id

        def take_if_still_shown(result: T) -> None:
            if job_id != self.job.id:
                return
            if key not in TABS or (key == self.tab and self.query(f"#{key} > *")):
                on_result(result)

        super().call_in_background(key, work, take_if_still_shown, on_error)

    def _poll(self, key: str, fetch: Callable[[Client, str], T], show: Callable[[T], object]) -> None:
        shared = self.shared
        job_id = self.job.id
        self.call_in_background(key, lambda: fetch(shared.polling_client, job_id), show, self._show_error_as_title)

    def reload(self) -> None:
        if self.job.foreign:
            self._reload_foreign_job()
            return
        self._poll("status", lambda client, job: client.jobs.status(job), self._show_status)
        match self.tab:
            case "logs":
                self.log_view.poll()
            case "curves":
                self._poll("curves", lambda client, job: client.jobs.curves(job), self._take_curves)
            case "checkpoints":
                self._poll("checkpoints", lambda client, job: client.jobs.checkpoints(job), self._show_checkpoints)
            case "why" if not self._keeps_explanation:
                self._poll("why", lambda client, job: client.jobs.why(job), self._show_explanation)
            case "usage":
                self._poll("usage", lambda client, job: client.jobs.usage(job), self._show_usage)
            case "script":
                self._poll("script", lambda client, job: client.jobs.original(job)[2], self._show_script)

    def _reload_foreign_job(self) -> None:
        self.job = next((job for job in self.shared.store.list_jobs() if job.id == self.job.id), self.job)
        self._show_title(f"Slurm job {self.job.slurm_id}, not submitted with computeai")
        if self.job.log:
            self.log_view.open(LogSource(self.job.log, attempt=1, rank=0))
        self.log_view.poll()

    def _show_error_as_title(self, error: ComputeAIError) -> None:
        message = error.title.replace(self.job.id, self.job.name)
        self.query_one("#title", Static).update(plain(f"{self.job.name}: {message}"))

    def _show_title(self, detail: str, idle_gpus: int = 0) -> None:
        state, tone = make_state_cell(self.job.state)
        colour = self.app.theme_variables[_THEME_COLOURS.get(tone, "text-primary")]
        opaque_colour = colour[: len("#rrggbb")]
        parts = [plain(self.job.name, "bold"), plain(state, opaque_colour), plain(detail, "dim")]
        if idle_gpus:
            parts.insert(2, plain(plural(idle_gpus, "idle GPU"), "bold"))
        title = Text("  ", no_wrap=True, overflow="ellipsis").join(parts)
        self.query_one("#title", Static).update(title, layout=False)

    def _show_status(self, status: JobStatus) -> None:
        self._status = status
        self.job = msgspec.structs.replace(self.job, state=status.state)
        request = status.resources.describe() if status.resources else status.command
        self._show_title(self.job.parameters or request, status.idle_gpus)
        for table in self.query("#attempts Table").results(Table):
            table.show(job_tabs.make_attempt_rows(status.attempts))
        self._open_log()

    def _show_checkpoints(self, checkpoints: list[CheckpointReport]) -> None:
        self.query_one("#checkpoints Table", Table).show(job_tabs.sort_checkpoints(checkpoints))

    def _show_explanation(self, why: Explanation) -> None:
        self._explanation = why
        self.query_one("#why Static", Static).update(job_tabs.render_explanation(why))

    def action_sooner(self) -> None:
        self._keeps_explanation = True
        self.call_in_background("why", lambda: self.shared.make_client().jobs.why(self.job.id), self._show_explanation)

    def action_update(self) -> None:
        why = self._explanation
        best = why.in_place_change if why and why.id == self.job.id else None
        if best is None:
            self.shared.show_notice("No change is known that this job can take while it waits. Press o.", "warning")
            return
        self._keeps_explanation = False
        self.confirm_update(self.job, best.options, best.trade)

    def _show_usage(self, usages: list[NodeUsage]) -> None:
        self.query_one("#usage Table", Table).show(job_tabs.make_usage_rows(usages))

    def _show_script(self, script: str) -> None:
        self.query_one("#script Static", Static).update(job_tabs.render_script(script))

    def _take_curves(self, found: list[Curves]) -> None:
        self._curves = found[0] if found else None
        self._show_curves()

    def _show_curves(self) -> None:
        """Plot the loss, and beside it the metric that the user has chosen, or else the accuracy."""
        curves = self._curves
        first_plot, second_plot = self.query(Plot)
        if curves is None or not curves.points:
            second_plot.display = False
            first_plot.show('No metrics yet. Lines such as "epoch 3 loss=0.41" are read.', [])
            return
        first_metric = curves.loss or next(iter(curves.points))
        others = [name for name in curves.points if name != first_metric]
        if self._second_metric not in others:
            self._second_metric = curves.accuracy or next(iter(others), "")
        second_plot.display = self._second_metric in others
        _plot_metric(first_plot, curves, first_metric, colour=0)
        _plot_metric(second_plot, curves, self._second_metric, colour=2)

    def action_metric(self) -> None:
        if self._curves is None:
            return
        others = [name for name in self._curves.points if name != self._curves.loss]
        if len(others) > 1:
            self._second_metric = step_through(others, self._second_metric)
            self._show_curves()

    def _show_tab_names(self) -> None:
        names = Text()
        for tab in ["logs"] if self.job.foreign else TABS:
            style = Style.parse("bold reverse" if tab == self.tab else "dim")
            names.append(f" {tab.title()} ", style + make_click_style(f"screen.show({tab!r})"))
        self.query_one("#tabs", Static).update(names, layout=False)

    def _set_tab(self, tab: str) -> None:
        if self.tab != "logs":
            self.query(f"#{self.tab}").remove()
        self.tab = tab
        self._keeps_explanation = False
        self.query_one("#logs").display = tab == "logs"
        self._show_tab_names()
        self.refresh_bindings()

    async def action_show(self, tab: str) -> None:
        """Show a tab. Its widgets are built only now, so that opening a job draws only its log."""
        if tab == self.tab:
            return
        await self.query(".pane").exclude("#logs").remove()
        self._set_tab(tab)
        if tab == "logs":
            self.set_focus(self.log_view)
        else:
            pane = Horizontal(*job_tabs.make_widgets(tab), id=tab, classes="pane")
            await self.mount(pane)
            self.set_focus(next(iter(pane.query("Table, VerticalScroll")), None))
        self.reload()

    async def action_tab(self, by: int) -> None:
        await self.action_show(step_through(TABS, self.tab, by))

    def action_back(self) -> None:
        """End the search if there is one, and otherwise close the screen."""
        prompt = self.query_one(Input)
        if prompt.has_class("-open") or self.log_view.search_text:
            prompt.remove_class("-open")
            self.log_view.remark = ""
            self.log_view.focus().search(backwards=True, text="")
        else:
            self.app.pop_screen()

    def action_search(self) -> None:
        prompt = self.query_one(Input)
        prompt.clear()
        self.set_focus(prompt.add_class("-open"))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.input.remove_class("-open")
        self.log_view.focus().search(backwards=True, text=event.value)

    def action_search_again(self, backwards: bool) -> None:
        self.log_view.search(backwards)

    def action_rank(self, by: int) -> None:
        self._rank += by
        self._open_log()

    def action_attempt(self) -> None:
        """Show the log of the attempt before. After the first attempt comes the newest again."""
        source = self.log_view.source
        if self._status and source:
            earlier = [attempt.number for attempt in self._status.attempts if attempt.number < source.attempt]
            self._attempt = max(earlier, default=None)
            self._open_log()

    def _open_log(self) -> None:
        if self._status and self._status.attempts:
            attempts = self._status.attempts
            chosen = next((attempt for attempt in attempts if attempt.number == self._attempt), attempts[-1])
            self._rank %= chosen.ranks
            self.log_view.open(LogSource(self.job.id, chosen.number, self._rank))
        self.on_log_view_changed()

    def on_log_view_changed(self) -> None:
        self.query_one("#place", Static).update(plain(self._format_log_status()), layout=False)

    def _format_log_status(self) -> str:
        """Return the line under the log."""
        view = self.log_view
        if view.source is None:
            return self._explain_missing_log()
        parts = []
        if view.remark:
            parts.append(view.remark)
        elif view.search_text:
            parts.append(f"/{view.search_text} (n, N)")
        if self.job.foreign:
            parts.append(self.job.log)
        elif self._status:
            parts += _describe_log_source(self._status, view.source)
        parts.append(format_size(view.log_size))
        parts.append("following" if view.is_following else "paused: f follows")
        return " · ".join(filter(None, parts))

    def _explain_missing_log(self) -> str:
        if self._status:
            return self._status.summary
        return "Slurm knows of no log." if self.job.foreign else ""


def _describe_log_source(status: JobStatus, source: LogSource) -> list[str]:
    """Return the log's attempt, and in a job of several ranks its rank and role."""
    parts = [f"attempt {source.attempt} of {len(status.attempts)}"]
    ranks = next((attempt.ranks for attempt in status.attempts if attempt.number == source.attempt), 1)
    if ranks > 1:
        rank = f"rank {source.rank} of 0-{ranks - 1}"
        roles = [role for role in status.roles if role.first_rank <= source.rank]
        if roles:
            rank += f" ({roles[-1].name} {source.rank - roles[-1].first_rank})"
        parts.append(rank)
    return parts


def _plot_metric(plot: Plot, curves: Curves, metric: str, colour: int) -> None:
    if metric in curves.points:
        points = curves.points[metric]
        _, last_value = points[-1]
        plot.show(f"{metric} by {curves.axis}: {last_value:.4g}", [PlotCurve(points, colour)], curves.interruptions)
