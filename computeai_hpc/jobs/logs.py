"""Read logs by offset, since a shared file system sends no notice of changes."""

from contextlib import suppress

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.spec.units import plural
from computeai_hpc.workspace.history import History
from computeai_hpc.workspace.layout import JobFolder

_PIECE = 2**20


class LogPiece(msgspec.Struct, frozen=True):
    data: bytes  # not text: a piece may end inside a character
    offset: int  # where the next one starts


def read(job: JobFolder, attempt: int, rank: int, offset: int) -> LogPiece:
    with suppress(FileNotFoundError), job.task().attempt(attempt).log(rank).open("rb") as file:
        file.seek(offset)
        return LogPiece(file.read(_PIECE), file.tell())
    history = History(job)
    numbers = [known.number for known in history.attempts]
    if attempt not in numbers:
        had = f"It has had {plural(len(numbers), 'attempt')}."
        raise InputError(f"{history.job.name} has no attempt {attempt}", had, "leave out --attempt")
    ranks = max(known.started.ranks for known in history.attempts)
    if rank >= ranks:
        raise InputError(
            f"{history.job.name} has no rank {rank}", f"It has {plural(ranks, 'rank')}, from 0.", "--rank 0"
        )
    return LogPiece(b"", offset)
