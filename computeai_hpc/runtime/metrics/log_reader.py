"""Read a log's metrics in blocks. Where there is too much to read, lines that repeat are thinned out."""

from collections import Counter
from collections.abc import Iterator

from computeai_hpc.runtime.metrics.lines import LineReader
from computeai_hpc.runtime.metrics.rows import MetricsRow

_LONGEST_LINE = 4000
_WORDS = (b"loss", b"epoch", b"step", b"iter", b"acc", b"val", b"test")
_RARE = 20  # Lines of one shape that come more often in a block are thinned to their last.
_MOST_LINES = 200


class LogReader:
    def __init__(self) -> None:
        self._lines = LineReader()
        self._rest = b""

    def feed(self, data: bytes, thin: bool = False) -> Iterator[MetricsRow]:
        """Yield the rows of the next bytes of the log. A last line with no end waits for the next call."""
        data = self._rest + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._rest = data[end:][:_LONGEST_LINE]
        lines = _thinned(data[:end]) if thin else data[:end].splitlines()
        for line in lines:
            row = self._lines.read(line[:_LONGEST_LINE].decode(errors="replace"))
            if row:
                yield row

    def finish(self) -> Iterator[MetricsRow]:
        """Yield the row of a last line that has no end."""
        return self.feed(b"\n")


def _thinned(block: bytes) -> list[bytes]:
    """Keep the rare lines, such as an epoch's summary, and the last line of every other shape."""
    lower = block.lower()
    words = [word for word in _WORDS if word in lower]
    if not words:
        return []
    lines = block.splitlines()
    # A line's shape is the line without its digits. No line may vanish, or the two lists would not match.
    shapes = lower.replace(b"\r\n", b"\n").replace(b"\r", b"\n").translate(None, b"0123456789").split(b"\n")
    room = _allot_lines(shapes, words)
    kept: list[bytes] = []
    for at in reversed(range(len(lines))):
        if not room or len(kept) == _MOST_LINES:
            break
        if shapes[at] in room:
            kept.append(lines[at])
            room[shapes[at]] -= 1
            if not room[shapes[at]]:
                del room[shapes[at]]
    return kept[::-1]


def _allot_lines(shapes: list[bytes], words: list[bytes]) -> dict[bytes, int]:
    """Return how many lines to keep of each shape that has one of these words."""
    room = {}
    for shape, count in Counter(shapes).items():
        if any(map(shape.__contains__, words)):
            room[shape] = 1 if count > _RARE else count
    return room
