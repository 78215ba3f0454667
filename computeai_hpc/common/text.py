"""Text to and from people: paths as typed, and lines in columns."""

import os
import re
from collections.abc import Collection, Sequence

from computeai_hpc.errors import InputError, printable


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][\w+]*://", text) is not None


def resolve_path(text: str, folder: str) -> str:
    """Return the full path of what a user typed in a folder. A URL stays as it is."""
    if not text:
        raise InputError("a path is empty", "If it comes from a shell variable, that may be unset.")
    if is_url(text):
        return text
    return os.path.abspath(os.path.join(folder, os.path.expanduser(text)))


def model_source(typed: str, folder: str, models: Collection[str], jobs: Collection[str]) -> str:
    """Return a model's name as it is, and a path in full. A model or a job wins over a file of the same name."""
    first, slash, rest = typed.partition("/")
    is_model = typed.partition("@")[0] in models
    is_job_or_task = first in jobs and (not slash or rest.partition("@")[0].isdecimal())
    if is_model or is_job_or_task:
        return typed
    if os.path.lexists(os.path.join(folder, typed)):
        return resolve_path(typed, folder)
    is_hub_name = re.fullmatch(r"\w[\w-]*/[\w.-]+", typed) and not os.path.lexists(os.path.join(folder, first))
    if slash and not is_hub_name:
        return resolve_path(typed, folder)
    return typed


def indented(text: str, by: int = 4) -> str:
    margin = "".ljust(by)
    return "\n".join(margin + line for line in text.splitlines())


def labelled(fields: Sequence[tuple[str, object]]) -> list[str]:
    """Return a line for each field that has a value, with the values in one column."""
    width = max(len(label) for label, _ in fields) + 2
    lines = []
    for label, value in fields:
        if value:
            text = indented(str(value), width + 2).lstrip()
            lines.append(f"  {label.ljust(width)}{text}")
    return lines


def aligned(rows: Sequence[Sequence[object]]) -> list[str]:
    """Return the rows as lines in columns. No line is cut or wrapped, so that names can be copied and searched for."""
    columns = [_pad_column(column) for column in zip(*rows, strict=True)]
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def _pad_column(values: Sequence[object]) -> list[str]:
    """Return the values as printable text, each as wide on a terminal as the widest."""
    cells = ["-" if value is None else str(value) for value in values]
    all_text = "".join(cells)
    if all_text.isascii() and all_text.isprintable():  # This short cut saves seconds on a list of 100,000 jobs.
        width = max(map(len, cells))
        return [cell.ljust(width) for cell in cells]
    from rich.cells import cell_len

    cells = [printable(cell).replace("\n", " ") for cell in cells]
    width = max(map(cell_len, cells))
    return [cell + " " * (width - cell_len(cell)) for cell in cells]
