"""The list of a version's files, and whether they are still as they were."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from computeai_hpc.common import files

NAME = "manifest.jsonl"
# These stand in place of a digest.
FOLDER = "/"
LINK = "->"


class ManifestEntry(NamedTuple):
    path: str
    size: int
    digest: str  # A file's SHA-256, "/" for an empty folder, "->TARGET" for a link, or "" for a file that is not ours.
    stamp: str = ""  # The source's stamp shows, without reading the source, that it has not changed.
    executable: bool = False

    @property
    def is_file(self) -> bool:
        return not self.digest.startswith((FOLDER, LINK))

    @property
    def mode(self) -> int:
        """Return the permissions of the stored file, which nobody may write to."""
        return 0o555 if self.executable else 0o444


class Health(msgspec.Struct, frozen=True, kw_only=True):
    """The result of checking a version's files."""

    checked: int = 0
    missing: int = 0
    changed: int = 0
    example: str = ""

    @property
    def is_whole(self) -> bool:
        return not self.missing and not self.changed


def make_stamp(status: os.stat_result, linked: bool = False) -> str:
    """Return text that changes whenever the file does."""
    if linked:
        return str(status.st_mtime_ns)
    # The ctime gives away a file that was replaced by another with the same size and date.
    return f"{status.st_ino}.{status.st_mtime_ns}.{status.st_ctime_ns}"


def encode_line(entry: ManifestEntry) -> bytes:
    """Encode an entry. The line begins with its newline, so that a torn line spoils no other."""
    try:
        return b"\n" + msgspec.json.encode(entry)
    except UnicodeEncodeError:  # The json module is slower, but keeps a name that is not UTF-8.
        return b"\n" + json.dumps(entry).encode()


def _parse(lines: Iterable[bytes]) -> Iterator[ManifestEntry]:
    for line in lines:
        with suppress(ValueError, TypeError):  # The line is blank, or was torn by a kill.
            fields = json.loads(line)
            yield ManifestEntry(*fields[: len(ManifestEntry._fields)])


def read(path: Path) -> Iterator[ManifestEntry]:
    """Yield the entries of a manifest or a journal. A missing file has none."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from _parse(file)


def _sample(path: Path, most: int) -> Iterator[ManifestEntry]:
    """Yield all the entries of a short manifest, or evenly spaced entries of a long one."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.readline()  # The first line is blank.
        for number in range(most):
            start = size * number // most
            if file.tell() < start:
                file.seek(start - 1)
                file.readline()  # This moves on to the start of a line.
            yield from _parse([file.readline()])


def is_as_stored(status: os.stat_result, entry: ManifestEntry, sealed: float) -> bool:
    """Return whether a file's size and time show no change since its version was sealed."""
    if not entry.is_file:
        return True
    if status.st_size != entry.size:
        return False
    if entry.digest:
        return status.st_mtime <= sealed
    return make_stamp(status, linked=True) == entry.stamp


def check(content: Path, most: int | None = None, by_content: bool = False) -> Health:
    """Check a version's files, or a sample of `most`. Unless `by_content`, none is opened, so no access time moves."""
    listing = content / NAME
    if not listing.exists():
        return Health(checked=1, missing=1, example="the list of its files")
    sealed = listing.stat().st_mtime
    entries = read(listing) if most is None else _sample(listing, most)
    counts = Counter[str]()
    example = ""
    for entry in entries:
        condition = _check_file(f"{content}/files/{entry.path}", entry, sealed, by_content)
        counts[condition] += 1
        if condition != "intact" and not example:
            example = ascii(entry.path)[1:-1]
    return Health(checked=counts.total(), missing=counts["missing"], changed=counts["changed"], example=example)


def _check_file(
    path: str, entry: ManifestEntry, sealed: float, by_content: bool
) -> Literal["intact", "missing", "changed"]:
    try:
        status = os.stat(path, follow_symlinks=entry.is_file)
    except (FileNotFoundError, NotADirectoryError):
        return "missing"
    if by_content and entry.is_file and entry.digest:
        is_intact = files.hash_file(path) == entry.digest
    else:
        is_intact = is_as_stored(status, entry, sealed)
    return "intact" if is_intact else "changed"
