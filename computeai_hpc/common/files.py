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

from computeai_hpc.errors import ComputeAIError

T = TypeVar("T")
FULL = (errno.ENOSPC, errno.EDQUOT)
BROKEN_MOUNT = (errno.ESTALE, errno.EIO, errno.ENOTCONN, errno.ESHUTDOWN)
_PROBE = 256 * 1024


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
    except OSError:
        pass


def _fresh(path: Path, look: Callable[[Path], T]) -> T:
    """Look at a file or folder that another host may just have made or replaced."""
    try:
        return look(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, *BROKEN_MOUNT):
            raise
    _refresh_folder_of(path)
    return look(path)


def opened(path: Path) -> BinaryIO:
    return _fresh(path, lambda path: path.open("rb"))


def read_bytes(path: Path) -> bytes:
    return _fresh(path, Path.read_bytes)


def status_of(path: Path) -> os.stat_result:
    """Return a file's present size and time, which NFS asks for only when the file is opened."""
    # A log may be a pipe, whose opening would otherwise never return.
    descriptor = _fresh(path, lambda path: os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def exists(path: Path) -> bool:
    try:
        _fresh(path, os.lstat)
    except FileNotFoundError:
        return False
    return True


@contextmanager
def draft(path: Path) -> Iterator[Path]:
    """A hidden name beside `path`, which is gone afterwards."""
    temporary = path.with_name(f".tmp-{os.urandom(6).hex()}")
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _write(path: Path, record: Any, shared: bool) -> None:
    path.write_bytes(msgspec.json.encode(record))
    if shared:  # whatever the umask: it is the folder that keeps strangers out
        path.chmod(0o644)


def make_shared(folder: Path, top: Path) -> None:
    """Make the folders down from `top`, each as open as that is."""
    mode, path = stat.S_IMODE(top.stat().st_mode), top
    for name in folder.relative_to(top).parts:
        with suppress(FileExistsError):
            (path := path / name).mkdir()
            path.chmod(mode)


def replace(path: Path, record: Any, shared: bool = False) -> None:
    with draft(path) as temporary:
        _write(temporary, record, shared)
        temporary.replace(path)


def create(path: Path, record: Any, shared: bool = False) -> None:
    """Write a whole file or none; raises FileExistsError for all but the first writer."""
    with draft(path) as temporary:
        _write(temporary, record, shared)
        os.link(temporary, path)


def report_unwritten(path: Path, error: OSError) -> None:
    """Say in a job's own log that a record is lost."""
    with suppress(OSError):  # That log is often on the same disk.
        os.write(2, os.fsencode(f"computeai: cannot write {path}: {error.strerror}\n"))


def read(path: Path, kind: type[T]) -> T | None:
    """Return None for a file that is missing. Raises DamagedRecordError."""
    try:
        return msgspec.json.decode(read_bytes(path), type=kind)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise DamagedRecordError(path) from None


def read_if_whole(path: Path, kind: type[T], damaged: set[Path] | None = None) -> T | None:
    """Read a cache, or a record whose damage the caller reports. Its path is then added to `damaged`."""
    try:
        return read(path, kind)
    except DamagedRecordError:
        if damaged is not None:
            damaged.add(path)
        return None


class _Versioned(msgspec.Struct):
    format: int


def format_of(path: Path) -> int:
    """Readable even where the rest of a later release's record is not. 0 for a damaged file."""
    versioned = read_if_whole(path, _Versioned)
    return versioned.format if versioned else 0


def append(path: Path, *records: Any) -> None:
    # Leading with the newline keeps a line torn by a full disk from spoiling this one.
    with path.open("ab") as file:
        file.write(b"".join(b"\n" + msgspec.json.encode(record) for record in records))


def each_line(path: Path, decoder: "msgspec.json.Decoder[T]", damaged: set[Path] | None = None) -> Iterator[T]:
    """Yield every whole record. Kinds from a later release are passed over, and so are torn lines."""
    with suppress(FileNotFoundError), opened(path) as file:
        for line in file:
            try:
                yield decoder.decode(line)
            except msgspec.ValidationError:
                continue
            except (msgspec.DecodeError, UnicodeDecodeError):
                if damaged is not None and line.strip():
                    damaged.add(path)


def read_lines(path: Path, decoder: "msgspec.json.Decoder[T]", damaged: set[Path] | None = None) -> list[T]:
    return list(each_line(path, decoder, damaged))


def read_text(path: Path, offset: int = 0, most: int = 2**20) -> str:
    """Part of a log, which may not exist yet."""
    with suppress(FileNotFoundError), opened(path) as file:
        file.seek(offset)
        return file.read(most).decode(errors="replace")
    return ""


def read_end(path: Path, start: int = 0, stop: int | None = None, most: int = 2**16) -> str:
    stop = size(path) if stop is None else stop
    return read_text(path, max(start, stop - most), max(0, min(most, stop - start)))


def size(path: Path) -> int:
    try:
        return status_of(path).st_size
    except FileNotFoundError:
        return 0


def names_in(folder: Path) -> list[str]:
    try:
        return [name for name in _fresh(folder, os.listdir) if not name.startswith(".")]
    except FileNotFoundError:
        return []


def has_more_names_than(folder: Path, count: int) -> bool:
    """Return whether a folder has more than `count` entries, without listing all of them."""
    with suppress(FileNotFoundError), _fresh(folder, os.scandir) as entries:
        return next(islice(entries, count, None), None) is not None
    return False


def is_full(folder: Path) -> bool:
    """Try to write, since no call tells of every kind of quota."""
    try:
        with draft(folder / "probe") as probe, probe.open("wb", buffering=0) as file:
            for _ in range(2):  # The first write may be cut short without an error.
                file.write(os.urandom(_PROBE))
            os.fsync(file.fileno())
    except OSError as error:
        return error.errno in FULL
    return False


def unlock_tree(folder: Path) -> None:
    """Versions and some caches have read-only folders."""
    folder.chmod(0o700)
    for top, subfolders, _ in os.walk(folder):
        for path in (f"{top}/{name}" for name in subfolders):
            with suppress(FileNotFoundError):
                mode = os.lstat(path).st_mode
                if stat.S_ISDIR(mode) and mode & 0o700 != 0o700:
                    os.chmod(path, 0o700)


def delete_tree(path: Path) -> None:
    """No link is followed."""
    import shutil

    with suppress(FileNotFoundError):
        if stat.S_ISDIR(path.lstat().st_mode):
            unlock_tree(path)
            shutil.rmtree(path)
        else:
            path.unlink()


def digest_of(path: Path | str) -> str:
    import hashlib

    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_if_newer(path: Path, known: int) -> None:
    if format_of(path) > known:
        raise ComputeAIError(f"{path} was written by a newer computeai", fix="upgrade computeai")
