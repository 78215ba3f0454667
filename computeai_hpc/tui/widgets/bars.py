"""The bar of pages above every screen, and the bar of keys below it."""

from enum import IntEnum
from typing import ClassVar

from rich.text import Text
from textual.widget import Widget

from computeai_hpc.errors import printable
from computeai_hpc.tui.pages import PAGES, Page
from computeai_hpc.tui.state import SharedState, get_shared_state
from computeai_hpc.tui.widgets.cells import format_age, make_click_style


class _TabDetail(IntEnum):
    """How much the top bar shows of the pages that are not open."""

    ALL_TITLES = 0  # The brand is shown too, and there is more space.
    TITLES = 1
    KEYS_ONLY = 2


class TopBar(Widget):
    """The pages on the left, and on the right the project and the cluster, or a warning."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {"top--brand", "top--current", "top--stale", "top--muted"}

    def on_mount(self) -> None:
        self.auto_links = False
        get_shared_state(self).store.changed.subscribe(self, lambda _: self.refresh())
        self.set_interval(10, self.refresh)

    def render(self) -> Text:
        right = self._render_right()
        room = max(0, self.size.width - right.cell_len)
        for detail in _TabDetail:
            left = self._render_tabs(detail)
            if left.cell_len <= room:
                break
        left.truncate(room, pad=True)
        return left + right

    def _render_right(self) -> Text:
        shared = get_shared_state(self)
        warning = _format_warning(shared)
        if warning:
            return Text(f"{warning} ", self.get_component_rich_style("top--stale"))
        style = self.get_component_rich_style("top--muted") + make_click_style("app.page('projects')")
        return Text(f"{_format_place(shared)} ", style)

    def _render_tabs(self, detail: _TabDetail) -> Text:
        tabs = Text()
        if detail is _TabDetail.ALL_TITLES:
            tabs.append(" computeai ", self.get_component_rich_style("top--brand"))
        for name, page in PAGES.items():
            is_current = name == self.app.current_mode
            style = self.get_component_rich_style("top--current" if is_current else "top--muted")
            tabs.append(_format_tab(page, is_current, detail), style + make_click_style(f"app.page({name!r})"))
        return tabs


def _format_tab(page: Page, is_current: bool, detail: _TabDetail) -> str:
    if is_current:
        return f" {page.key} {page.title} "
    tab = f" {page.key}"
    if page.key.isdigit() and detail is not _TabDetail.KEYS_ONLY:
        tab += f" {page.title}"
    if detail is _TabDetail.ALL_TITLES:
        tab += " "
    return tab


def _format_warning(shared: SharedState) -> str | None:
    """Return why the jobs that are shown may be out of date, or None if they are current."""
    active = shared.store.active
    if active and active.error:
        warning = "! Slurm is silent"
    elif shared.store.problem:
        warning = "! no news"
    else:
        return None
    if active and active.answered:
        warning += f", data {format_age(active.answered)} old"
    return warning


def _format_place(shared: SharedState) -> str:
    active = shared.store.active
    if active is None:
        return ""
    if shared.remote_cluster:
        cluster = shared.remote_cluster
    elif active.answered is None:
        cluster = "no Slurm: local"
    else:
        cluster = printable(active.cluster)
    return f"{printable(active.project)} on {cluster}" if active.project else cluster


class KeyBar(Widget):
    """The keys that work now. It is one widget, where Textual's footer builds one for each key whenever focus moves."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {"keys--key"}

    def on_mount(self) -> None:
        self.auto_links = False
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.refresh())

    def render(self) -> Text:
        bindings = [active.binding for active in self.screen.active_bindings.values() if active.binding.show]
        # An action that has several keys is shown once, with its first key.
        by_action = {binding.action: binding for binding in reversed(bindings)}
        key_style = self.get_component_rich_style("keys--key")
        items = [
            Text.assemble(
                (self.app.get_key_display(binding), key_style),
                f" {binding.description}",
                style=make_click_style(f"app.simulate_key({binding.key!r})"),
            )
            for binding in reversed(by_action.values())
        ]
        has_room = sum(item.cell_len + 2 for item in items) <= self.size.width
        gap = Text("  " if has_room else " ")
        return Text.assemble(" ", gap.join(items), no_wrap=True)
