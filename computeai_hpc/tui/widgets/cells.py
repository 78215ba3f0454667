"""How text, states and numbers look. A state is always a sign and a word, never a colour alone."""

import time
from collections.abc import Sequence

from rich.style import Style
from rich.text import Text

from computeai_hpc.common.units import format_duration
from computeai_hpc.errors import printable

_STATES = {
    "PENDING": ("○", "warn"),
    "RUNNING": ("▶", "accent"),
    "COMPLETED": ("✓", "good"),
    "FAILED": ("✗", "bad"),
    "CANCELLED": ("-", "muted"),
    "STOPPED": ("■", "muted"),
    "UNKNOWN": ("?", "warn"),
}
_LEVELS = "▁▂▃▄▅▆"  # The highest stops short of the top, so that rows stay apart.


def plain(text: object, style: str = "") -> Text:
    """Return text in which neither markup nor escape sequences are obeyed."""
    return Text(printable(str(text)), style)


def make_click_style(action: str) -> Style:
    """Return a style that runs a Textual action when its text is clicked."""
    return Style(meta={"@click": action})


def format_age(moment: float) -> str:
    return format_duration(max(0, time.time() - moment))


def format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def make_state_cell(state: str) -> tuple[str, str]:
    """Return a job's state as text, and its tone."""
    sign, tone = _STATES[state]
    return f"{sign} {state.lower()}", tone


def draw_sparkline(values: Sequence[float]) -> str:
    # The values are halved so that the distance between two huge ones cannot overflow.
    halves = [value / 2 for value in values]
    low = min(halves, default=0)
    spread = max(halves, default=0) - low or 1
    return "".join(_LEVELS[int((half - low) / spread * 5.99)] for half in halves)


def draw_bar(share: float, width: int) -> str:
    filled_width = round(max(0, min(share, 1)) * width)
    return ("━" * filled_width).ljust(width, "┄")
