"""A shard's answers, as JSON lines that are only ever appended to.

Each attempt writes a file of its own, whose name has the number of its first row. So a line's place says which row it
answers, and an attempt that lives on beside its successor, on a node that is cut off, can harm nothing.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from computeai_hpc.common import files

_GOOD_ENDING = b',"error":null}\n'


def is_bad(line: bytes) -> bool:
    """Return whether a line records a bad row. The error is a line's last field."""
    return not line.endswith(_GOOD_ENDING)


def _list_parts(folder: Path, shard: int) -> list[tuple[int, Path]]:
    found = (re.fullmatch(rf"{shard}-(\d+)-\w+\.jsonl", name) for name in files.names_in(folder))
    return sorted((int(match[1]), folder / match[0]) for match in found if match)


def _read_whole_lines(path: Path) -> Iterator[bytes]:
    with files.opened(path) as file:
        for line in file:
            # A kill tears the last line, and a node that dies may leave zeros where it had not yet written.
            if not line.endswith(b"\n") or b"\0" in line:
                return
            yield line


def read(folder: Path, shard: int) -> Iterator[bytes]:
    """Yield one line for each of the shard's rows, up to the first row that has none."""
    wanted = 0
    for first, path in _list_parts(folder, shard):
        if first > wanted:
            return
        for row, line in enumerate(_read_whole_lines(path), first):
            if row == wanted:
                wanted += 1
                yield line


def begin(folder: Path, shard: int, first: int) -> BinaryIO:
    """Open a new file for the shard's answers from this row on."""
    return (folder / f"{shard}-{first}-{os.urandom(4).hex()}.jsonl").open("xb")


def delete_all(folder: Path) -> None:
    """Delete the answers of every shard, once a version holds them."""
    for name in files.names_in(folder):
        if name.endswith(".jsonl"):
            (folder / name).unlink(missing_ok=True)
