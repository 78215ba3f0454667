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

Cell = str | tuple[str, str | Style]  # text, or text with a tone or a style


class Column(NamedTuple):
    title: str
    width: int
    grows: int = 0  # its share of the room that is left over
    right: bool = False
    from_width: int = 0  # narrower tables leave it out


class Table(ScrollView, can_focus=True):
    COMPONENT_CLASSES: ClassVar[set[str]] = {
        f"table--{n}" for n in ("header", "cursor", "muted", "good", "bad", "warn", "accent")
    }
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", "Up", show=False),
        Binding("down,j", "move(1)", "Down", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home,g", "move(-9999999)", "First", show=False),
        Binding("end,G", "move(9999999)", "Last", show=False),
    ]

    class Moved(Message):
        pass

    class Opened(Message):
        """By a double click."""

    def __init__(
        self,
        columns: Sequence[Column],
        cells: Callable[[Any], Sequence[Cell]] = list,
        empty: str = "",
        id: str | None = None,
    ) -> None:
        super().__init__(id=id)
        self.columns, self.empty = columns, empty
        self.rows: Sequence[Any] = []
        self.cursor = 0
        self._cells = cells

    @property
    def current(self) -> Any:
        return self.rows[self.cursor] if self.rows else None

    def show(self, rows: Sequence[Any], cursor: int | None = None) -> None:
        self.rows, before = rows, self.cursor
        self.cursor = max(0, min(self.cursor if cursor is None else cursor, len(rows) - 1))
        self.virtual_size = Size(0, len(rows) + 1)
        if self.cursor != before:
            self.call_after_refresh(self._reveal)
        self.refresh()

    def _reveal(self) -> None:
        self.scroll_to_region(Region(0, self.cursor, 1, 2), animate=False, immediate=True, force=True)

    def action_move(self, by: int) -> None:
        before, self.cursor = self.cursor, max(0, min(self.cursor + by, len(self.rows) - 1))
        for row in (before, self.cursor):
            self.refresh_line(row + 1)
        self._reveal()
        self.post_message(self.Moved())

    def action_page(self, by: int) -> None:
        self.action_move(by * (self.size.height - 2))

    def on_click(self, event: events.Click) -> None:
        if event.y:
            self.action_move(event.y - 1 + self.scroll_offset.y - self.cursor)
            if event.chain == 2:
                self.post_message(self.Opened())

    def _tone(self, tone: str | Style) -> Style:
        if isinstance(tone, Style):
            return tone
        full = self.get_component_rich_style(f"table--{tone}")
        return Style(color=full.color, bold=full.bold)

    def render_line(self, y: int) -> Strip:
        width, index = self.scrollable_content_region.width, y - 1 + self.scroll_offset.y
        base, is_cursor = self.rich_style, y > 0 and index == self.cursor and self.can_focus
        cells: Sequence[Cell]
        if y == 0:
            cells = [(column.title, "header") for column in self.columns]
        elif index < len(self.rows):
            cells = self._cells(self.rows[index])
            base += Style(bgcolor=self.get_component_rich_style("table--cursor").bgcolor) if is_cursor else Style()
        else:
            text = f" {self.empty}" if y == 2 and not self.rows else ""
            return Strip([Segment(text, base + self._tone("muted"))]).adjust_cell_length(width, base)
        shown = [(column, cell) for column, cell in zip(self.columns, cells, strict=True) if width >= column.from_width]
        spare = max(0, width - 1 - sum(column.width + 1 for column, _ in shown))
        shares = sum(column.grows for column, _ in shown) or 1
        segments = [Segment("▌" if is_cursor else " ", base + self._tone("accent"))]  # seen without colour too
        for column, cell in shown:
            text, style = (cell, base) if isinstance(cell, str) else (cell[0], base + self._tone(cell[1]))
            room = column.width + spare * column.grows // shares
            text = printable(text[: 4 * room]).replace("\n", " ").replace("\t", " ")
            text = set_cell_size(text, room - 1) + "…" if cell_len(text) > room else text
            padding = " " * (room - cell_len(text))
            segments.append(Segment(f"{padding}{text} " if column.right else f"{text}{padding} ", style))
        return Strip(segments).adjust_cell_length(width, base)
