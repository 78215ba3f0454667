"""What every screen has: the top bar, the footer, and errands."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, TypeVar, cast

from rich.style import Style
from rich.text import Text
from textual.app import ComposeResult
from textual.screen import Screen
from textual.widget import Widget

from computeai_hpc.common.units import format_duration
from computeai_hpc.errors import ComputeAIError, printable
from computeai_hpc.tui.background_calls import BackgroundCalls
from computeai_hpc.tui.pages import pages

if TYPE_CHECKING:
    from computeai_hpc.tui.app import ComputeAI

T = TypeVar("T")


def app_of(widget: Widget) -> ComputeAI:
    return cast("ComputeAI", widget.app)


def plain(text: object, style: str = "") -> Text:
    """Neither markup nor escape sequences in it are obeyed."""
    return Text(printable(str(text)), style)


def age(moment: float) -> str:
    return format_duration(max(0, time.time() - moment))


def on_click(action: str) -> Style:
    return Style(meta={"@click": action})


class TopBar(Widget):
    COMPONENT_CLASSES: ClassVar[set[str]] = {"top--brand", "top--current", "top--stale", "top--muted"}

    def on_mount(self) -> None:
        self.auto_links = False
        app_of(self).store.changed.subscribe(self, lambda _: self.refresh())
        self.set_interval(10, self.refresh)

    def render(self) -> Text:
        app, style = app_of(self), self.get_component_rich_style
        live = app.store.live
        if app.store.problem or (live and live.error):
            since = f", data {age(live.answered)} old" if live and live.answered else ""
            right = Text(f"! {'Slurm is silent' if live and live.error else 'no news'}{since} ", style("top--stale"))
        else:
            where = "" if live is None else "no Slurm: local" if live.answered is None else printable(live.cluster)
            project = f"{printable(live.project)} on " if live and live.project else ""
            right = Text(
                f"{project}{(live and app.cluster) or where} ", style("top--muted") + on_click("app.page('projects')")
            )
        room = max(0, self.size.width - right.cell_len)
        left = next((tabs for brevity in range(2) if (tabs := self._tabs(brevity)).cell_len <= room), self._tabs(2))
        left.truncate(room, pad=True)
        return left + right

    def _tabs(self, brevity: int) -> Text:
        """Short of room, the brand goes first, and then the other screens' titles."""
        style, tabs = self.get_component_rich_style, Text()
        tabs.append("" if brevity else " computeai ", style("top--brand"))
        for name, page in pages().items():
            current = name == app_of(self).current_mode
            title = f" {page.title}" if current or brevity < (2 if page.key.isdigit() else 0) else ""
            look = style("top--current" if current else "top--muted") + on_click(f"app.page({name!r})")
            tabs.append(f" {page.key}{title}{' ' if current or not brevity else ''}", look)
        return tabs


class KeyBar(Widget):
    """One widget, where Textual's footer builds one for each key whenever the focus moves."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {"keys--key"}

    def on_mount(self) -> None:
        self.auto_links = False
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.refresh())

    def render(self) -> Text:
        shown = {a.binding.action: a.binding for a in reversed(self.screen.active_bindings.values()) if a.binding.show}
        key_style = self.get_component_rich_style("keys--key")
        items = [
            Text.assemble(
                (self.app.get_key_display(binding), key_style),
                f" {binding.description}",
                style=on_click(f"app.simulate_key({binding.key!r})"),
            )
            for binding in reversed(shown.values())
        ]
        roomy = sum(item.cell_len + 2 for item in items) <= self.size.width
        return Text.assemble(" ", Text(" " * (1 + roomy)).join(items), no_wrap=True)


class Base(Screen[None]):
    REFRESH_EVERY: ClassVar[float] = 0  # seconds between calls of `look`, while it is shown

    def __init__(self) -> None:
        super().__init__()
        self.errands = BackgroundCalls(self)
        self._looked = 0.0

    @property
    def main(self) -> ComputeAI:
        return app_of(self)

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield TopBar()
        yield from self.body()
        yield KeyBar()

    def on_mount(self) -> None:
        if self.REFRESH_EVERY:
            self.set_interval(self.REFRESH_EVERY, self._look_if_due)

    def _look_if_due(self) -> None:
        rested = time.monotonic() - self._looked > 30 or not self.main.is_idle
        if self.is_current and rested and not self.errands.busy:
            self._looked = time.monotonic()
            self.look()

    def on_screen_resume(self) -> None:
        self.look()

    def look(self) -> None:
        """Fetch what the screen shows."""

    def ask(
        self,
        key: str,
        work: Callable[[], T],
        done: Callable[[T], object],
        failed: Callable[[ComputeAIError], object] | None = None,
    ) -> None:
        self.errands.send(key, work, done, failed or self.main.complain)
