"""One job or task. Only the tab in view is kept fresh."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import msgspec
from rich.style import Style
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import Input, Static

from computeai_hpc.common.units import format_size
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.tui.actions import WithJobs
from computeai_hpc.tui.job import panes
from computeai_hpc.tui.job.log_view import LogSource, LogView
from computeai_hpc.tui.widgets.base import T, on_click, plain
from computeai_hpc.tui.widgets.plot import Curve, Plot
from computeai_hpc.tui.widgets.states import state_cell
from computeai_hpc.tui.widgets.table import Table

if TYPE_CHECKING:
    from computeai_hpc.jobs.status.diagnosis import Explanation
    from computeai_hpc.jobs.status.job_list import JobRow
    from computeai_hpc.jobs.status.reports import JobStatus
    from computeai_hpc.jobs.status.results import CheckpointReport, Curves, NodeUsage

_TABS: dict[str, Callable[[], list[Widget]] | None] = {
    "logs": None,
    "curves": lambda: [Plot(), Plot()],
    "checkpoints": lambda: [Table(panes.CHECKPOINTS, panes.checkpoint_cells, "No checkpoints have been found.")],
    "attempts": lambda: [Table(panes.ATTEMPTS, empty="It has not started.")],
    "why": lambda: [VerticalScroll(Static())],
    "usage": lambda: [Table(panes.USAGE, empty="No samples yet.")],
    "script": lambda: [VerticalScroll(Static())],
}
_OF_TAB = {"logs": ("search", "again_search", "rank", "attempt"), "curves": ("metric",), "why": ("sooner",)}


class JobScreen(WithJobs):
    CSS_PATH = "screen.tcss"
    AUTO_FOCUS = "LogView"
    REFRESH_EVERY = 1.5
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "back", "Back"),
        Binding("tab", "tab(1)", "Next tab", priority=True),
        Binding("shift+tab", "tab(-1)", "Previous tab", show=False, priority=True),
        Binding("slash", "search", "Search", key_display="/", priority=True, tooltip="The whole log, from here back"),
        Binding("n", "again_search(True)", "Earlier match", show=False),
        Binding("N", "again_search(False)", "Later match", show=False),
        Binding("right_square_bracket", "rank(1)", "Rank", key_display="]", tooltip="The next rank's log"),
        Binding("left_square_bracket", "rank(-1)", "Previous rank", show=False, key_display="["),
        Binding("a", "attempt", "Attempt", tooltip="The log of the attempt before"),
        Binding("m", "metric", "Metric", tooltip="Another metric on the second plot"),
        Binding("o", "sooner", "Sooner", tooltip="Ask Slurm what would start sooner"),
    ]

    def __init__(self, line: JobRow) -> None:
        super().__init__()
        self.line = line
        self.log_view = LogView()
        self.now: JobStatus | None = None
        self._rank, self._metric = 0, ""
        self._attempt: int | None = None  # None follows the newest
        self._curves: Curves | None = None
        self._holds_why = False
        self.tab = "logs"

    def body(self) -> ComposeResult:
        yield Static(id="title")
        yield Static(id="tabs")
        with Vertical(id="logs", classes="pane"):
            yield self.log_view
            yield Input(placeholder="Search", classes="prompt", compact=True)
            yield Static(id="place", classes="note")

    def on_mount(self) -> None:
        self.query_one("#tabs").auto_links = False
        self._name_tabs()

    def _name_tabs(self) -> None:
        names = ["logs"] if self.line.foreign else list(_TABS)
        looks = {
            name: Style.parse("bold reverse" if name == self.tab else "dim") + on_click(f"screen.show({name!r})")
            for name in names
        }
        self.query_one("#tabs", Static).update(
            Text.assemble(*((f" {n.title()} ", look) for n, look in looks.items())), layout=False
        )

    def turn_to(self, line: JobRow) -> None:
        self.line, self.now, self._curves = line, None, None
        self._rank, self._attempt = 0, None
        if self.is_mounted:
            self.log_view.close()
            self.query_one(Input).remove_class("-open")
            self._drop_pane("logs")
            self.set_focus(self.log_view)
            self._entitle("")
            self.on_log_view_changed()
            self.look()

    def ask(
        self,
        key: str,
        work: Callable[[], T],
        done: Callable[[T], object],
        failed: Callable[[ComputeAIError], object] | None = None,
    ) -> None:
        job = self.line.id

        def deliver(answer: T) -> None:
            # It may come after another job or tab has been opened.
            if job == self.line.id and (key not in _TABS or (key == self.tab and self.query(f"#{key} > *"))):
                done(answer)

        super().ask(key, work, deliver, failed)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "tab":
            return not self.line.foreign
        own_tab = next((tab for tab, actions in _OF_TAB.items() if action in actions), None)
        return own_tab is None or own_tab == self.tab

    def chosen(self) -> list[JobRow]:
        return [self.line]

    def acted(self, removed: bool) -> None:
        if removed:
            self.app.pop_screen()

    def look(self) -> None:
        if self.line.foreign:
            self.line = next((line for line in self.main.store.lines() if line.id == self.line.id), self.line)
            self._entitle(f"Slurm job {self.line.slurm_id}, not submitted with computeai")
            if self.line.log:
                self.log_view.open(LogSource(self.line.log, 1, 0))
            return self.log_view.poll()
        app, job = self.main, self.line.id
        self.ask("status", lambda: app.watcher.jobs.status(job), self._got_status, self._gone)
        match self.tab:
            case "logs":
                self.log_view.poll()
            case "curves":
                self.ask("curves", lambda: app.watcher.jobs.curves(job), self._got_curves, self._gone)
            case "checkpoints":
                self.ask("checkpoints", lambda: app.watcher.jobs.checkpoints(job), self._got_checkpoints, self._gone)
            case "why" if not self._holds_why:
                self.ask("why", lambda: app.watcher.jobs.why(job), self._got_why, self._gone)
            case "usage":
                self.ask("usage", lambda: app.watcher.jobs.usage(job), self._got_usage, self._gone)
            case "script":
                self.ask("script", lambda: app.watcher.jobs.original(job)[2], self._got_script, self._gone)
        return None

    def _gone(self, error: ComputeAIError) -> None:
        self.query_one("#title", Static).update(
            plain(f"{self.line.name}: {error.title.replace(self.line.id, self.line.name)}")
        )

    def _entitle(self, detail: str) -> None:
        state, tone = state_cell(self.line.state)
        colour = self.app.theme_variables[
            {"good": "text-success", "bad": "text-error", "warn": "text-warning"}.get(tone, "text-primary")
        ]
        title = Text("  ", no_wrap=True, overflow="ellipsis").join(
            [plain(self.line.name, "bold"), plain(state, colour[:7]), plain(detail, "dim")]
        )
        self.query_one("#title", Static).update(title, layout=False)

    def _got_status(self, now: JobStatus) -> None:
        self.now, self.line = now, msgspec.structs.replace(self.line, state=now.state)
        self._entitle(self.line.parameters or (now.resources.describe() if now.resources else now.command))
        for table in self.query("#attempts Table").results(Table):
            table.show(panes.attempt_rows(now.attempts))
        self._open_log()

    def _open_log(self) -> None:
        if self.now and self.now.attempts:
            attempt = next((one for one in self.now.attempts if one.number == self._attempt), self.now.attempts[-1])
            self._rank %= attempt.ranks
            self.log_view.open(LogSource(self.line.id, attempt.number, self._rank))
        self.on_log_view_changed()

    def on_log_view_changed(self) -> None:
        view, attempts = self.log_view, self.now.attempts if self.now else []
        if view.source is None:
            parts = [self.now.summary if self.now else "Slurm knows of no log." * self.line.foreign]
        else:
            ranks = next((one.ranks for one in attempts if one.number == view.source.attempt), 1)
            parts = (
                [self.line.log]
                if self.line.foreign
                else [
                    f"attempt {view.source.attempt} of {len(attempts)}",
                    f"rank {self._rank} of 0-{ranks - 1}{self._role()}" * (ranks > 1),
                ]
            )
            parts += [format_size(view.log_size), "following" if view.following else "paused: f follows"]
            parts = [view.remark or (view.needle and f"/{view.needle} (n, N)"), *parts]
        self.query_one("#place", Static).update(plain(" · ".join(filter(None, parts))), layout=False)

    def _got_curves(self, found: list[Curves]) -> None:
        self._curves = curves = found[0] if found else None
        first, second = self.query(Plot)
        if curves is None or not curves.points:
            second.display = False
            return first.show('No metrics yet. Lines such as "epoch 3 loss=0.41" are read.', [])
        main = curves.loss or next(iter(curves.points))
        others = [name for name in curves.points if name != main]
        self._metric = self._metric if self._metric in others else curves.accuracy or next(iter(others), "")
        second.display = self._metric in others
        for number, (plot, name) in enumerate(((first, main), (second, self._metric))):
            if name in curves.points:
                title = f"{name} by {curves.axis}: {curves.points[name][-1][1]:.4g}"
                plot.show(title, [Curve(curves.points[name], 2 * number)], curves.interruptions)
        return None

    def _got_checkpoints(self, found: list[CheckpointReport]) -> None:
        in_place, aside = ([one for one in found if (one.problem == "set aside") is side] for side in (False, True))
        self.query_one("#checkpoints Table", Table).show(in_place[::-1] + aside)

    def _got_why(self, why: Explanation) -> None:
        self.query_one("#why Static", Static).update(panes.explanation(why))

    def _got_usage(self, samples: list[NodeUsage]) -> None:
        self.query_one("#usage Table", Table).show(panes.usage_rows(samples))

    def _got_script(self, script: str) -> None:
        text = plain(script or "It runs as local processes, so it has no sbatch file.")
        text.highlight_regex(r"(?m)^#(?!SBATCH).*$|^#SBATCH", "dim")
        self.query_one("#script Static", Static).update(text)

    def _drop_pane(self, following: str) -> None:
        if self.tab != "logs":
            self.query(f"#{self.tab}").remove()
        self.tab, self._holds_why = following, False
        self.query_one("#logs").display = following == "logs"
        self._name_tabs()
        self.refresh_bindings()

    async def action_show(self, tab: str) -> None:
        """A tab is built when it is shown, so that opening a job draws only its log."""
        if tab == self.tab:
            return
        await self.query(".pane").exclude("#logs").remove()
        self._drop_pane(tab)
        if make := _TABS[tab]:
            await self.mount(pane := Horizontal(*make(), id=tab, classes="pane"))
            self.set_focus(next(iter(pane.query("Table, VerticalScroll")), None))
        else:
            self.set_focus(self.log_view)
        self.look()

    async def action_tab(self, by: int) -> None:
        names = list(_TABS)
        await self.action_show(names[(names.index(self.tab) + by) % len(names)])

    def action_back(self) -> None:
        prompt = self.query_one(Input)
        if prompt.has_class("-open") or self.log_view.needle:
            prompt.remove_class("-open")
            self.log_view.remark = ""
            self.log_view.focus().search(backwards=True, needle="")
        else:
            self.app.pop_screen()

    def action_search(self) -> None:
        self.query_one(Input).clear()
        self.set_focus(self.query_one(Input).add_class("-open"))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.input.remove_class("-open")
        self.log_view.focus().search(backwards=True, needle=event.value)

    def action_again_search(self, backwards: bool) -> None:
        self.log_view.search(backwards)

    def _role(self) -> str:
        begun = [role for role in (self.now.roles if self.now else []) if role.first_rank <= self._rank]
        return f" ({begun[-1].name} {self._rank - begun[-1].first_rank})" if begun else ""

    def action_rank(self, by: int) -> None:
        self._rank += by
        self._open_log()

    def action_attempt(self) -> None:
        if self.now and (source := self.log_view.source):
            self._attempt = max((one.number for one in self.now.attempts if one.number < source.attempt), default=None)
            self._open_log()

    def action_metric(self) -> None:
        if self._curves and len(others := [name for name in self._curves.points if name != self._curves.loss]) > 1:
            self._metric = others[(others.index(self._metric) + 1) % len(others)]
            self._got_curves([self._curves])

    def action_sooner(self) -> None:
        self._holds_why = True
        self.ask("why", lambda: self.main.actor().jobs.why(self.line.id), self._got_why)
