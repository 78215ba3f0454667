"""The list of jobs, in which a sweep is one row until it is unfolded."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input, Static

from computeai_hpc.common.units import format_duration, plural
from computeai_hpc.tui.screens.base import step_through
from computeai_hpc.tui.screens.job_actions import JobActionsScreen, is_task
from computeai_hpc.tui.store import ACTIVE
from computeai_hpc.tui.widgets.cells import draw_bar, draw_sparkline, format_age, format_number, make_state_cell, plain
from computeai_hpc.tui.widgets.table import Cell, Column, Table

if TYPE_CHECKING:
    from computeai_hpc.client.types import JobRow

_PROGRESS_WIDTH = 5
_TREND_WIDTH = 10
_COLUMNS = (
    Column("  NAME", 15, grows=3),
    Column("STATE", 11),
    Column("REASON", 10, grows=1),
    Column("TIME", 6, right=True),
    Column("LEFT", 6, right=True),
    Column("GPU", 3, right=True),
    Column("TRY", 3, right=True),
    Column("EPOCH", _PROGRESS_WIDTH, right=True),
    Column("LOSS", _TREND_WIDTH),
    Column("", 8, from_width=92),
    Column("SLURM ID", 9, from_width=106),
    Column("AGE", 6, right=True, from_width=116),
)
_SORT_KEYS: dict[str, Callable[[JobRow], Any]] = {
    "newest": lambda job: (job.state not in ACTIVE, -job.submitted),
    "name": lambda job: job.name.lower(),
    "state": lambda job: (job.state != "RUNNING", job.state != "PENDING", job.state != "FAILED", job.state),
    "loss": lambda job: job.losses[-1] if job.losses else math.inf,
    "time": lambda job: -job.elapsed,
}
_ORDERS_FOR_TASKS = (
    "state",
    "loss",
    "time",
)  # In the other orders, a sweep's tasks stay as they are numbered.
_WELCOME = """\
Welcome to computeai

Give it a training script. It queues the job, wires up the ranks, and brings
it back from its last checkpoint whenever the cluster interrupts it.

  n   Submit your first script
  t   Run a tiny test job, to see that this cluster works
  ?   See every key

