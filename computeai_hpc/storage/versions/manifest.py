"""The list of a version's files, and whether they are still as they were."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.common import files

NAME = "manifest.jsonl"
FOLDER, LINK = "/", "->"


class ManifestEntry(NamedTuple):
    path: str
    size: int
    digest: str  # SHA-256; "/" for an empty folder, "->TARGET" for a link, "" for a file that is not ours
    stamp: str = ""  # of the source, to tell without reading it that it has not changed
    executable: bool = False

    @property
    def is_file(self) -> bool:
        return not self.digest.startswith((FOLDER, LINK))


class Health(msgspec.Struct, frozen=True, kw_only=True):
    checked: int = 0
    missing: int = 0
    changed: int = 0
    example: str = ""

    @property
    def is_whole(self) -> bool:
        return not self.missing and not self.changed


def stamp_of(status: os.stat_result, linked: bool = False) -> str:
    # The ctime gives away a file that was replaced by one with the same size and date.
    return str(status.st_mtime_ns) if linked else f"{status.st_ino}.{status.st_mtime_ns}.{status.st_ctime_ns}"


def line_of(entry: ManifestEntry) -> bytes:
    """Led by its newline, so that a torn line spoils no other."""
    try:
        return b"\n" + msgspec.json.encode(entry)
    except UnicodeEncodeError:  # the json module, though slower, keeps a name that is not UTF-8
        return b"\n" + json.dumps(entry).encode()


def _parse(lines: Iterable[bytes]) -> Iterator[ManifestEntry]:
    for line in lines:
        with suppress(ValueError, TypeError):  # torn by a kill
            yield ManifestEntry(*json.loads(line)[: len(ManifestEntry._fields)])


def read(path: Path) -> Iterator[ManifestEntry]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from _parse(file)


def sample(path: Path, most: int) -> Iterator[ManifestEntry]:
    """All of a short list, or evenly spaced entries of a long one."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.readline()
        for place in range(most):
            if file.tell() < (start := size * place // most):
                file.seek(start - 1)
                file.readline()
            yield from _parse([file.readline()])


def is_as_stored(status: os.stat_result, entry: ManifestEntry, sealed: float) -> bool:
    if not entry.is_file:
        return True
    same_age = status.st_mtime <= sealed if entry.digest else stamp_of(status, linked=True) == entry.stamp
    return status.st_size == entry.size and same_age


def check(content: Path, most: int | None = None, by_content: bool = False) -> Health:
    """Unless `by_content`, no file is opened, and so no access time moves."""
    listing = content / NAME
    if not listing.exists():
        return Health(checked=1, missing=1, example="the list of its files")
    checked, missing, changed, example, sealed = 0, 0, 0, "", listing.stat().st_mtime
    for entry in read(listing) if most is None else sample(listing, most):
        path, checked = f"{content}/files/{entry.path}", checked + 1
        try:
            status = os.stat(path, follow_symlinks=entry.is_file)
        except (FileNotFoundError, NotADirectoryError):
            missing, example = missing + 1, example or entry.path
            continue
        if by_content and entry.is_file and entry.digest:
            same = files.digest_of(path) == entry.digest
        else:
            same = is_as_stored(status, entry, sealed)
        if not same:
            changed, example = changed + 1, example or entry.path
    return Health(checked=checked, missing=missing, changed=changed, example=ascii(example)[1:-1])
