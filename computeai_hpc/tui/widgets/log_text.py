"""One line of a log as it would look on a terminal, with nothing obeyed but its colours."""

from rich.text import Text

from computeai_hpc.common.terminal import colours_only

LONGEST = 2000


def draw(line: bytes) -> Text:
    """Return a line's text, cut to LONGEST bytes."""
    # A progress bar draws itself again after each carriage return.
    last = line.rstrip(b"\r").rpartition(b"\r")[2]
    drawn = Text.from_ansi(colours_only(last[:LONGEST].decode(errors="replace")), end="")
    drawn.expand_tabs(8)
    if len(last) > LONGEST:
        drawn.append(f" … {len(last) - LONGEST:,} more bytes", "dim")
    return drawn
