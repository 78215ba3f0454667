"""Sessions, each with a URL that works while this window is open."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual.binding import Binding, BindingType

from computeai_hpc.client.connect import browser
from computeai_hpc.client.connect.local import listen
from computeai_hpc.common.units import format_duration
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.submission.naming import new_id
from computeai_hpc.serving.sessions.api import SessionStatus
from computeai_hpc.spec import command_line
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.tui.widgets.form import Answers, Question
from computeai_hpc.tui.widgets.listing import Listing, words_of
from computeai_hpc.tui.widgets.table import Cell, Column


class SessionsScreen(Listing):
    REFRESH_EVERY = 2
    EMPTY = "No notebook or shell is running. a starts a notebook."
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

    def fetch(self) -> list[SessionStatus]:
        return self.main.watcher.sessions.all()

    def cells(self, row: SessionStatus) -> Sequence[Cell]:
        left = format_duration(row.seconds_left) if row.seconds_left else "-"
        return [
            row.name,
            row.kind,
            (row.state, "good" if row.state == "READY" else "warn"),
            row.node,
            str(row.gpus),
            left,
        ]

    def describe(self, row: SessionStatus) -> str:
        if row.state != "READY" or not row.opens_in_browser:
            return f"computeai shell {row.name}" if row.state == "READY" else row.summary
        if row.id not in self._urls:
            client = self.main.actor()
            listener = listen(None, f"{Path.home()} {row.name}", partial(self.notify, severity="warning", markup=False))
            self._urls[row.id] = browser.offer(partial(client.sessions.door, row.id), client.locate, listener)
        address, _, token = self._urls[row.id].partition("?")
        return (
            f"{address}?\n{token}\n\nThat URL works while this window is open, and lets anybody who has it act as you."
        )

    def action_start(self) -> None:
        def start(answers: Answers) -> str:
            if (kind := answers["Kind"] or "jupyter") not in ("jupyter", "vscode"):
                raise InputError(f'there is no kind "{kind}"', fix="jupyter, or vscode")
            spec = overlay(
                command_line.parse(words_of(answers["Options"])),
                JobSpec(gpus=answers["GPUs"] or None, time=answers["Time"] or None),
            )
            folder = None if self.main.cluster else self.main.project
            made = self.main.actor().sessions.start(
                "vscode" if kind == "vscode" else "jupyter", spec, folder, None, new_id()
            )
            return f"Submitted {made.name}"

        questions = [
            Question("Kind", "jupyter, or vscode"),
            Question("GPUs", "none"),
            Question("Time", "4h"),
            Question("Options", "of `run`, such as --conda torch"),
        ]
        self.inquire("Start a notebook", questions, start)

    def action_copy(self) -> None:
        if (row := self.current) and row.id in self._urls:
            self.app.copy_to_clipboard(self._urls[row.id])
            self.main.tell("Copied, if your terminal allows that")

    def action_stop(self) -> None:
        if row := self.current:
            self.confirm(
                f"Stop {row.name}?",
                "What is not saved is lost.",
                "Stop",
                lambda: f"Stopped {self.main.actor().jobs.cancel(row.id).name}",
            )


SCREEN = SessionsScreen
