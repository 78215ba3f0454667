"""The list of jobs, with sweeps folded."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input, Static

from computeai_hpc.common.units import format_duration, plural
from computeai_hpc.tui.actions import WithJobs
from computeai_hpc.tui.store import ACTIVE
from computeai_hpc.tui.widgets.base import age, plain
from computeai_hpc.tui.widgets.states import bar, number, sparkline, state_cell
from computeai_hpc.tui.widgets.table import Cell, Column, Table

if TYPE_CHECKING:
    from computeai_hpc.jobs.status.job_list import JobRow

_COLUMNS = (
    Column("  NAME", 15, grows=3),
    Column("STATE", 11),
    Column("REASON", 10, grows=1),
    Column("TIME", 6, right=True),
    Column("LEFT", 6, right=True),
    Column("GPU", 3, right=True),
    Column("TRY", 3, right=True),
    Column("EPOCH", 5, right=True),
    Column("LOSS", 10),
    Column("", 8, from_width=92),
    Column("SLURM ID", 9, from_width=106),
    Column("AGE", 6, right=True, from_width=116),
)
_ORDERS: dict[str, Callable[[JobRow], Any]] = {
    "newest": lambda line: (line.state not in ACTIVE, -line.submitted),
    "name": lambda line: line.name.lower(),
    "state": lambda line: (line.state != "RUNNING", line.state != "PENDING", line.state != "FAILED", line.state),
    "loss": lambda line: line.losses[-1] if line.losses else float("inf"),
    "time": lambda line: -line.elapsed,
}
_NO_TEXT = (None, "")
_WELCOME = """\
Welcome to computeai

Give it a training script. It queues the job, wires up the ranks, and brings
it back from its last checkpoint whenever the cluster interrupts it.

  n   Submit your first script
  t   Run a tiny test job, to see that this cluster works
  ?   See every key

