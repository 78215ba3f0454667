"""Show a log of any size, by holding a window of it in memory that moves as the user scrolls."""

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
from computeai_hpc.tui.state import get_shared_state
from computeai_hpc.tui.widgets import log_text

if TYPE_CHECKING:
    from computeai_hpc.client.types import LogMatch, LogPiece

_WINDOW_BYTES = 2**20
_TAIL_BYTES = 2**17  # So much of a log's end is read at first.
_LINES_ABOVE_MATCH = 3
_draw_line = lru_cache(256)(log_text.draw)


class LogSource(NamedTuple):
    job: str  # For a job that computeai did not submit, this is the path of its log.
    attempt: int
    rank: int


class LogView(ScrollView, can_focus=True):
    """A log that follows its end, until the user scrolls up or searches. All offsets are bytes in the whole log."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("k", "scroll_up", show=False),
        Binding("j", "scroll_down", show=False),
        Binding("home,g", "top", "Start of the log", show=False),
        Binding("end,G,f", "follow", "Follow the end", show=False),
    ]

    class Changed(Message):
        """Something has changed that the log's status line shows."""

    def __init__(self) -> None:
        super().__init__()
        self.source: LogSource | None = None
        self.is_following = True
        self.search_text = ""
        self.remark = ""
        self.lines: list[bytes] = []
        self.log_size = 0
        self.calls = BackgroundCalls(self)
        self._window = b""
        self._line_offsets = [0]  # The last is where the window ends.
        self._match_offset: int | None = None
        self._is_scrolling_itself = False

    @property
    def _window_end(self) -> int:
        return self._line_offsets[-1]

    def _get_line_offset(self, row: int) -> int:
        return self._line_offsets[min(row, len(self._line_offsets) - 1)]

    def open(self, source: LogSource) -> None:
        if source == self.source:
            return
        self.source = source
        self._match_offset = None
        self.remark = ""
        self.action_follow()

    def close(self) -> None:
        self.source = None
        self.search_text = ""
        self.lines = []
        self.refresh()

    def action_follow(self) -> None:
        self.is_following = True
        self._load(-_TAIL_BYTES)

    def action_top(self) -> None:
        self.is_following = False
        self._load(0, top=0)

    def poll(self) -> None:
        """Read what has been added to the log, if the view follows its end."""
        if self.is_following and not self.calls.is_busy:
            self._load(self._window_end, appends=True)

    def _load(self, offset: int, top: int | None = None, appends: bool = False) -> None:
        """Read a window from an offset. `top` is the offset to scroll to afterwards, and None is the end."""
        source = self.source
        if source is None:
            return
        shared = get_shared_state(self)

        def take(piece: LogPiece) -> None:
            if source != self.source:
                return
            if appends:
                self._append(piece)
            else:
                self._show_window(piece.data, piece, top)

        self.calls.start(
            "read", lambda: shared.polling_client.jobs.log(*source, offset, _WINDOW_BYTES), take, self._fail
        )

    def _load_around(self, top: int) -> None:
        self._load(max(0, top - _WINDOW_BYTES // 2), top)

    def _fail(self, error: ComputeAIError) -> None:
        self.remark = error.title
        self.post_message(self.Changed())

    def _append(self, piece: LogPiece) -> None:
        if not self.is_following or piece.size == self._window_end:
            return
        reaches_end = piece.offset == piece.size
        joins_window = piece.offset - len(piece.data) == self._window_end
        if reaches_end and joins_window:
            self._show_window((self._window + piece.data)[-_WINDOW_BYTES:], piece, top=None)
        else:  # The log has run ahead, or has been emptied.
            self._load(-_TAIL_BYTES)

    def _show_window(self, window: bytes, last_piece: LogPiece, top: int | None) -> None:
        """Replace the window by one that ends where `last_piece` does."""
        if top is not None and top == self._match_offset:
            self.is_following = False  # A resize may have put the view at its end since the match was found.
        self._window = window
        self.log_size = last_piece.size
        self.lines = window.split(b"\n")
        lengths = (len(line) + 1 for line in self.lines[:-1])
        self._line_offsets = [*accumulate(lengths, initial=last_piece.offset - len(window)), last_piece.offset]
        if not self.lines[-1]:
            self.lines.pop()
        self._is_scrolling_itself = True  # A new size may scroll the view too.
        self.virtual_size = Size(log_text.LONGEST, len(self.lines))
        self._scroll_to_offset(top)
        self.refresh()
        self.post_message(self.Changed())

    def _scroll_to_offset(self, top: int | None) -> None:
        if top is None:
            row = self.max_scroll_y
        else:
            row = bisect_right(self._line_offsets, top) - 1
            if top == self._match_offset:
                row -= _LINES_ABOVE_MATCH
        self._is_scrolling_itself = True
        self.scroll_to(y=max(0, row), animate=False, immediate=True, force=True)  # The scrollbar may not be up yet.
        self._is_scrolling_itself = False

    def on_resize(self) -> None:
        self.call_after_refresh(self._keep_to_end)

    def _keep_to_end(self) -> None:
        if self.is_following:
            self._scroll_to_offset(None)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        """Follow or pause as the user scrolls, and move the window when the view reaches either of its edges."""
        super().watch_scroll_y(old_value, new_value)
        if self._is_scrolling_itself or (self.is_following and new_value > old_value):
            return
        is_at_bottom = new_value >= self.max_scroll_y
        is_at_log_end = is_at_bottom and self._window_end >= self.log_size
        if self.is_following != is_at_log_end:
            self.is_following = is_at_log_end
            self.post_message(self.Changed())
        needs_earlier = new_value == 0 and self._line_offsets[0] > 0
        needs_later = is_at_bottom and not is_at_log_end
        if needs_earlier or needs_later:
            self._load_around(self._get_line_offset(int(new_value)))

    def search(self, backwards: bool, text: str | None = None) -> None:
        """Look for a new text from the bottom of the view, or without a text for the next match."""
        if text is not None:
            self.search_text = text
            self._match_offset = None
            self.refresh()
        if self.search_text:
            self._search_from(self._choose_search_start(backwards), backwards)
        self.post_message(self.Changed())

    def _choose_search_start(self, backwards: bool) -> int:
        if self._match_offset is None:
            return self._get_line_offset(self.scroll_offset.y + self.size.height)
        return self._match_offset if backwards else self._match_offset + 1

    def _search_from(self, offset: int, backwards: bool) -> None:
        source = self.source
        if source is None:
            return
        text = self.search_text
        shared = get_shared_state(self)

        def search() -> LogMatch:
            return shared.polling_client.jobs.search_log(*source, text, offset, backwards)

        def take(match: LogMatch) -> None:
            if (source, text) == (self.source, self.search_text):
                self._take_match(match, backwards)

        self.remark = "searching…"
        self.calls.start("search", search, take, self._fail)

    def _take_match(self, match: LogMatch, backwards: bool) -> None:
        if match.searched_to is not None:  # One call searches only a part of a large log.
            self._search_from(match.searched_to, backwards)
            return
        if match.at is None:
            self.remark = "no earlier match" if backwards else "no later match"
        else:
            self.remark = ""
            self._match_offset = match.at
            self.is_following = False
            self._load_around(match.at)
        self.post_message(self.Changed())

    def _has_match(self, row: int) -> bool:
        if self._match_offset is None:
            return False
        return self._line_offsets[row] <= self._match_offset < self._line_offsets[row + 1]

    def render_line(self, y: int) -> Strip:
        left = self.scroll_offset.x
        row = self.scroll_offset.y + y
        width = self.scrollable_content_region.width
        if row >= len(self.lines):
            return Strip.blank(width, self.rich_style)
        text = _draw_line(self.lines[row]).copy()
        if self.search_text:
            style = "reverse bold" if self._has_match(row) else "underline bold"
            text.highlight_words([self.search_text], style, case_sensitive=False)
        text.stylize_before(self.rich_style)
        return Strip(text.render(self.app.console)).crop_extend(left, left + width, self.rich_style)
