"""One line of a log as it would look on a terminal, with nothing obeyed but its colours."""

import re

from rich.text import Text

from computeai_hpc.errors import printable

LONGEST = 2000
_COLOUR = re.compile(r"(\x1b\[[0-9;]{0,40}m)")
_OTHER_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-ln-~]|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)?|[()][0-~])|[\x07\x08]")


def draw(line: bytes) -> Text:
    # A progress bar draws itself again after each carriage return.
    last = line.rstrip(b"\r").rpartition(b"\r")[2]
    text = _OTHER_ESCAPES.sub("", last[:LONGEST].decode(errors="replace"))
    pieces = (piece if at % 2 else printable(piece) for at, piece in enumerate(_COLOUR.split(text)))
    drawn = Text.from_ansi("".join(pieces), end="")
    drawn.expand_tabs(8)
    return drawn.append(f" … {len(last) - LONGEST:,} more bytes", "dim") if len(last) > LONGEST else drawn