From a shell, the same is:  computeai run --gpus 1 train.py"""


def _progress(line: JobRow) -> str:
    if line.tasks:
        return _fraction(line)
    return "" if line.epoch is None else str(line.epoch)


class JobsScreen(WithJobs):
    CSS_PATH = "screen.tcss"
    AUTO_FOCUS = "Table"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open", tooltip="A job's logs and curves, or a sweep's tasks"),
        Binding("n", "app.page('submit')", "New", tooltip="Submit a job"),
        Binding("space", "mark", "Mark", tooltip="Select several"),
        Binding("a", "mark_all", "Mark all", show=False, tooltip="All that are listed"),
        Binding("c", "compare", "Compare", tooltip="Plot the marked jobs, or a sweep's tasks"),
        Binding(
            "slash", "filter", "Filter", key_display="/", priority=True, tooltip="By words of the name, state or reason"
        ),
        Binding("s", "sort", "Sort", tooltip="By age, name, state, loss or time"),
        Binding("t", "test", "Test job", show=False, tooltip="Prove that this cluster works"),
        Binding("escape", "clear", "Clear", show=False, tooltip="The filter, then the marks"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.table = Table(_COLUMNS, self._cells, "Reading your jobs…", id="list")
        self.marked: set[str] = set()
        self._order = "newest"
        self._sorted: list[JobRow] = []
        self._words: list[str] = []
        self._summary = ""
        self._texts: dict[str, tuple[JobRow | None, str]] = {}

    def body(self) -> ComposeResult:
        yield self.table
        yield Static(_WELCOME, id="welcome", markup=False)
        yield Static(classes="note", id="summary")

    def on_mount(self) -> None:
        self.main.store.changed.subscribe(self, lambda _: self.look())

    def _sign(self, line: JobRow) -> str:
        if line.id in self.marked:
            return "*"
        if line.id in self.main.store.tasks:
            return "▾"
        return "▸" if line.tasks else " "

    def _name_cell(self, line: JobRow) -> Cell:
        is_task = "/" in line.id
        name = f"  {line.name.rpartition('/')[2]} {line.parameters}" if is_task else line.name
        text = f"{self._sign(line)} {name}"
        if line.id in self.marked:
            return text, "accent"
        return (text, "muted") if line.foreign else text

    def _cells(self, line: JobRow) -> list[Cell]:
        trend: Cell = (
            (bar(line.tasks_ended / line.tasks, 10), "accent") if line.tasks else (sparkline(line.losses), "accent")
        )
        return [
            self._name_cell(line),
            state_cell(line.state),
            (line.note or "other job" * line.foreign, "bad" if line.state == "FAILED" else "muted"),
            format_duration(line.elapsed) if line.elapsed or line.attempts else "",
            format_duration(line.remaining) if line.remaining is not None else "",
            str(line.gpus or ""),
            (str(line.attempts), "warn") if line.interruptions else str(line.attempts or ""),
            _progress(line),
            trend,
            number(line.losses[-1]) if line.losses else "",
            (line.slurm_id, "muted"),
            (age(line.submitted) if line.submitted else "", "muted"),
        ]

    def look(self) -> None:
        if not self.is_current:
            return
        store = self.main.store
        self._sorted = sorted(store.lines(), key=_ORDERS[self._order])
        active = [str(line.state) for line in self._sorted if line.state in ACTIVE]
        counts = [f"{active.count(state)} {state.lower()}" for state in reversed(ACTIVE) if state in active]
        self._summary = ", ".join([plural(len(self._sorted), "job"), *counts])
        if self.has_class("-first-run") != (first_run := store.is_complete and not self._sorted and not store.problem):
            self.set_class(first_run, "-first-run").refresh_bindings()
        self._list()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not self.has_class("-first-run") or action in ("test", "page")

    def _matching(self, lines: list[JobRow]) -> list[JobRow]:
        """A word at a time, in plain comprehensions: this runs over the whole history at each key."""
        if self._words:
            for line in [line for line in lines if self._texts.get(line.id, _NO_TEXT)[0] is not line]:
                self._texts[line.id] = (
                    line,
                    f"{line.name} {line.state} {line.note} {line.slurm_id} {line.parameters}".lower(),
                )
        texts = self._texts
        for word in self._words:
            lines = [line for line in lines if word in texts[line.id][1]]
        return lines

    def _list(self) -> None:
        # The cursor keeps to its job; but on top it stays on top, as newer jobs come in.
        store, before = self.main.store, self.table.current if self.table.cursor else None
        rows = self._matching(self._sorted)
        if store.tasks:
            listed, rows = {line.id for line in rows}, []
            for line in self._sorted:
                tasks = self._matching(store.tasks[line.id]) if line.id in store.tasks else []
                tasks = (
                    sorted(tasks, key=_ORDERS[self._order])
                    if tasks and self._order in ("state", "loss", "time")
                    else tasks
                )
                rows += [line, *tasks] if tasks or line.id in listed else []
        self.table.empty = self._why_empty()
        self.table.show(rows, next((at for at, line in enumerate(rows) if line.id == before.id), None) if before else 0)
        self._say()

    def _why_empty(self) -> str:
        if self._words:
            return "Nothing matches. Esc clears the filter."
        return "" if self.main.store.problem else "Reading your jobs…"

    def _say(self) -> None:
        store = self.main.store
        parts = [
            self._summary + "…" * (not store.is_complete),
            f"{len(self.table.rows):,} match {' '.join(self._words)}" if self._words else "",
            f"{len(self.marked):,} marked" if self.marked else "",
            f"by {self._order}" if self._order != "newest" else "",
        ]
        self.query_one("#summary", Static).update(
            plain(store.problem or " · ".join(filter(None, parts))), layout=bool(store.problem)
        )

    def chosen(self) -> list[JobRow]:
        """Also marked ones that the filter hides."""
        every = (*self._sorted, *(task for tasks in self.main.store.tasks.values() for task in tasks))
        return [line for line in every if line.id in self.marked] or list(filter(None, [self.table.current]))

    def acted(self, removed: bool) -> None:
        self.marked.clear()
        self._list()

    def action_open(self) -> None:
        line, store = self.table.current, self.main.store
        if line and not line.tasks:
            self.main.open_job(line)
        elif line:
            if store.tasks.pop(line.id, None) is None:
                store.tasks[line.id] = []
                store.refresh()
            self._list()

    def on_table_opened(self) -> None:
        self.action_open()

    def action_mark(self) -> None:
        if line := self.table.current:
            self.marked ^= {line.id}
            self.table.action_move(1)
            self._say()

    def action_mark_all(self) -> None:
        self.marked = {line.id for line in self.table.rows}
        self._list()

    def action_compare(self) -> None:
        self.main.compared = [line for line in self.chosen() if not line.foreign]
        self.main.action_page("compare")

    def action_sort(self) -> None:
        names = list(_ORDERS)
        self._order = names[(names.index(self._order) + 1) % len(names)]
        self.look()

    async def action_filter(self) -> None:
        if not self.query(Input):
            await self.mount(Input(placeholder="Filter", classes="prompt", compact=True), before="#summary")
        self.set_focus(self.query_one(Input).add_class("-open"))

    def on_input_changed(self, event: Input.Changed) -> None:
        self._words = event.value.lower().split()
        self._list()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.input.remove_class("-open")
        self.table.focus()

    def action_clear(self) -> None:
        if not self._words and not self.query(".-open"):
            self.marked.clear()
        for prompt in self.query(Input):
            prompt.remove_class("-open").clear()
        self.table.focus()
        self._list()

    def action_test(self) -> None:
        def submit() -> None:
            from computeai_hpc.jobs.submission.naming import new_id
            from computeai_hpc.spec.job import JobSpec

            client = self.main.actor()
            client.cluster.submit_proof(JobSpec(name=client.jobs.free_name("test")), new_id())

        self.ask("test", submit, lambda _: self.main.store.refresh())


def _fraction(line: JobRow) -> str:
    exact = f"{line.tasks_ended}/{line.tasks}"
    return exact if len(exact) <= 5 else f"{100 * line.tasks_ended // line.tasks}%"


SCREEN = JobsScreen
