"""The journal of a folder that a laptop has sent.

It has the form of a manifest. An entry's digest is its kind, and its stamp is "STAMP ON THE LAPTOP|TIME HERE".
"""

import os
from pathlib import Path

from computeai_hpc.storage.snapshots.git import ORIGIN
from computeai_hpc.storage.versions import manifest
from computeai_hpc.storage.versions.manifest import ManifestEntry

JOURNAL = ".sent"


def is_as_sent(path: Path, entry: ManifestEntry) -> bool:
    """Return whether a path still exists and, if it is a file, has not been changed on this machine."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    if entry.digest != "file":
        return True
    time_on_arrival = entry.stamp.rpartition("|")[2]
    return status.st_size == entry.size and str(status.st_mtime_ns) == time_on_arrival


def holds_nothing_else(upload: Path) -> bool:
    """Return whether every file of an upload is as the laptop sent it, so that deleting the upload loses nothing."""
    entries = {entry.path: entry for entry in manifest.read(upload / JOURNAL)}
    for top, _, names in os.walk(upload):
        for name in names:
            if name in (JOURNAL, ORIGIN) or name.endswith((".part", ".pyc")):
                continue
            path = Path(top, name)
            # The journal's paths are relative to the one folder that the upload holds.
            entry = entries.get("/".join(path.relative_to(upload).parts[1:]))
            if entry is None or not is_as_sent(path, entry):
                return False
    return True