From a shell, the same is:  computeai run --gpus 1 train.py"""


class JobsScreen(JobActionsScreen):
    CSS_PATH = "jobs.tcss"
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
        self.table = Table(_COLUMNS, self._make_cells, "Reading your jobs…", id="list")
        self.marked: set[str] = set()
        self._order = "newest"
        self._jobs: list[JobRow] = []
        self._counts = ""
        self._filter_words: list[str] = []
        # The filter searches each job's text, which is made again only when the job's row is replaced.
        self._search_texts: dict[str, str] = {}
        self._searched_rows: dict[str, JobRow] = {}

    def compose_body(self) -> ComposeResult:
        yield self.table
        yield Static(_WELCOME, id="welcome", markup=False)
        yield Static(classes="note", id="summary")

    def on_mount(self) -> None:
        self.shared.store.changed.subscribe(self, lambda _: self.reload())

    def _choose_sign(self, job: JobRow) -> str:
        if job.id in self.marked:
            return "*"
        if job.id in self.shared.store.tasks:
            return "▾"
        return "▸" if job.tasks else " "

    def _make_name_cell(self, job: JobRow) -> Cell:
        name = job.name
        if is_task(job):
            name = f"  {name.rpartition('/')[2]} {job.parameters}"
        text = f"{self._choose_sign(job)} {name}"
        if job.id in self.marked:
            return text, "accent"
        return (text, "muted") if job.foreign else text

    def _make_cells(self, job: JobRow) -> list[Cell]:
        return [
            self._make_name_cell(job),
            make_state_cell(job.state),
            _make_reason_cell(job),
            format_duration(job.elapsed) if job.elapsed or job.attempts else "",
            format_duration(job.remaining) if job.remaining is not None else "",
            str(job.gpus or ""),
            _make_attempts_cell(job),
            _format_progress(job),
            (_draw_trend(job), "accent"),
            format_number(job.losses[-1]) if job.losses else "",
            (job.slurm_id, "muted"),
            (format_age(job.submitted) if job.submitted else "", "muted"),
        ]

    def reload(self) -> None:
        if not self.is_current:
            return
        store = self.shared.store
        self._jobs = sorted(store.list_jobs(), key=_SORT_KEYS[self._order])
        self._counts = _format_counts(self._jobs)
        is_first_run = store.is_complete and not self._jobs and not store.problem
        if self.has_class("-first-run") != is_first_run:
            self.set_class(is_first_run, "-first-run")
            self.refresh_bindings()
        self._show_rows()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not self.has_class("-first-run") or action in ("test", "page")

    def _filter(self, jobs: list[JobRow]) -> list[JobRow]:
        """Return the jobs that have every word of the filter. This runs over all jobs at each key, so it is lean."""
        if not self._filter_words:
            return jobs
        texts = self._search_texts
        searched = self._searched_rows
        for job in [job for job in jobs if searched.get(job.id) is not job]:
            searched[job.id] = job
            texts[job.id] = f"{job.name} {job.state} {job.note} {job.slurm_id} {job.parameters}".lower()
        for word in self._filter_words:
            jobs = [job for job in jobs if word in texts[job.id]]
        return jobs

    def _list_rows(self) -> list[JobRow]:
        """Return the jobs that match, each unfolded sweep followed by its tasks that match."""
        matching = self._filter(self._jobs)
        unfolded = self.shared.store.tasks
        if not unfolded:
            return matching
        matching_ids = {job.id for job in matching}
        rows = []
        for job in self._jobs:
            tasks = self._filter(unfolded[job.id]) if job.id in unfolded else []
            if tasks and self._order in _ORDERS_FOR_TASKS:
                tasks = sorted(tasks, key=_SORT_KEYS[self._order])
            if tasks or job.id in matching_ids:
                rows += [job, *tasks]
        return rows

    def _show_rows(self) -> None:
        rows = self._list_rows()
        # The cursor keeps to its job. At the top, though, it stays at the top as newer jobs come in.
        cursor: int | None = 0
        if self.table.cursor:
            job_id = self.table.current.id
            cursor = next((index for index, job in enumerate(rows) if job.id == job_id), None)
        self.table.empty_text = self._explain_empty_table()
        self.table.show(rows, cursor)
        self._show_summary()

    def _explain_empty_table(self) -> str:
        if self._filter_words:
            return "Nothing matches. Esc clears the filter."
        return "" if self.shared.store.problem else "Reading your jobs…"

    def _show_summary(self) -> None:
        store = self.shared.store
        parts = [self._counts if store.is_complete else f"{self._counts}…"]
        if self._filter_words:
            parts.append(f"{len(self.table.rows):,} match {' '.join(self._filter_words)}")
        if self.marked:
            parts.append(f"{len(self.marked):,} marked")
        if self._order != "newest":
            parts.append(f"by {self._order}")
        summary = store.problem or " · ".join(filter(None, parts))
        self.query_one("#summary", Static).update(plain(summary), layout=bool(store.problem))

    def list_chosen_jobs(self) -> list[JobRow]:
        """Return the marked jobs, even those that the filter hides, or else the job under the cursor."""
        rows = list(self._jobs)
        for tasks in self.shared.store.tasks.values():
            rows += tasks
        marked = [job for job in rows if job.id in self.marked]
        if marked or self.table.current is None:
            return marked
        return [self.table.current]

    def after_action(self, removes_jobs: bool) -> None:
        self.marked.clear()
        self._show_rows()

    def action_open(self) -> None:
        job = self.table.current
        if job is None:
            return
        if not job.tasks:
            self.shared.open_job(job)
            return
        store = self.shared.store
        if job.id in store.tasks:
            del store.tasks[job.id]
        else:
            store.tasks[job.id] = []
            store.refresh()
        self._show_rows()

    def on_table_opened(self) -> None:
        self.action_open()

    def action_mark(self) -> None:
        if self.table.current:
            self.marked ^= {self.table.current.id}
            self.table.action_move(1)
            self._show_summary()

    def action_mark_all(self) -> None:
        self.marked = {job.id for job in self.table.rows}
        self._show_rows()

    def action_compare(self) -> None:
        self.shared.compared = [job for job in self.list_chosen_jobs() if not job.foreign]
        self.shared.action_page("compare")

    def action_sort(self) -> None:
        self._order = step_through(list(_SORT_KEYS), self._order)
        self.reload()

    async def action_filter(self) -> None:
        if not self.query(Input):
            await self.mount(Input(placeholder="Filter", classes="prompt", compact=True), before="#summary")
        self.set_focus(self.query_one(Input).add_class("-open"))

    def on_input_changed(self, event: Input.Changed) -> None:
        self._filter_words = event.value.lower().split()
        self._show_rows()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.input.remove_class("-open")
        self.table.focus()

    def action_clear(self) -> None:
        if not self._filter_words and not self.query(".-open"):
            self.marked.clear()
        for prompt in self.query(Input):
            prompt.remove_class("-open").clear()
        self.table.focus()
        self._show_rows()

    def action_test(self) -> None:
        def submit() -> None:
            from computeai_hpc.client.arguments import new_job_id
            from computeai_hpc.spec.job import JobSpec

            client = self.shared.make_client()
            client.cluster.submit_proof(JobSpec(name=client.jobs.free_name("test")), new_job_id())

        self.call_in_background("test", submit, lambda _: self.shared.store.refresh())


def _format_counts(jobs: list[JobRow]) -> str:
    active = [str(job.state) for job in jobs if job.state in ACTIVE]
    counts = [f"{active.count(state)} {state.lower()}" for state in ("RUNNING", "PENDING") if state in active]
    return ", ".join([plural(len(jobs), "job"), *counts])


def _make_reason_cell(job: JobRow) -> Cell:
    reason = job.note
    if job.foreign and not reason:
        reason = "other job"
    if job.idle_gpus:
        return reason, "warn"
    return reason, "bad" if job.state == "FAILED" else "muted"


def _make_attempts_cell(job: JobRow) -> Cell:
    if job.interruptions:
        return str(job.attempts), "warn"
    return str(job.attempts or "")


def _format_progress(job: JobRow) -> str:
    """Return a job's epoch, or how many of a sweep's tasks have ended."""
    if not job.tasks:
        return "" if job.epoch is None else str(job.epoch)
    fraction = f"{job.tasks_ended}/{job.tasks}"
    if len(fraction) <= _PROGRESS_WIDTH:
        return fraction
    return f"{100 * job.tasks_ended // job.tasks}%"


def _draw_trend(job: JobRow) -> str:
    if job.tasks:
        return draw_bar(job.tasks_ended / job.tasks, _TREND_WIDTH)
    return draw_sparkline(job.losses)
