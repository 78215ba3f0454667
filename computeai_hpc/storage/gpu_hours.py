"""The summaries of GPU use that jobs leave in their project's folder: computeai/usage/USER/MONTH@HOST.jsonl.

Every member can write in computeai/. So no link is followed there, and a summary counts only if its user alone can
have written it.
Appending is safe within one host, which is why each host has a file of its own.
"""

import errno
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import msgspec

from computeai_hpc.common import log

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_FOR_MEMBERS = 0o2770
_OWN_FOLDER = 0o2750
_OWN_FILE = 0o640
_MOST_BYTES = 2**27  # So much is read of one user's files, which is over a million summaries.
# A pipe in a file's place must not hold up its reader or its writer.
_CAREFULLY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class GpuSummary(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One line: how a Slurm job used its GPUs during a stretch of time."""

    slurm_id: str
    since: _Amount
    until: _Amount
    gpus: Annotated[int, msgspec.Meta(ge=1, le=10**7)]
    measured: _Amount  # These two are seconds, summed over the GPUs.
    idle: _Amount


_LINES = msgspec.json.Decoder(GpuSummary)


def name_month(moment: float) -> str:
    """Return the month whose files hold the summaries that end at this time."""
    return time.strftime("%Y-%m", time.gmtime(moment))


def append(project_folder: Path, user: str, summary: GpuSummary) -> None:
    """Add a summary of this process's own user. Raises OSError if the project's folder cannot take it."""
    with ExitStack() as stack:
        folder = _open(stack, str(project_folder), os.O_DIRECTORY)
        for name, mode in (("computeai", _FOR_MEMBERS), ("usage", _FOR_MEMBERS), (user, _OWN_FOLDER)):
            folder = _make_folder(stack, folder, name, mode)
        _require_owner(folder, os.getuid())
        name = f"{name_month(summary.until)}@{os.uname().nodename}.jsonl"
        file = _open(stack, name, os.O_WRONLY | os.O_APPEND | os.O_CREAT | _CAREFULLY, folder)
        os.fchmod(file, _OWN_FILE)
        # A line begins with its newline, so that one that a full disk has torn does not spoil the next.
        os.write(file, b"\n" + msgspec.json.encode(summary))


def read(project_folder: Path, user: str, uid: int, first_month: str, last_month: str) -> Iterator[GpuSummary]:
    """Yield a user's summaries of these months. Whatever is damaged, or is not that user's own, is passed over."""
    with ExitStack() as stack, log.on_error("cannot read a user's summaries", OSError), suppress(FileNotFoundError):
        folder = _open(stack, str(project_folder / "computeai" / "usage" / user), os.O_DIRECTORY | _CAREFULLY)
        _require_owner(folder, uid)
        bytes_left = _MOST_BYTES
        for name in sorted(os.listdir(folder), reverse=True):
            if first_month <= name.partition("@")[0] <= last_month:
                data = _read_file(folder, name, uid, bytes_left)
                bytes_left -= len(data)
                yield from _decode(data)


def _read_file(folder: int, name: str, uid: int, most: int) -> bytes:
    with ExitStack() as stack, log.on_error("cannot read a file of summaries", OSError):
        descriptor = _open(stack, name, _CAREFULLY, folder)
        _require_owner(descriptor, uid)
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISREG(mode) and not mode & (stat.S_IWGRP | stat.S_IWOTH):
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(min(most, os.fstat(descriptor).st_size))
    return b""


def _decode(data: bytes) -> Iterator[GpuSummary]:
    for line in re.finditer(rb"\{.*", data):
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):  # Its hours count as unmeasured.
            yield _LINES.decode(line[0])


def _open(stack: ExitStack, name: str, flags: int, parent: int | None = None) -> int:
    descriptor = os.open(name, flags, _OWN_FILE, dir_fd=parent)
    stack.callback(os.close, descriptor)
    return descriptor


def _make_folder(stack: ExitStack, parent: int, name: str, mode: int) -> int:
    """Open a folder. A missing one is made, for the group of its parent."""
    flags = os.O_DIRECTORY | _CAREFULLY
    try:
        os.mkdir(name, 0o700, dir_fd=parent)
    except FileExistsError:
        return _open(stack, name, flags, parent)
    folder = _open(stack, name, flags, parent)
    with suppress(PermissionError):  # The user is not in that group.
        os.fchown(folder, -1, os.fstat(parent).st_gid)
    os.fchmod(folder, mode)
    return folder


def _require_owner(descriptor: int, uid: int) -> None:
    if os.fstat(descriptor).st_uid != uid:
        raise PermissionError(errno.EPERM, "it belongs to another user")
