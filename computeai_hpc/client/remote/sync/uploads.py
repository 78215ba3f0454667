"""Choose which of the laptop's files the cluster needs."""

import fcntl
import hashlib
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.client.remote.sync.transfer import TransferItem
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common import files
from computeai_hpc.common.units import format_size, parse_size
from computeai_hpc.errors import printable
from computeai_hpc.storage.snapshots import git
from computeai_hpc.storage.snapshots.project_scan import ProjectScan
from computeai_hpc.storage.versions import folders, manifest
from computeai_hpc.storage.versions.folders import FoundFile

# A project's data is sent up to these limits. --link sends more.
MOST_DATA = 2**30
MOST_DATA_FILES = 20_000


class Upload(NamedTuple):
    key: str  # This names the copy on the cluster.
    name: str
    items: list[TransferItem]
    sources: list[str]  # This has each item's path on this machine.
    origin: git.Origin | None = None
    notes: tuple[str, ...] = ()


class ProjectChoice(NamedTuple):
    """What a job needs of its project. The first three sets have paths within the project."""

    needed: set[str]  # These are the working folder and the scripts.
    named: set[str]  # The job's arguments name these.
    linked: set[str]  # --link names these.
    skipped: set[Path]
    in_place: bool


def identify_machine(config: Path) -> str:
    """Return a lasting id for this machine. A laptop's host name changes with its network."""
    with suppress(FileExistsError):
        files.create(config / "machine.json", uuid.uuid4().hex)
    return files.read_if_whole(config / "machine.json", str) or socket.gethostname()


@contextmanager
def lock(config: Path, key: str) -> Iterator[None]:
    """Keep other commands away from one copy. Only this machine sends under its keys, so a local lock is enough."""
    folder = config / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / key).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _make_key(*parts: object) -> str:
    return hashlib.sha256(os.fsencode(repr(parts))).hexdigest()[:12]


def _describe(found: FoundFile) -> TransferItem:
    if found.is_folder:
        return TransferItem(found.path, "folder")
    is_executable = bool(found.status.st_mode & 0o100)
    return TransferItem(found.path, "file", found.status.st_size, manifest.make_stamp(found.status), is_executable)


def list_files(machine_id: str, path: Path, found: list[FoundFile], stays: bool) -> Upload:
    """Return the upload of files that lie under the name of `path`.

    A copy that stays on the cluster is never written over, so each state of its files has a key of its own.
    """
    items = list(map(_describe, found))
    key = _make_key(machine_id, "files", path, stays and items)
    return Upload(key, "files", items, [file.source for file in found])


def _walk_data(path: Path) -> Iterator[str]:
    """Yield a file's own path, or the paths in a folder, through links and without litter."""
    if not path.is_dir():
        if not folders.is_litter(path.name):
            yield str(path)
        return
    for top, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = [name for name in subfolders if not folders.is_litter(name)]
        for name in (*subfolders, *names):
            if not folders.is_litter(name):
                yield os.path.join(top, name)


class _ProjectListing:
    """Collects the items of a project, and counts its data against the limits."""

    def __init__(self, project: Path, choice: ProjectChoice) -> None:
        self.items: list[TransferItem] = []
        self.sources: list[str] = []
        self.notes: list[str] = []
        self._project = project
        self._choice = choice
        self._bytes_left = MOST_DATA
        self._files_left = MOST_DATA_FILES

    def _add(self, item: TransferItem, source: str = "") -> None:
        self.items.append(item)
        self.sources.append(source)

    def add_code(self, name: str) -> None:
        """Add a file or folder that a submit would freeze."""
        path = self._project / name
        with suppress(FileNotFoundError):  # An editor's temporary file may have gone since the scan.
            self._add(_describe(FoundFile(name, str(path), path.stat())), str(path))

    def add_link(self, name: str, target: str) -> None:
        """Add what a submit would link: one of the user's own links, an environment, or data."""
        path = self._project / name
        if not os.path.isabs(target) or not path.exists():  # A broken link may be meant for the cluster.
            self._add(TransferItem(name, "link", stamp=target))
        elif not any((path / mark).exists() for mark in ("pyvenv.cfg", "conda-meta")):
            self._add_data(name)

    def _add_data(self, name: str) -> None:
        data = self._list_data(name)
        if data is None:
            limit = f"{format_size(MOST_DATA)} or {MOST_DATA_FILES:,} files"
            self.notes.append(printable(f"{name} was not sent: it is data, past {limit}. Try: data add, or --link"))
            self._add(TransferItem(name, "unsent"))
            return
        for item, source in data:
            self._add(item, source)
            self._bytes_left -= item.size
            self._files_left -= 1

    def _list_data(self, name: str) -> list[tuple[TransferItem, str]] | None:
        """Return the items of some data with their sources, or None if they pass a limit without a --link."""
        path = self._project / name
        found = []
        size = 0
        for source in _walk_data(path):
            inside = os.path.normpath(f"{name}/{os.path.relpath(source, path)}")
            if not os.path.exists(source):  # A broken link may be meant for the cluster.
                found.append((TransferItem(inside, "link", stamp=os.readlink(source)), ""))
            elif os.path.isfile(source) or os.path.isdir(source):
                item = _describe(FoundFile(inside, source, os.stat(source)))
                found.append((item, source))
                size += item.size
            is_too_much = size > self._bytes_left or len(found) > self._files_left
            if is_too_much and name not in self._choice.linked:
                return None
        return found

    def add_earlier_outputs(self, names: list[str]) -> None:
        """Name the outputs that stay here. A job that runs in place expects their folders to exist."""
        for name in names:
            self._add(TransferItem(name.rstrip("/"), "unsent"))
            if self._choice.in_place and name.endswith("/"):
                self._add(TransferItem(name.rstrip("/"), "folder"))
        if names:
            shown = ", ".join(names[:12])
            self.notes.append(printable(f"Not sent, as earlier outputs: {shown}. --link PATH sends one."))


def list_project(machine_id: str, project: Path, choice: ProjectChoice) -> Upload:
    """Return the upload of what a submit would freeze or link, without environments and without data past the limits.

    Jobs that run in place get a copy of their own.
    """
    repository = git.Repository(project)
    scan = ProjectScan(
        project,
        link=choice.linked,
        needed=choice.needed,
        named=choice.named,
        skip=choice.skipped,
        is_tracked=repository.is_tracked,
        link_over=parse_size(Profile().link_over, ""),
        max_size=MOST_DATA,
    )
    listing = _ProjectListing(project, choice)
    for entry in scan.entries:
        if entry.kind == "link":
            listing.add_link(entry.path, entry.target)
        else:
            listing.add_code(entry.path)
    listing.add_earlier_outputs(scan.left_out)
    commit = repository.commit()
    diff = repository.diff() if commit else b""
    return Upload(
        key=_make_key(machine_id, "project", project, choice.in_place),
        name=project.name or "project",
        items=listing.items,
        sources=listing.sources,
        origin=git.Origin(machine_id, str(project), commit, diff, scan.kept_by_git),
        notes=tuple(listing.notes),
    )
