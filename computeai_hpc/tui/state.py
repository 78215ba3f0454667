"""What all screens share. The app is built on this class, so that screens need not import the app that opens them."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, cast

from textual.app import App
from textual.notifications import SeverityLevel
from textual.screen import ModalScreen
from textual.widget import Widget

from computeai_hpc.errors import ComputeAIError, printable
from computeai_hpc.tui.background_calls import BackgroundCalls
from computeai_hpc.tui.store import JobStore

if TYPE_CHECKING:
    from computeai_hpc.client import Client
    from computeai_hpc.client.types import JobRow

IDLE_AFTER = 120
_MOST_NOTICES = 3


class SharedState(App[str]):
    """The clients, the list of jobs, notices, and what one screen hands to the next."""

    def __init__(self, environ: Mapping[str, str], folder: str) -> None:
        super().__init__()
        self.environ = environ
        self.folder = folder
        self.calls = BackgroundCalls(self)
        self.store = JobStore(self)
        self.compared: list[JobRow] = []  # The Compare screen shows these jobs.
        self.template: JobRow | None = None  # The Submit screen fills its form from this job.
        self.to_chat_with: str | None = None  # The Chat screen opens this deployment.
        self._last_input = time.monotonic()

    def make_client(self) -> Client:
        """Return a client for what the user has asked for. Use it off the UI's thread."""
        from computeai_hpc.client.remote.choice import client_for

        return client_for(self.environ, can_prompt=False)

    @cached_property
    def polling_client(self) -> Client:
        """Return the client for what refreshes by itself, which seldom asks Slurm. Use it off the UI's thread."""
        return self.make_client().for_screen()

    @cached_property
    def remote_cluster(self) -> str | None:
        """Return the cluster's name, if the cluster is reached over SSH."""
        from computeai_hpc.client.remote.clusters import KnownClusters

        chosen = KnownClusters(self.environ).chosen()
        return chosen.name if chosen else None

    @property
    def project(self) -> str:
        return os.path.abspath(self.folder)

    @property
    def seconds_since_input(self) -> float:
        return time.monotonic() - self._last_input

    @property
    def is_idle(self) -> bool:
        return self.seconds_since_input > IDLE_AFTER

    def record_input(self) -> None:
        """Record that the user has pressed a key or clicked."""
        self._last_input = time.monotonic()
        self.store.hurry()

    def show_notice(self, text: str, severity: SeverityLevel = "information") -> None:
        # The oldest notices make room, so that a burst cannot cover the screen.
        for old in list(self._notifications)[: 1 - _MOST_NOTICES]:
            self._unnotify(old)
        self.notify(printable(text), severity=severity, markup=False, timeout=12 if severity == "error" else 5)

    def show_error(self, error: ComputeAIError) -> None:
        self.show_notice(str(error), "error")

    def action_page(self, name: str) -> None:
        """Go to a screen of the top bar, unless a dialog is open."""
        if isinstance(self.screen, ModalScreen):
            return
        if name == self.current_mode and len(self.screen_stack) > 1:
            self.pop_screen()
        self.switch_mode(name)

    def open_job(self, job: JobRow) -> None:
        """Show one job, or compare the tasks of a sweep."""
        raise NotImplementedError


def get_shared_state(widget: Widget) -> SharedState:
    return cast(SharedState, widget.app)
