"""Describe the files of a version, and how two versions differ."""

import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from computeai_hpc.common import files
from computeai_hpc.errors import InputError, printable
from computeai_hpc.storage.file_formats import preview
from computeai_hpc.storage.file_formats.preview import Preview
from computeai_hpc.storage.versions import manifest, summary
from computeai_hpc.storage.versions.manifest import FOLDER, ManifestEntry
from computeai_hpc.storage.versions.records import Version
from computeai_hpc.storage.versions.version_store import VersionStore

_FIRST_FILES = 12
_MOST_PREVIEWS = 8


class FileLine(msgspec.Struct, frozen=True):
    path: str
    size: int


class Contents(msgspec.Struct, frozen=True, kw_only=True):
    versions: list[int]
    first_files: list[FileLine]
    kinds: dict[str, int]  # This counts the files with each extension.
    classes: dict[str, dict[str, int]]
    previews: list[Preview]


class FileChange(msgspec.Struct, frozen=True):
    change: Literal["added", "removed", "changed"]
    path: str
    size_before: int | None
    size_after: int | None


def _decode(raw: bytes) -> str:
    return printable(os.fsdecode(raw))


def _make_line(entry: ManifestEntry) -> FileLine:
    slash = "/" if entry.digest == FOLDER else ""
    return FileLine(printable(entry.path) + slash, entry.size)


def _count_classes(counted: summary.Summary) -> dict[str, dict[str, int]]:
    classes = {}
    for folder, counts in counted.classes:
        classes[_decode(folder) or "."] = {_decode(name): count for name, count in counts}
    return classes


def describe_contents(
    store: VersionStore, version: Version, file: str | None, rows: int, encoding: str | None
) -> Contents:
    """Summarise a version, with a preview of one file, or else of the first file of each kind."""
    content = store.content(version)
    root = store.root(version)
    counted = files.read_if_whole(content / summary.NAME, summary.Summary) or summary.Summary()
    chosen = [file] if file else [os.fsdecode(kind.first) for kind in counted.kinds]
    made = (preview.preview_file(root / path, path, rows, encoding) for path in chosen)
    previews = list(islice(filter(None, made), _MOST_PREVIEWS))
    if file and not previews:
        raise InputError(f"there is no preview of such a file as {file}", fix=f"less {root / file}")
    first_entries = islice(manifest.read(content / manifest.NAME), _FIRST_FILES)
    return Contents(
        versions=sorted(other.number for other in store.versions(version.name)),
        first_files=list(map(_make_line, first_entries)),
        kinds={kind.extension: kind.files for kind in counted.kinds},
        classes=_count_classes(counted),
        previews=previews,
    )


class VersionFiles(NamedTuple):
    """One side of a comparison."""

    version: Version
    root: Path
    entries: dict[str, ManifestEntry]

    def read_digest(self, path: str) -> str:
        """Return a file's checksum. A linked file has none in the manifest, so it is read."""
        return self.entries[path].digest or files.hash_file(self.root / path)


def index_files(version: Version, root: Path, entries: Iterable[ManifestEntry]) -> VersionFiles:
    return VersionFiles(version, root, {entry.path: entry for entry in entries if entry.digest != FOLDER})


def compare(old: VersionFiles, new: VersionFiles) -> list[FileChange]:
    """Return the files that were added, removed or changed, in the order of their paths."""
    changes = []
    for path in sorted(old.entries.keys() | new.entries.keys()):
        if path not in old.entries:
            changes.append(FileChange("added", printable(path), None, new.entries[path].size))
        elif path not in new.entries:
            changes.append(FileChange("removed", printable(path), old.entries[path].size, None))
        elif not _is_same(old, new, path):
            changes.append(FileChange("changed", printable(path), old.entries[path].size, new.entries[path].size))
    return changes


def _is_same(old: VersionFiles, new: VersionFiles, path: str) -> bool:
    before = old.entries[path]
    after = new.entries[path]
    if before.size != after.size:
        return False
    if old.version.linked and new.version.linked and old.version.source == new.version.source:
        return before.stamp == after.stamp  # Both name the same file, so its content cannot tell them apart.
    return old.read_digest(path) == new.read_digest(path)
