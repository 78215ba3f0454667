"""Keep the previous version of a file while the script saves over it.

The version is kept by a hard link, and the script gets an empty file in its place, so any size costs the same time.
"""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from . import events

_FULL = (errno.ENOSPC, errno.EDQUOT)
_SPARE_ROOM = 10  # A version of an earlier attempt is kept only while this many more would fit.


def stamp(path: str) -> tuple[int, int] | None:
    """Return the size and time that tell one version of a file from another, or None if it is no file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def free_bytes(folder: str) -> int:
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize


def is_disk_full(folder: str) -> bool:
    """Try a write, since no call tells of every kind of quota."""
    trial = f"{folder}/.tmp-{os.urandom(6).hex()}"
    try:
        with open(trial, "wb") as file:
            file.write(os.urandom(2**20))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error.errno in _FULL
    finally:
        with suppress(OSError):
            os.unlink(trial)
    return False


def flush(path: str) -> None:
    with suppress(OSError), open(path, "rb") as file:
        os.fsync(file.fileno())


class PreviousVersion:
    """The previous version of one file."""

    def __init__(self, path: str) -> None:
        import hashlib

        self.path = path
        self._status = os.stat(path)
        self.size = self._status.st_size
        self.stamp = (self.size, self._status.st_mtime_ns)
        # Every rank arrives at the same name, so that ranks which write one file keep it once.
        self._name = hashlib.sha256(os.fsencode(path)).hexdigest()[:24]
        self._home = events.orders()["task"]
        self.copy = f"{self._home}/previous/{self._name}"

    def keep(self, vacate: bool, writers: int) -> bool:
        """Keep this version, and return False if another rank already has. Raises OSError if that cannot be done.

        With `vacate`, the writer is about to write into the file, rather than rename another one over it.
        """
        folder = os.path.dirname(self.path)
        if free_bytes(folder) < 2 * self.size * writers:
            raise OSError(errno.ENOSPC, "there is no room for two versions of it")
        try:
            self._link()
        except FileExistsError:
            return False
        # A new file would part it from its other names, or change its owner.
        if vacate and (self._status.st_nlink > 1 or self._status.st_uid != os.getuid()):
            self._copy()
        elif vacate:
            self._vacate()
        return True

    def _link(self) -> None:
        try:
            self._link_in(self._home)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self._link_in(f"{os.path.dirname(self.path)}/{events.orders()['beside']}")

    def _link_in(self, home: str) -> None:
        self._home = home
        self.copy = f"{home}/previous/{self._name}"
        os.makedirs(f"{home}/previous", exist_ok=True)
        if events.world_size() == 1:
            with suppress(FileNotFoundError):  # An earlier process of this attempt may have left one.
                os.unlink(self.copy)
        os.link(self.path, self.copy)

    def _copy(self) -> None:
        import shutil

        os.unlink(self.copy)
        try:
            shutil.copy2(self.path, self.copy)
        except OSError:
            self.drop()
            raise

    def _vacate(self) -> None:
        """Put an empty file with the same permissions in this one's place."""
        empty = f"{self.copy}.empty"
        try:
            with open(empty, "wb"):
                os.chmod(empty, stat.S_IMODE(self._status.st_mode))
            with suppress(PermissionError):
                os.chown(empty, -1, self._status.st_gid)
            os.replace(empty, self.path)
        except OSError:
            self.drop()
            raise

    def put_back(self) -> None:
        """Put this version in its place again, since the save over it has failed."""
        with suppress(FileNotFoundError):
            os.replace(self.copy, self.path)
        self.drop()

    def drop(self) -> None:
        """Delete this version, and our folder on another file system if that is empty now."""
        with suppress(FileNotFoundError):
            os.unlink(self.copy)
        if self._home != events.orders()["task"]:
            with suppress(OSError):  # The folder may hold other versions.
                os.rmdir(f"{self._home}/previous")
                os.rmdir(self._home)

    def retire(self) -> None:
        """Let go of this version, now that the new one is whole."""
        flush(self.path)
        with suppress(OSError):
            if self._is_at_stake():
                self._move_to_kept()
        self.drop()

    def _is_at_stake(self) -> bool:
        """Return whether this is an earlier attempt's work, which a script that has started over would destroy."""
        orders = events.orders()
        is_earlier = orders["first_started"] <= self._status.st_mtime <= orders["started"]
        return bool(orders["keep_earlier"] and is_earlier and free_bytes(self._home) > _SPARE_ROOM * self.size)

    def _move_to_kept(self) -> None:
        orders = events.orders()
        roots = [root for root in orders["roots"] if self.path.startswith(f"{root}/")]
        name = os.path.relpath(self.path, roots[0] if roots else "/")
        folder = f"{self._home}/kept/before-attempt-{orders['attempt']}"
        os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
        os.rename(self.copy, f"{folder}/{name}")
