"""What every screen has: the two bars, a timer that reloads it, and calls in the background."""

import time
from collections.abc import Callable, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.screen import Screen

from computeai_hpc.tui.background_calls import BackgroundCalls, ErrorHandler, T
from computeai_hpc.tui.state import SharedState, get_shared_state
from computeai_hpc.tui.widgets.bars import KeyBar, TopBar

_IDLE_RELOAD_SECONDS = 30


def step_through(choices: Sequence[T], current: T, by: int = 1) -> T:
    """Return the choice that is `by` places after the current choice, going round at the ends."""
    return choices[(choices.index(current) + by) % len(choices)]


class BaseScreen(Screen[None]):
    """A screen defines `compose_body` and `reload`."""

    RELOAD_SECONDS: ClassVar[float] = 0  # With 0, the screen reloads only when it is opened.

    def __init__(self) -> None:
        super().__init__()
        self.calls = BackgroundCalls(self)
        self._last_reload = 0.0

    @property
    def shared(self) -> SharedState:
        return get_shared_state(self)

    def compose_body(self) -> ComposeResult:
        """Yield the widgets between the two bars."""
        raise NotImplementedError

    def reload(self) -> None:
        """Start to fetch what the screen shows."""

    def compose(self) -> ComposeResult:
        yield TopBar()
        yield from self.compose_body()
        yield KeyBar()

    def on_mount(self) -> None:
        if self.RELOAD_SECONDS:
            self.set_interval(self.RELOAD_SECONDS, self._reload_if_due)

    def _reload_if_due(self) -> None:
        if not self.is_current or self.calls.is_busy:
            return
        if self.shared.is_idle and time.monotonic() - self._last_reload <= _IDLE_RELOAD_SECONDS:
            return
        self._last_reload = time.monotonic()
        self.reload()

    def on_screen_resume(self) -> None:
        self.reload()

    def call_in_background(
        self, key: str, work: Callable[[], T], on_result: Callable[[T], object], on_error: ErrorHandler | None = None
    ) -> None:
        """Run `work` off the UI's thread. By default, an error is shown as a notice."""
        self.calls.start(key, work, on_result, on_error or self.shared.show_error)
