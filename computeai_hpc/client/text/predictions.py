"""The answers of a model that takes pictures, sounds or texts, as people read them."""

from collections.abc import Iterator, Sequence
from typing import Any

_LONGEST_TEXT = 70
_SHOWN_VALUES = 4


def shorten(text: str) -> str:
    """Return a text on one line. A file's name stays whole, and it has no spaces as a rule."""
    line = " ".join(text.split())
    if len(line) <= _LONGEST_TEXT or " " not in line:
        return line
    return f"{line[: _LONGEST_TEXT // 2]}…{line[-_LONGEST_TEXT // 2 :]}"


def _describe_row(row: dict[str, Any]) -> Iterator[str]:
    if "labels" in row and "scores" in row:
        yield from (f"{score:7.4f}  {label}" for label, score in zip(row["labels"], row["scores"], strict=True))
    elif "embedding" in row:
        first = " ".join(f"{value:.4f}" for value in row["embedding"][:_SHOWN_VALUES])
        yield f"{len(row['embedding']):,} values: {first} …"
    else:
        yield from (" ".join(map(str, values)) for values in row.values())


def format_answers(sources: Sequence[str], outputs: dict[str, Any]) -> str:
    """Return each input's file or text, and below it the model's answer."""
    lines = []
    for place, source in enumerate(sources):
        row = {name: array[place : place + 1].ravel().tolist() for name, array in outputs.items()}
        lines.append(shorten(source))
        lines += (f"  {line}" for line in _describe_row(row))
    return "\n".join(lines)
