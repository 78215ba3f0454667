"""Reads and writes that are safe on a shared file system.

A write replaces by rename, claims by link, or appends. A read does not believe NFS's memory of a missing name.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError

T = TypeVar("T")
FULL = (errno.ENOSPC, errno.EDQUOT)
BROKEN_MOUNT = (errno.ESTALE, errno.EIO, errno.ENOTCONN, errno.ESHUTDOWN)
DRAFT_PREFIX = ".tmp-"  # Listings pass over such a name, and `clean` deletes one that a killed command has left.
_PROBE_SIZE = 256 * 1024


class DamagedRecordError(ComputeAIError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"the record {path} is damaged", fix="restore it from a backup, or delete it")


def _refresh_folder_of(path: Path) -> None:
    """Make NFS ask its server again. It remembers a missing name for up to a minute, unless the folder is listed."""
    try:
        with os.scandir(path.parent) as listing:
            next(listing, None)
    except FileNotFoundError:
        if path.parent != path.parent.parent:
            _refresh_folder_of(path.parent)
    except OSError as error:
        log.debug("cannot list %s: %s", path.parent, error.strerror)


def _look_afresh(path: Path, look: Callable[[Path], T]) -> T:
    """Look at a file or folder that another host may just have made or replaced."""
    try:
        return look(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, *BROKEN_MOUNT):
            raise
    _refresh_folder_of(path)
    return look(path)


def opened(path: Path) -> BinaryIO:
    """Open a file for reading, even if another host has only just made it."""
    return _look_afresh(path, lambda path: path.open("rb"))


def read_bytes(path: Path) -> bytes:
    return _look_afresh(path, Path.read_bytes)


def stat_afresh(path: Path) -> os.stat_result:
    """Return a file's present size and time, which NFS asks for only when the file is opened."""
    # A log may be a pipe, whose opening would otherwise never return.
    descriptor = _look_afresh(path, lambda path: os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def exists(path: Path) -> bool:
    """Return whether a name exists, even if another host has only just made it. A broken link counts."""
    try:
        _look_afresh(path, os.lstat)
    except FileNotFoundError:
        return False
    return True


def name_draft(path: Path) -> Path:
    """Return a new hidden name beside `path`, for something that is being written or deleted."""
    return path.with_name(DRAFT_PREFIX + os.urandom(6).hex())


@contextmanager
def draft(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path`, and delete any file that still has that name afterwards."""
    temporary = name_draft(path)
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _write(path: Path, record: Any, shared: bool) -> None:
    path.write_bytes(msgspec.json.encode(record))
    if shared:  # The umask does not count, because it is the folder that keeps strangers out.
        path.chmod(0o644)


def make_shared(folder: Path, top: Path) -> None:
    """Make the folders from `top` down to `folder`, each with the permissions of `top`."""
    mode = stat.S_IMODE(top.stat().st_mode)
    path = top
    for name in folder.relative_to(top).parts:
        path /= name
        with suppress(FileExistsError):
            path.mkdir()
            path.chmod(mode)


def replace(path: Path, record: Any, shared: bool = False) -> None:
    """Write a record as JSON, whole or not at all. If `shared`, a project's other members can read it."""
    with draft(path) as temporary:
        _write(temporary, record, shared)
        temporary.replace(path)


def create(path: Path, record: Any, shared: bool = False) -> None:
    """Write a new record as JSON, whole or not at all. Raises FileExistsError for all but the first writer."""
    with draft(path) as temporary:
        _write(temporary, record, shared)
        os.link(temporary, path)


def report_unwritten(path: Path, error: OSError) -> None:
    """Say in a job's own log that a record is lost."""
    with suppress(OSError):  # That log is often on the same disk.
        os.write(2, os.fsencode(f"computeai: cannot write {path}: {error.strerror}\n"))


def read(path: Path, kind: type[T]) -> T | None:
    """Read a record, or return None if it is missing. Raises DamagedRecordError if it cannot be understood."""
    try:
        return msgspec.json.decode(read_bytes(path), type=kind)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise DamagedRecordError(path) from None


def read_if_whole(path: Path, kind: type[T], damaged: set[Path] | None = None) -> T | None:
    """Read a record, or return None if it is missing or damaged.

    This is for a cache, or for a record whose damage the caller reports. A damaged record is logged, and its path is
    added to `damaged`.
    """
    try:
        return read(path, kind)
    except DamagedRecordError:
        log.warning("the record %s is damaged", path)
        if damaged is not None:
            damaged.add(path)
        return None


class _Versioned(msgspec.Struct):
    format: int


def read_format(path: Path) -> int:
    """Return a record's format, even if a later release wrote the rest. A missing or damaged record has format 0."""
    versioned = read_if_whole(path, _Versioned)
    return versioned.format if versioned else 0


def append(path: Path, *records: Any) -> None:
    """Add records to a file of JSON lines."""
    # Each begins with its newline, so that a line that a full disk has torn does not spoil the next.
    with path.open("ab") as file:
        file.write(b"".join(b"\n" + msgspec.json.encode(record) for record in records))


def each_line(path: Path, decoder: "msgspec.json.Decoder[T]", damaged: set[Path] | None = None) -> Iterator[T]:
    """Yield every whole record. Kinds from a later release are passed over, and so are torn lines."""
    with suppress(FileNotFoundError), opened(path) as file:
        for line in file:
            try:
                yield decoder.decode(line)
            except msgspec.ValidationError:  # The line is whole, and of a kind that this release does not know.
                continue
            except (msgspec.DecodeError, UnicodeDecodeError):
                if line.strip():
                    _note_torn_line(path, damaged)


def _note_torn_line(path: Path, damaged: set[Path] | None) -> None:
    # This is no warning, because the last line of a file is often still being written.
    log.debug("%s has a torn line", path)
    if damaged is not None:
        damaged.add(path)


def read_lines(path: Path, decoder: "msgspec.json.Decoder[T]", damaged: set[Path] | None = None) -> list[T]:
    return list(each_line(path, decoder, damaged))


def read_text(path: Path, offset: int = 0, most: int = 2**20) -> str:
    """Read up to `most` bytes of a log as text. A log that does not exist yet is empty."""
    with suppress(FileNotFoundError), opened(path) as file:
        file.seek(offset)
        return file.read(most).decode(errors="replace")
    return ""


def read_end(path: Path, start: int = 0, stop: int | None = None, most: int = 2**16) -> str:
    """Read the last `most` bytes of the part of a log from `start` to `stop`, or to its end."""
    if stop is None:
        stop = size(path)
    offset = max(start, stop - most)
    return read_text(path, offset, max(0, stop - offset))


def size(path: Path) -> int:
    """Return a file's present size, or 0 if it is missing."""
    try:
        return stat_afresh(path).st_size
    except FileNotFoundError:
        return 0


def names_in(folder: Path) -> list[str]:
    """Return the names in a folder that are not hidden, in no order. A missing folder has none."""
    try:
        return [name for name in _look_afresh(folder, os.listdir) if not name.startswith(".")]
    except FileNotFoundError:
        return []


def has_more_names_than(folder: Path, count: int) -> bool:
    """Return whether a folder has more than `count` entries, without listing all of them."""
    with suppress(FileNotFoundError), _look_afresh(folder, os.scandir) as entries:
        return next(islice(entries, count, None), None) is not None
    return False


def is_full(folder: Path) -> bool:
    """Return whether a folder's disk or quota is full. It tries to write, since no call tells of every quota."""
    try:
        with draft(folder / "probe") as probe, probe.open("wb", buffering=0) as file:
            for _ in range(2):  # The first write may be cut short without an error.
                file.write(os.urandom(_PROBE_SIZE))
            os.fsync(file.fileno())
    except OSError as error:
        return error.errno in FULL
    return False


def unlock_tree(folder: Path) -> None:
    """Make a folder and its subfolders writable. Versions and some caches have read-only folders."""
    folder.chmod(0o700)
    for top, subfolders, _ in os.walk(folder):
        for path in (f"{top}/{name}" for name in subfolders):
            with suppress(FileNotFoundError):
                mode = os.lstat(path).st_mode
                if stat.S_ISDIR(mode) and mode & 0o700 != 0o700:
                    os.chmod(path, 0o700)


def delete_tree(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it exists. No link is followed."""
    import shutil

    with suppress(FileNotFoundError):
        if stat.S_ISDIR(path.lstat().st_mode):
            unlock_tree(path)
            shutil.rmtree(path)
        else:
            path.unlink()


def hash_file(path: Path | str) -> str:
    """Return the SHA-256 of a file."""
    import hashlib

    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_if_newer(path: Path, known: int) -> None:
    """Raise ComputeAIError if a record's format is later than `known`."""
    if read_format(path) > known:
        raise ComputeAIError(f"{path} was written by a newer computeai", fix="upgrade computeai")
