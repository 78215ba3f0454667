"""Summaries of ended jobs, so that a long history opens at once. It may be deleted at any time.

It lives on the login host's own disk, since SQLite's locks are unreliable on shared file systems.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from computeai_hpc import __version__
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.workspace.layout import Workspace, make_private

_SCHEMA = "create table if not exists jobs (id text primary key, stamp integer, summary blob)"
DAMAGE = (sqlite3.DatabaseError, msgspec.DecodeError, TypeError, UnicodeError)


def _connect(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=10)
    database.execute("pragma synchronous = off")
    database.execute(_SCHEMA)
    return database


def _path(workspace: Workspace, environ: Mapping[str, str]) -> Path:
    """Named by the version too, so that it never needs a migration."""
    folder = Path(environ.get("XDG_RUNTIME_DIR") or "/tmp", f"computeai-{os.getuid()}")
    return folder / f"{hashlib.sha256(os.fsencode(f'{workspace.root} {__version__}')).hexdigest()[:16]}.db"


def discard(workspace: Workspace, environ: Mapping[str, str]) -> None:
    _path(workspace, environ).unlink(missing_ok=True)


@contextmanager
def opened(workspace: Workspace, environ: Mapping[str, str]) -> Iterator[sqlite3.Connection]:
    folder = (path := _path(workspace, environ)).parent
    try:
        if folder.is_symlink():  # another user's doing, in /tmp
            raise ComputeAIError(f"{folder} is a link")
        make_private(folder)
        database = _connect(path)
    except (OSError, ComputeAIError):
        database = _connect(":memory:")
    with closing(database), database:
        yield database
