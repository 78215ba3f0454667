"""Remember what a script looked for before it began to train.

A script that looked for a file, and later saves it, will find it after a restart and resume by itself.
"""

from __future__ import annotations

import functools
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


@functools.lru_cache(maxsize=None)
def _resolve() -> tuple[list[str], list[str], list[str]]:
    """Return the real paths of the files, patterns and folders. Nothing is added to those after the first save."""
    return _real(_files), _real(_patterns), _real(_folders)


def sought(path: str) -> str | None:
    """Return "file" if the script looked for this very checkpoint, and "folder" if it looked in its folder."""
    from fnmatch import fnmatchcase

    files, patterns, folders = _resolve()
    matching = [pattern for pattern in patterns if fnmatchcase(path, pattern)]
    # A pattern that ends in * asks for whatever the folder holds.
    is_named = path in files or any(not pattern.endswith("*") for pattern in matching)
    if is_named and "." in os.path.basename(path):
        return "file"
    if is_named or matching or os.path.dirname(path) in folders or _is_below_a_tracker(path, files):
        return "folder"
    return None


def _is_below_a_tracker(path: str, files: list[str]) -> bool:
    """Return whether the script looked for a file such as `latest` in a folder above this path."""
    trackers = [file for file in files if any(word in os.path.basename(file) for word in _TRACKER_WORDS)]
    return any(path.startswith(os.path.dirname(tracker) + "/") for tracker in trackers)
