"""Notebooks and shells. Each notebook has a URL that works while the terminal UI is open."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.client.arguments import new_job_id
from computeai_hpc.client.connect import browser
from computeai_hpc.client.connect.local import listen
from computeai_hpc.common.units import format_duration
from computeai_hpc.errors import InputError
from computeai_hpc.spec import command_line
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.tui.screens.listing import ListingScreen
from computeai_hpc.tui.widgets.form import Answers, Question, split_words
from computeai_hpc.tui.widgets.table import Cell, Column

if TYPE_CHECKING:
    from computeai_hpc.client.types import SessionKind, SessionStatus

_KINDS: dict[str, SessionKind] = {"": "jupyter", "jupyter": "jupyter", "vscode": "vscode"}
_QUESTIONS = (
    Question("Kind", "jupyter, or vscode"),
    Question("GPUs", "none"),
    Question("Time", "4h"),
    Question("Options", "of `run`, such as --conda torch"),
)


class SessionsScreen(ListingScreen["SessionStatus"]):
    RELOAD_SECONDS = 2
    EMPTY_TEXT = "No notebook or shell is running. Press a to start a notebook."
    COLUMNS = (
        Column("NAME", 14, grows=1),
        Column("KIND", 8),
        Column("STATE", 9),
        Column("NODE", 12, grows=1),
        Column("GPUS", 4, right=True),
        Column("LEFT", 7, right=True),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("a", "start", "Start", tooltip="A notebook"),
        Binding("c", "copy", "Copy URL"),
        Binding("x", "stop", "Stop"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._urls: dict[str, str] = {}

    def fetch_rows(self) -> list[SessionStatus]:
        return self.shared.polling_client.sessions.all()

    def identify(self, row: SessionStatus) -> str:
        return row.name

    def make_cells(self, row: SessionStatus) -> Sequence[Cell]:
        tone = "good" if row.state == "READY" else "warn"
        left = format_duration(row.seconds_left) if row.seconds_left else "-"
        return [row.name, row.kind, (row.state, tone), row.node, str(row.gpus), left]

    def fetch_details(self, row: SessionStatus) -> str:
        if row.state != "READY":
            return row.summary
        if not row.opens_in_browser:
            return f"computeai shell {row.name}"
        if row.id not in self._urls:
            self._urls[row.id] = self._offer_url(row)
        address, _, token = self._urls[row.id].partition("?")
        warning = "That URL works while this window is open, and lets anybody who has it act as you."
        return f"{address}?\n{token}\n\n{warning}"

    def _offer_url(self, session: SessionStatus) -> str:
        client = self.shared.make_client()
        warn = partial(self.notify, severity="warning", markup=False)
        listener = listen(None, f"{Path.home()} {session.name}", warn)
        return browser.offer(partial(client.sessions.access, session.id), client.locate, listener)

    def action_start(self) -> None:
        self.ask_and_perform("Start a notebook", _QUESTIONS, self._start_notebook)

    def _start_notebook(self, answers: Answers) -> str:
        if answers["Kind"] not in _KINDS:
            raise InputError(f'there is no kind "{answers["Kind"]}"', fix="jupyter, or vscode")
        from_fields = JobSpec(gpus=answers["GPUs"] or None, time=answers["Time"] or None)
        spec = overlay(command_line.parse(split_words(answers["Options"])), from_fields)
        folder = None if self.shared.remote_cluster else self.shared.project
        submitted = self.shared.make_client().sessions.start(_KINDS[answers["Kind"]], spec, folder, None, new_job_id())
        return f"Submitted {submitted.name}"

    def action_copy(self) -> None:
        if self.current and self.current.id in self._urls:
            self.app.copy_to_clipboard(self._urls[self.current.id])
            self.shared.show_notice("Copied, if your terminal allows that")

    def action_stop(self) -> None:
        session = self.current
        if session is None:
            return

        def stop() -> str:
            cancelled = self.shared.make_client().jobs.cancel(session.id)
            return f"Stopped {cancelled.name}"

        self.confirm_and_perform(f"Stop {session.name}?", "What is not saved is lost.", "Stop", stop)
