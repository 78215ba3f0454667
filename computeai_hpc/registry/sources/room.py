"""Refuse a large download before it begins, if the disk or the user's quota has no room for it."""

import ctypes
import errno
import os
import sys
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import InputError

_FIX = 'computeai clean; or scratch = "/a/larger/disk" in ~/.config/computeai/config.toml'


def check(folder: Path, what: str, size: int, file_count: int) -> None:
    """Raise InputError unless `folder` can take `size` more bytes in `file_count` more files."""
    title = f"{what} does not fit in the free space"
    status = os.statvfs(folder)
    free = status.f_bavail * status.f_frsize
    if size > free:
        raise InputError(title, f"It needs about {format_size(size)}, and {folder} has {format_size(free)} free.", _FIX)
    # A file system that has no limit on files reports a total of 0.
    if status.f_files and file_count > status.f_favail:
        detail = f"It needs about {file_count:,} files, and {folder} has room for {status.f_favail:,}."
        raise InputError(title, detail, _FIX)
    if files.is_full(folder) or _exceeds_quota(folder, size):
        raise InputError(title, f"It needs about {format_size(size)}, which your quota for {folder} lacks.", _FIX)


def _exceeds_quota(folder: Path, size: int) -> bool:
    """Return whether `size` more bytes pass the user's quota. statvfs does not show that, so the space is reserved."""
    if sys.platform != "linux" or not size:
        return False
    # os.posix_fallocate would write every block where the file system cannot reserve space.
    reserve = ctypes.CDLL(None, use_errno=True).fallocate
    reserve.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    with files.draft(folder / "probe") as probe, probe.open("wb") as file:
        return bool(reserve(file.fileno(), 0, 0, size)) and ctypes.get_errno() == errno.EDQUOT
