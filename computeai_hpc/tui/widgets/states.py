"""How states and numbers look. A state is always a sign and a word, never a colour alone."""

from collections.abc import Sequence

_STATES = {
    "PENDING": ("○", "warn"),
    "RUNNING": ("▶", "accent"),
    "COMPLETED": ("✓", "good"),
    "FAILED": ("✗", "bad"),
    "CANCELLED": ("-", "muted"),
    "UNKNOWN": ("?", "warn"),
}
_LEVELS = "▁▂▃▄▅▆"  # short of the top, so that rows stay apart


def state_cell(state: str) -> tuple[str, str]:
    sign, tone = _STATES[state]
    return f"{sign} {state.lower()}", tone


def sparkline(values: Sequence[float]) -> str:
    low, high = min(values, default=0), max(values, default=0)
    return "".join(_LEVELS[int((value / 2 - low / 2) / (high / 2 - low / 2 or 1) * 5.99)] for value in values)


def bar(share: float, width: int) -> str:
    filled = round(max(0, min(share, 1)) * width)
    return "━" * filled + "┄" * (width - filled)


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"
