"""Read logs by offset, since a shared file system sends no notice of changes."""

from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.spec.units import plural
from computeai_hpc.workspace.history import History

_PIECE = 2**20


class LogPiece(msgspec.Struct, frozen=True):
    data: bytes  # not text: a piece may end inside a character
    offset: int  # where the next one starts


def read(history: History, attempt: int, rank: int, offset: int) -> LogPiece:
    found = next((known for known in history.attempts if known.number == attempt), None)
    if found is None:
        had = f"It has had {plural(len(history.attempts), 'attempt')}."
        raise InputError(f"{history.name} has no attempt {attempt}", had, "leave out --attempt")
    ranks = max(known.started.ranks for known in history.attempts)
    if rank >= ranks:
        raise InputError(f"{history.name} has no rank {rank}", f"It has {plural(ranks, 'rank')}, from 0.", "--rank 0")
    path, start, most = found.folder.log(rank), 0, _PIECE
    if found.started.stdout:  # a wrapped script's attempts follow each other in a file of its own choosing
        path, start = Path(found.started.stdout), found.started.stdout_start
        later = (other.started for other in history.attempts if other.number > attempt)
        end = next(
            (other.stdout_start for other in later if other.stdout == str(path) and other.stdout_start >= start), None
        )
        most = _PIECE if end is None else min(_PIECE, end - start - offset)
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(start + offset)
        data = file.read(max(0, most))
        return LogPiece(data, offset + len(data))
    return LogPiece(b"", offset)
