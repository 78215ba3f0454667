"""The app: its global keys, its command palette, and how its screens are opened."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from textual import events
from textual.app import SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen, Screen

from computeai_hpc.errors import printable
from computeai_hpc.tui.pages import PAGES, make_screen
from computeai_hpc.tui.state import SharedState

if TYPE_CHECKING:
    from computeai_hpc.client.types import JobRow

_JOBS_IN_PALETTE = 200


class ComputeAI(SharedState):
    """The terminal UI. It exits with the name of the cluster to open next, or with None."""

    TITLE = "computeai"
    CSS_PATH = "app.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-tight"), (92, "-roomy")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("question_mark", "keys", "Keys", key_display="?"),
        Binding("q", "quit", "Quit", show=False, tooltip="Jobs go on"),
        Binding("ctrl+p,colon", "command_palette", "Commands", show=False, priority=True),
        *(Binding(page.key, f"page({name!r})", f"Go to {page.title}", show=False) for name, page in PAGES.items()),
    ]

    def __init__(self, environ: Mapping[str, str], folder: str) -> None:
        super().__init__(environ, folder)
        self.animation_level = "none"  # Each frame is a load on a shared login node, and on a slow link.
        for name in PAGES:
            self.add_mode(name, partial(make_screen, name))

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.MouseDown):
            self.record_input()
        await super().on_event(event)

    async def on_mount(self) -> None:
        await self.switch_mode(next(iter(PAGES)))
        self.call_after_refresh(self.store.refresh_if_due)
        self.set_interval(0.5, self.store.refresh_if_due)

    def action_keys(self) -> None:
        from computeai_hpc.tui.widgets.dialogs import KeysDialog

        if not isinstance(self.screen, ModalScreen):
            self.push_screen(KeysDialog([active.binding for active in self.screen.active_bindings.values()]))

    def open_job(self, job: JobRow) -> None:
        from computeai_hpc.tui.screens.job import JobScreen

        if job.tasks:
            self.compared = [job]
            self.action_page("compare")
            return
        # Each page that opens jobs keeps its own job screen, because building one takes a quarter of a second.
        name = f"job from {self.current_mode}"
        if not self.is_screen_installed(name):
            self.install_screen(JobScreen(job), name)
        screen = self.get_screen(name, JobScreen)
        screen.switch_job(job)
        if self.screen is not screen:
            self.push_screen(screen)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        """Yield the entries of the command palette."""
        for name, page in PAGES.items():
            yield SystemCommand(f"Go to {page.title}", "", partial(self.action_page, name))
        yield from self._list_screen_commands(screen)
        yield SystemCommand("Light or dark", "Switch between the two", self.action_toggle_dark)
        for command in super().get_system_commands(screen):
            if command.title in ("Theme", "Quit"):
                yield command
        for job in self.store.list_jobs()[:_JOBS_IN_PALETTE]:
            name = printable(job.name).replace("[", "(")  # A bracket would start markup.
            yield SystemCommand(f"Open {name}", job.state, partial(self.open_job, job), discover=False)

    def _list_screen_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        """Yield an entry for each of the screen's own keys that has a tooltip."""
        own = [active.binding for active in screen.active_bindings.values() if active.node is screen]
        for action, binding in {binding.action: binding for binding in own}.items():
            if binding.tooltip:
                title = f"{binding.description} ({self.get_key_display(binding)})"
                yield SystemCommand(title, binding.tooltip, partial(screen.run_action, action))
