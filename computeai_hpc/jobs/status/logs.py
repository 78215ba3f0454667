"""Read logs by offset, since a shared file system sends no notice of changes."""

import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.common import files
from computeai_hpc.common.units import plural
from computeai_hpc.errors import InputError
from computeai_hpc.storage.workspace.history import TaskRecords

PIECE = 2**20
_SEARCH_STEP = 64 * PIECE


class LogPiece(msgspec.Struct, frozen=True):
    data: bytes  # not text: a piece may end inside a character
    offset: int  # where the next one starts
    size: int  # of the whole log, so far


class LogMatch(msgspec.Struct, frozen=True):
    at: int | None
    searched_to: int | None  # where to go on from, if it is neither found nor at the log's end


class Log(NamedTuple):
    path: Path
    start: int = 0
    end: int | None = None

    def read(self, offset: int, most: int = PIECE) -> LogPiece:
        """A negative offset counts from the end."""
        # Opening a pipe or a terminal, which a job may name as its output, would never return.
        with suppress(FileNotFoundError):
            if stat.S_ISREG((found := files.status_of(self.path)).st_mode):
                size = max(0, min(found.st_size, self.end or found.st_size) - self.start)
                offset = max(0, size + offset) if offset < 0 else offset
                with self.path.open("rb") as file:
                    file.seek(self.start + offset)
                    data = file.read(max(0, min(most, size - offset)))
                return LogPiece(data, offset + len(data), size)
        return LogPiece(b"", max(0, offset), 0)

    def search(self, text: str, offset: int, backwards: bool) -> LogMatch:
        """Ignoring case, and a stretch at a time, so that a search of gigabytes can be given up."""
        needle = text.encode().lower()
        for _ in range(_SEARCH_STEP // PIECE):
            first = max(0, offset - PIECE) if backwards else offset
            piece = self.read(first, (offset - first if backwards else PIECE) + len(needle) - 1)
            haystack = piece.data.lower()
            if (at := haystack.rfind(needle) if backwards else haystack.find(needle)) >= 0:
                return LogMatch(first + at, None)
            offset = first if backwards else offset + PIECE
            if not 0 < offset < piece.size:
                return LogMatch(None, None)
        return LogMatch(None, offset)


def open_log(history: TaskRecords, attempt: int, rank: int) -> Log:
    found = next((known for known in history.attempts if known.number == attempt), None)
    if found is None:
        had = f"It has had {plural(len(history.attempts), 'attempt')}."
        raise InputError(f"{history.name} has no attempt {attempt}", had, "leave out --attempt")
    ranks = max(known.started.ranks for known in history.attempts)
    if rank >= ranks:
        raise InputError(f"{history.name} has no rank {rank}", f"It has {plural(ranks, 'rank')}, from 0.", "--rank 0")
    own = found.started
    if own.stdout is None:
        return Log(found.folder.log(rank))
    return Log(Path(own.stdout), own.stdout_start, found.stdout_end)
