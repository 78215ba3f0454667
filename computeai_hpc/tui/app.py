"""The app: its screens, its two clients, and what is common to all screens."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

from textual import events
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.notifications import SeverityLevel
from textual.screen import ModalScreen, Screen

from computeai_hpc.errors import ComputeAIError, printable
from computeai_hpc.tui.background_calls import BackgroundCalls
from computeai_hpc.tui.pages import make_screen, pages
from computeai_hpc.tui.store import Store

if TYPE_CHECKING:
    from computeai_hpc.client import Client
    from computeai_hpc.jobs.status.job_list import JobRow

IDLE_AFTER = 120
_IN_PALETTE = 200  # the newest jobs
_MOST_NOTICES = 3


class ComputeAI(App[str]):
    """It ends with the name of the cluster to open next, if any."""

    TITLE = "computeai"
    CSS_PATH = "app.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-tight"), (92, "-roomy")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("question_mark", "keys", "Keys", key_display="?"),
        Binding("q", "quit", "Quit", show=False, tooltip="Jobs go on"),
        Binding("ctrl+p,colon", "command_palette", "Commands", show=False, priority=True),
        *(Binding(page.key, f"page({name!r})", f"Go to {page.title}", show=False) for name, page in pages().items()),
    ]

    def __init__(self, environ: Mapping[str, str], folder: str) -> None:
        super().__init__()
        self.environ, self.folder = environ, folder
        self.errands = BackgroundCalls(self)
        self.store = Store(self)
        self.compared: list[JobRow] = []
        self.template: JobRow | None = None  # the job to start the form from
        self.to_chat_with: str | None = None
        self._touched = time.monotonic()
        self.animation_level = "none"  # frames cost a shared login node, and a slow link
        for name in pages():
            self.add_mode(name, partial(make_screen, name))

    @cached_property
    def watcher(self) -> Client:
        """For what refreshes by itself: it asks Slurm only at the shared pace. Use it off the UI's thread."""
        return self.actor().for_screen()

    def actor(self) -> Client:
        """For what the user has asked for."""
        from computeai_hpc.client.remote.choice import client_for

        return client_for(self.environ, can_prompt=False)

    @cached_property
    def cluster(self) -> str | None:
        """Its name, if it is reached over SSH."""
        from computeai_hpc.client.remote.clusters import KnownClusters

        return chosen.name if (chosen := KnownClusters(self.environ).chosen()) else None

    @property
    def seconds_untouched(self) -> float:
        return time.monotonic() - self._touched

    @property
    def is_idle(self) -> bool:
        return self.seconds_untouched > IDLE_AFTER

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.MouseDown):
            self._touched = time.monotonic()
            self.store.hurry()
        await super().on_event(event)

    async def on_mount(self) -> None:
        await self.switch_mode(next(iter(pages())))
        self.call_after_refresh(self.store.tick)
        self.set_interval(0.5, self.store.tick)

    def action_page(self, name: str) -> None:
        if not isinstance(self.screen, ModalScreen):
            if name == self.current_mode and len(self.screen_stack) > 1:
                self.pop_screen()
            self.switch_mode(name)

    def action_keys(self) -> None:
        from computeai_hpc.tui.widgets.dialogs import KeysDialog

        if not isinstance(self.screen, ModalScreen):
            self.push_screen(KeysDialog([active.binding for active in self.screen.active_bindings.values()]))

    def open_job(self, line: JobRow) -> None:
        from computeai_hpc.tui.job.screen import JobScreen

        if line.tasks:
            self.compared = [line]
            self.action_page("compare")
        else:
            # One for each screen that opens jobs, kept because building it takes a quarter of a second.
            name = f"job from {self.current_mode}"
            if not self.is_screen_installed(name):
                self.install_screen(JobScreen(line), name)
            screen = self.get_screen(name, JobScreen)
            screen.turn_to(line)
            if self.screen is not screen:
                self.push_screen(screen)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for name, page in pages().items():
            yield SystemCommand(f"Go to {page.title}", "", partial(self.action_page, name))
        own = {active.binding.action: active for active in screen.active_bindings.values() if active.node is screen}
        for action, active in own.items():
            if active.binding.tooltip:
                title = f"{active.binding.description} ({self.get_key_display(active.binding)})"
                yield SystemCommand(title, active.binding.tooltip, partial(screen.run_action, action))
        yield SystemCommand("Light or dark", "Switch between the two", self.action_toggle_dark)
        yield from (command for command in super().get_system_commands(screen) if command.title in ("Theme", "Quit"))
        for line in self.store.lines()[:_IN_PALETTE]:
            yield SystemCommand(
                f"Open {printable(line.name).replace('[', '(')}",
                line.state,
                partial(self.open_job, line),
                discover=False,
            )

    def tell(self, text: str, severity: SeverityLevel = "information") -> None:
        for old in list(self._notifications)[: 1 - _MOST_NOTICES]:  # a burst must not cover the screen
            self._unnotify(old)
        self.notify(printable(text), severity=severity, markup=False, timeout=12 if severity == "error" else 5)

    def complain(self, error: ComputeAIError) -> None:
        self.tell(str(error), "error")

    @property
    def project(self) -> str:
        return os.path.abspath(self.folder)
