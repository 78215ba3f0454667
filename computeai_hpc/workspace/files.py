"""Writes that are safe on a shared file system: replace by rename, claim by link, or append."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from computeai_hpc.errors import ComputeAIError

T = TypeVar("T")
FULL = (errno.ENOSPC, errno.EDQUOT)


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


def read(path: Path, kind: type[T]) -> T | None:
    """None for a file that is missing or damaged."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


class _Versioned(msgspec.Struct):
    format: int


def format_of(path: Path) -> int:
    """Readable even where the rest of a later release's record is not. 0 for a damaged file."""
    versioned = read(path, _Versioned)
    return versioned.format if versioned else 0


def append(path: Path, *records: Any) -> None:
    # Leading with the newline keeps a line torn by a full disk from spoiling this one.
    with path.open("ab") as file:
        file.write(b"".join(b"\n" + msgspec.json.encode(record) for record in records))


def each_line(path: Path, decoder: "msgspec.json.Decoder[T]") -> Iterator[T]:
    """Yield every whole record. Torn lines, and kinds from a later release, are passed over."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError):
                yield decoder.decode(line)


def read_lines(path: Path, decoder: "msgspec.json.Decoder[T]") -> list[T]:
    return list(each_line(path, decoder))


def read_text(path: Path, offset: int = 0, most: int = 2**20) -> str:
    """Part of a log, which may not exist yet."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        return file.read(most).decode(errors="replace")
    return ""


def read_end(path: Path, start: int = 0, stop: int | None = None, most: int = 2**16) -> str:
    stop = size(path) if stop is None else stop
    return read_text(path, max(start, stop - most), max(0, min(most, stop - start)))


def size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def names_in(folder: Path) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except FileNotFoundError:
        return []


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
