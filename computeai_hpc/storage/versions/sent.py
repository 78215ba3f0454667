"""The journal of a folder that a laptop has sent: each entry's kind, and its stamp there and its time here."""

import os
from contextlib import suppress
from pathlib import Path

from computeai_hpc.storage.snapshots.git import ORIGIN
from computeai_hpc.storage.versions import manifest
from computeai_hpc.storage.versions.manifest import ManifestEntry

JOURNAL = ".sent"


def is_as_sent(path: Path, entry: ManifestEntry) -> bool:
    with suppress(OSError):
        status = os.lstat(path)
        return entry.digest != "file" or (status.st_size, str(status.st_mtime_ns)) == (
            entry.size,
            entry.stamp.rpartition("|")[2],
        )
    return False


def holds_nothing_else(place: Path) -> bool:
    known = {entry.path: entry for entry in manifest.read(place / JOURNAL)}
    for top, _, names in os.walk(place):
        for path in (
            Path(top, name) for name in names if name not in (JOURNAL, ORIGIN) and not name.endswith((".part", ".pyc"))
        ):
            if not ((entry := known.get("/".join(path.relative_to(place).parts[1:]))) and is_as_sent(path, entry)):
                return False
    return True
