"""Make a job's output safe for a terminal: the colours stay, and no other escape sequence does."""

import codecs
import re

from computeai_hpc.errors import printable

_COLOUR_OR_RETURN = re.compile(r"(\x1b\[[0-9;]{0,40}m|\r)")
_OTHER_ESCAPES = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-ln-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[()][0-~])|[\x07\x08]"
)
_UNFINISHED_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,40})?\Z")


def colours_only(text: str) -> str:
    """Drop other escape sequences, and spell out control characters. Progress bars keep their carriage returns."""
    pieces = _COLOUR_OR_RETURN.split(_OTHER_ESCAPES.sub("", text))
    pieces[::2] = map(printable, pieces[::2])  # The pieces between these are the colours and carriage returns.
    return "".join(pieces)


class ColourFilter:
    """Applies `colours_only` to a log that comes in pieces, which may end inside a character or a colour."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, data: bytes) -> str:
        """Return the text that is ready to print, and hold back an unfinished escape sequence."""
        text = self._held + self._decoder.decode(data)
        unfinished = _UNFINISHED_ESCAPE.search(text)
        self._held = unfinished[0] if unfinished else ""
        return colours_only(text.removesuffix(self._held))
