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

_PIECE_SIZE = 2**20
_PIECES_PER_SEARCH = 64


class LogPiece(msgspec.Struct, frozen=True):
    data: bytes  # It is not text, because a piece may end inside a character.
    offset: int  # Where the next piece starts.
    size: int  # The size of the whole log so far.


class LogMatch(msgspec.Struct, frozen=True):
    at: int | None
    searched_to: int | None  # Where to go on from, if the search has neither found the text nor reached the end.


class Log(NamedTuple):
    """A log file, or the part of one that belongs to an attempt."""

    path: Path
    start: int = 0
    end: int | None = None

    def read(self, offset: int, most: int = _PIECE_SIZE) -> LogPiece:
        """Read up to `most` bytes. A negative offset counts from the end, and a missing log is empty."""
        with suppress(FileNotFoundError):
            status = files.stat_afresh(self.path)
            # A job may name a pipe or a terminal as its output, and opening that would never return.
            if stat.S_ISREG(status.st_mode):
                return self._read_file(status.st_size, offset, most)
        return LogPiece(b"", max(0, offset), 0)

    def _read_file(self, file_size: int, offset: int, most: int) -> LogPiece:
        end = min(file_size, self.end or file_size)
        size = max(0, end - self.start)
        if offset < 0:
            offset = max(0, size + offset)
        with self.path.open("rb") as file:
            file.seek(self.start + offset)
            data = file.read(max(0, min(most, size - offset)))
        return LogPiece(data, offset + len(data), size)

    def search(self, text: str, offset: int, backwards: bool) -> LogMatch:
        """Search for text, ignoring case. One call covers 64 MB, so that a search of gigabytes can be given up."""
        needle = text.encode().lower()
        overlap = len(needle) - 1  # A match may cross the border between two pieces.
        for _ in range(_PIECES_PER_SEARCH):
            if backwards:
                start = max(0, offset - _PIECE_SIZE)
                piece = self.read(start, offset - start + overlap)
                position = piece.data.lower().rfind(needle)
                offset = start
            else:
                start = offset
                piece = self.read(start, _PIECE_SIZE + overlap)
                position = piece.data.lower().find(needle)
                offset += _PIECE_SIZE
            if position >= 0:
                return LogMatch(at=start + position, searched_to=None)
            if not 0 < offset < piece.size:
                return LogMatch(at=None, searched_to=None)
        return LogMatch(at=None, searched_to=offset)


def open_log(task: TaskRecords, attempt: int, rank: int) -> Log:
    """Return the log of one rank in one attempt. Raises InputError if the task has no such attempt or rank."""
    records = next((known for known in task.attempts if known.number == attempt), None)
    if records is None:
        detail = f"It has had {plural(len(task.attempts), 'attempt')}."
        raise InputError(f"{task.name} has no attempt {attempt}", detail, "leave out --attempt")
    ranks = max(known.started.ranks for known in task.attempts)
    if rank >= ranks:
        raise InputError(f"{task.name} has no rank {rank}", f"It has {plural(ranks, 'rank')}, from 0.", "--rank 0")
    started = records.started
    if started.stdout is None:
        return Log(records.folder.log(rank))
    return Log(Path(started.stdout), started.stdout_start, records.stdout_end)
