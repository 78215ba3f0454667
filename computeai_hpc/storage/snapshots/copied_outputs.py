"""The record that `get` keeps in a folder, which tells the files that it has copied from the user's own."""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.common import files
from computeai_hpc.storage.snapshots.file_kinds import CLUTTER, GET_RECORD


class CopyRecord(NamedTuple):
    """A line of the folder's record. Paths are bytes, since a name need not be text."""

    path: bytes
    job_id: str
    source: bytes
    size: int
    source_modified_ns: int
    modified_ns: int


def _read_own_record(folder: Path) -> dict[str, CopyRecord]:
    if not (folder / GET_RECORD).is_file():
        return {}
    lines = files.each_line(folder / GET_RECORD, msgspec.json.Decoder(CopyRecord))
    return {os.fsdecode(line.path): line for line in lines}


def read_record(folder: Path) -> dict[str, CopyRecord]:
    """Return what was copied into a folder, by path. A task's folder may have come with its whole sweep."""
    prefix = f"{folder.name}/"
    above = _read_own_record(folder.parent)
    with_sweep = {path.removeprefix(prefix): line for path, line in above.items() if path.startswith(prefix)}
    return with_sweep | _read_own_record(folder)


def holds_only_copies(folder: Path) -> bool:
    """Return whether `get` has copied every file in a folder, so that none is the user's own."""
    copied: set[str] = set()
    for top, subfolders, names in os.walk(folder):
        subfolders[:] = set(subfolders) - CLUTTER
        copied.update(f"{top}/{path}" for path in _read_own_record(Path(top)))
        visible = (name for name in names if not name.startswith("."))
        if any(f"{top}/{name}" not in copied for name in visible):
            return False
    return True
