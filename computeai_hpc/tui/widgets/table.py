"""A table that draws only the rows in view, since Textual's own takes seconds to fill with ten thousand."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from computeai_hpc.errors import printable

Cell = str | tuple[str, str | Style]  # A cell is text, or text with a tone or a style.
_TONES = ("header", "cursor", "muted", "good", "bad", "warn", "accent")  # app.tcss gives each its colour.


class Column(NamedTuple):
    title: str
    width: int
    grows: int = 0  # This is the column's share of the room that is left over.
    right: bool = False
    from_width: int = 0  # Narrower tables leave the column out.


class Table(ScrollView, can_focus=True):
    """Rows of any type under a fixed header. `make_cells` turns a row into its cells when the row comes into view."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {f"table--{tone}" for tone in _TONES}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", "Up", show=False),
        Binding("down,j", "move(1)", "Down", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home,g", "move(-9999999)", "First", show=False),
        Binding("end,G", "move(9999999)", "Last", show=False),
    ]

    class Moved(Message):
        """The user has moved the cursor."""

    class Opened(Message):
        """The user has double-clicked a row."""

    def __init__(
        self,
        columns: Sequence[Column],
        make_cells: Callable[[Any], Sequence[Cell]] = list,
        empty_text: str = "",
        id: str | None = None,
    ) -> None:
        super().__init__(id=id)
        self.columns = columns
        self.empty_text = empty_text
        self.rows: Sequence[Any] = []
        self.cursor = 0
        self._make_cells = make_cells

    @property
    def current(self) -> Any:
        """Return the row under the cursor, or None if there are no rows."""
        return self.rows[self.cursor] if self.rows else None

    def show(self, rows: Sequence[Any], cursor: int | None = None) -> None:
        """Replace the rows. Without a `cursor`, the cursor stays where it is."""
        before = self.cursor
        self.rows = rows
        self._put_cursor(before if cursor is None else cursor)
        self.virtual_size = Size(0, len(rows) + 1)
        if self.cursor != before:
            self.call_after_refresh(self._scroll_to_cursor)
        self.refresh()

    def _put_cursor(self, index: int) -> None:
        self.cursor = max(0, min(index, len(self.rows) - 1))

    def _scroll_to_cursor(self) -> None:
        self.scroll_to_region(Region(0, self.cursor, 1, 2), animate=False, immediate=True, force=True)

    def action_move(self, by: int) -> None:
        before = self.cursor
        self._put_cursor(before + by)
        for index in (before, self.cursor):
            self.refresh_line(index + 1)
        self._scroll_to_cursor()
        self.post_message(self.Moved())

    def action_page(self, by: int) -> None:
        self.action_move(by * (self.size.height - 2))

    def on_click(self, event: events.Click) -> None:
        if event.y == 0:  # This is the header.
            return
        clicked = event.y - 1 + self.scroll_offset.y
        self.action_move(clicked - self.cursor)
        if event.chain == 2:
            self.post_message(self.Opened())

    def _resolve_tone(self, tone: str | Style) -> Style:
        if isinstance(tone, Style):
            return tone
        full = self.get_component_rich_style(f"table--{tone}")
        return Style(color=full.color, bold=full.bold)

    def render_line(self, y: int) -> Strip:
        if y == 0:
            return self._render_cells([(column.title, "header") for column in self.columns], has_cursor=False)
        index = y - 1 + self.scroll_offset.y
        if index < len(self.rows):
            has_cursor = index == self.cursor and self.can_focus
            return self._render_cells(self._make_cells(self.rows[index]), has_cursor)
        text = f" {self.empty_text}" if y == 2 and not self.rows else ""
        strip = Strip([Segment(text, self.rich_style + self._resolve_tone("muted"))])
        return strip.adjust_cell_length(self.scrollable_content_region.width, self.rich_style)

    def _render_cells(self, cells: Sequence[Cell], has_cursor: bool) -> Strip:
        width = self.scrollable_content_region.width
        base = self.rich_style
        margin = " "
        if has_cursor:
            base += Style(bgcolor=self.get_component_rich_style("table--cursor").bgcolor)
            margin = "▌"  # This shows the cursor where there is no colour.
        visible = [pair for pair in zip(self.columns, cells, strict=True) if width >= pair[0].from_width]
        widths = _share_width([column for column, _ in visible], width - len(margin))
        segments = [Segment(margin, base + self._resolve_tone("accent"))]
        for (column, cell), cell_width in zip(visible, widths, strict=True):
            if isinstance(cell, str):
                segments.append(Segment(_fit(cell, cell_width, column.right), base))
            else:
                text, tone = cell
                segments.append(Segment(_fit(text, cell_width, column.right), base + self._resolve_tone(tone)))
        return Strip(segments).adjust_cell_length(width, base)


def _share_width(columns: list[Column], width: int) -> list[int]:
    """Return each column's width, with the room that is left over shared among the columns that grow."""
    spare = max(0, width - sum(column.width + 1 for column in columns))
    shares = sum(column.grows for column in columns) or 1
    return [column.width + spare * column.grows // shares for column in columns]


def _fit(text: str, width: int, aligns_right: bool) -> str:
    """Return text that is cut or padded to a width, and followed by one space."""
    # A very long text is cut roughly first, since making it printable is slow.
    text = printable(text[: 4 * width]).replace("\n", " ").replace("\t", " ")
    if cell_len(text) > width:
        text = set_cell_size(text, width - 1) + "…"
    padding = " " * (width - cell_len(text))
    return f"{padding}{text} " if aligns_right else f"{text}{padding} "
