"""Remember what a script looked for before it began to train.

A script that looked for a file, and later saves it, will find it after a restart and resume by itself.
"""

from __future__ import annotations

import os
import sys
from collections import deque
from contextlib import suppress

from .rounds import ROUNDS

_MOST = 2000
_TRACKER_WORDS = ("last", "latest", "resume")

_files: deque[str] = deque(maxlen=_MOST)
_patterns: deque[str] = deque(maxlen=_MOST)
_folders: deque[str] = deque(maxlen=_MOST)


def _remember(found: deque[str], path: object) -> None:
    if ROUNDS.steps or ROUNDS.has_saved or not isinstance(path, (str, os.PathLike)):
        return
    with suppress(OSError, TypeError):  # The working folder may be gone.
        name = os.fsdecode(path)
        if "-packages/" not in name:
            found.append(os.path.abspath(name))


def note_file(path: object) -> None:
    _remember(_files, path)


def note_pattern(pattern: object) -> None:
    _remember(_patterns, pattern)


def note_listing(folder: object) -> None:
    # Python lists the folders of its own search path.
    if folder not in sys.path and folder != ".":
        _remember(_folders, folder)


def _real(paths: deque[str]) -> list[str]:
    return [os.path.realpath(path) for path in set(paths)]


_resolved: list[list[str]] = []


def sought(path: str) -> str | None:
    """Return "file" if the script looked for this very checkpoint, and "folder" if it looked in its folder."""
    from fnmatch import fnmatchcase

    if not _resolved:
        _resolved.extend([_real(_files), _real(_patterns), _real(_folders)])
    files, patterns, folders = _resolved
    is_file = "." in os.path.basename(path)
    if is_file and (path in files or any(fnmatchcase(path, pattern) for pattern in patterns if pattern[-1] != "*")):
        return "file"
    folder = os.path.dirname(path)
    if path in files or folder in folders or any(fnmatchcase(path, pattern) for pattern in patterns):
        return "folder"
    trackers = [file for file in files if any(word in os.path.basename(file) for word in _TRACKER_WORDS)]
    return "folder" if any(path.startswith(os.path.dirname(tracker) + "/") for tracker in trackers) else None
