"""A window on a log of any size, which moves as one scrolls."""

from __future__ import annotations

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.tui.background_calls import BackgroundCalls
from computeai_hpc.tui.job import log_text
from computeai_hpc.tui.widgets.base import app_of

if TYPE_CHECKING:
    from computeai_hpc.jobs.status.logs import LogMatch, LogPiece

WINDOW = 2**20
_END = 2**17  # read at first
_draw = lru_cache(256)(log_text.draw)


class LogSource(NamedTuple):
    job: str  # or the path of a log
    attempt: int
    rank: int


class LogView(ScrollView, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("k", "scroll_up", show=False),
        Binding("j", "scroll_down", show=False),
        Binding("home,g", "top", "Start of the log", show=False),
        Binding("end,G,f", "follow", "Follow the end", show=False),
    ]

    class Changed(Message):
        """Of what the line above it says."""

    def __init__(self) -> None:
        super().__init__()
        self.source: LogSource | None = None
        self.following, self.needle, self.remark = True, "", ""
        self.lines: list[bytes] = []
        self.log_size = 0
        self.errands = BackgroundCalls(self)
        self._data, self._starts = b"", [0]  # where each line starts in the log, and then where the window ends
        self._match: int | None = None
        self._placing = False

    def open(self, source: LogSource) -> None:
        if source != self.source:
            self.source, self._match, self.remark = source, None, ""
            self.action_follow()

    def close(self) -> None:
        self.source, self.needle, self.lines = None, "", []
        self.refresh()

    def action_follow(self) -> None:
        self.following = True
        self._load(-_END)

    def action_top(self) -> None:
        self.following = False
        self._load(0, top=0)

    def poll(self) -> None:
        if self.following and not self.errands.busy:
            self._load(self._starts[-1], append=True)

    def _load(self, offset: int, top: int | None = None, append: bool = False) -> None:
        """`top` is the place in the log to have at the top of the view afterwards."""
        if source := self.source:
            app = app_of(self)
            self.errands.send(
                "read",
                lambda: app.watcher.jobs.log(*source, offset, WINDOW),
                lambda piece: self._got(piece, top, append) if source == self.source else None,
                self._failed,
            )

    def _failed(self, error: ComputeAIError) -> None:
        self.remark = error.title
        self.post_message(self.Changed())

    def _got(self, piece: LogPiece, top: int | None, append: bool) -> None:
        if append and (not self.following or piece.size == self._starts[-1]):
            return
        if append and (piece.offset != piece.size or piece.offset - len(piece.data) != self._starts[-1]):
            self._load(-_END)  # it has run ahead, or been emptied
            return
        if top is not None and top == self._match:  # the view may have been resized to its end meanwhile
            self.following = False
        self._data = (self._data + piece.data)[-WINDOW:] if append else piece.data
        self.lines, self.log_size = self._data.split(b"\n"), piece.size
        self._starts = list(
            accumulate((len(line) + 1 for line in self.lines[:-1]), initial=piece.offset - len(self._data))
        )
        self._starts.append(piece.offset)
        if not self.lines[-1]:
            self.lines.pop()
        self._placing = True
        self.virtual_size = Size(log_text.LONGEST, len(self.lines))
        self._place(top)
        self.refresh()
        self.post_message(self.Changed())

    def _place(self, top: int | None) -> None:
        self._placing = True
        row = self.max_scroll_y if top is None else bisect_right(self._starts, top) - 1 - 3 * (top == self._match)
        self.scroll_to(y=max(0, row), animate=False, immediate=True, force=True)  # the scrollbar may not be up yet
        self._placing = False

    def on_resize(self) -> None:
        self.call_after_refresh(lambda: self._place(None) if self.following else None)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        if self._placing or (self.following and new_value > old_value):
            return
        at_bottom, top = new_value >= self.max_scroll_y, self._starts[min(int(new_value), len(self._starts) - 1)]
        if self.following != (following := at_bottom and self._starts[-1] >= self.log_size):
            self.following = following
            self.post_message(self.Changed())
        if (new_value == 0 and self._starts[0] > 0) or (at_bottom and not following):
            self._load(max(0, top - WINDOW // 2), top)

    def search(self, backwards: bool, needle: str | None = None) -> None:
        if needle is not None:
            self.needle, self._match = needle, None
            self.refresh()
        if self.needle:
            bottom = self._starts[min(self.scroll_offset.y + self.size.height, len(self._starts) - 1)]
            self._search_from(bottom if self._match is None else self._match + (not backwards), backwards)
        self.post_message(self.Changed())

    def _search_from(self, offset: int, backwards: bool) -> None:
        app, source, needle = app_of(self), self.source, self.needle

        def found(finding: LogMatch) -> None:
            if (source, needle) != (self.source, self.needle):
                return
            if finding.searched_to is not None:
                self._search_from(finding.searched_to, backwards)
                return
            self.remark = f"no {'earlier' if backwards else 'later'} match" if finding.at is None else ""
            if finding.at is not None:
                self._match, self.following = finding.at, False
                self._load(max(0, finding.at - WINDOW // 2), finding.at)
            self.post_message(self.Changed())

        if source:
            self.remark = "searching…"
            self.errands.send(
                "search", lambda: app.watcher.jobs.search_log(*source, needle, offset, backwards), found, self._failed
            )

    def render_line(self, y: int) -> Strip:
        (left, top), width = self.scroll_offset, self.scrollable_content_region.width
        if top + y >= len(self.lines):
            return Strip.blank(width, self.rich_style)
        text = _draw(self.lines[top + y]).copy()
        if self.needle:
            current = self._match is not None and self._starts[top + y] <= self._match < self._starts[top + y + 1]
            text.highlight_words([self.needle], "reverse bold" if current else "underline bold", case_sensitive=False)
        text.stylize_before(self.rich_style)
        return Strip(text.render(self.app.console)).crop_extend(left, left + width, self.rich_style)
