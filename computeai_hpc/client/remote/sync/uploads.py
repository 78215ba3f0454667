"""On the laptop: which of its files the cluster needs."""

import fcntl
import hashlib
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from computeai_hpc.client.remote.sync.transfer import TransferItem
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common import files
from computeai_hpc.common.units import format_size, parse_size
from computeai_hpc.errors import printable
from computeai_hpc.storage.snapshots import git
from computeai_hpc.storage.snapshots.project_scan import ProjectScan
from computeai_hpc.storage.versions import folders, manifest
from computeai_hpc.storage.versions.folders import FoundFile

MOST_DATA, MOST_DATA_FILES = 2**30, 20_000  # in a project, unasked


class Upload(NamedTuple):
    key: str
    name: str
    items: list[TransferItem]
    sources: list[str]
    origin: git.Origin | None = None
    notes: tuple[str, ...] = ()


def machine(config: Path) -> str:
    """A laptop's host name changes with its network."""
    with suppress(FileExistsError):
        files.create(config / "machine.json", uuid.uuid4().hex)
    return files.read_if_whole(config / "machine.json", str) or socket.gethostname()


def _key(*parts: object) -> str:
    return hashlib.sha256(os.fsencode(repr(parts))).hexdigest()[:12]


def _item(found: FoundFile) -> TransferItem:
    if found.is_folder:
        return TransferItem(found.path, "folder")
    return TransferItem(
        found.path, "file", found.status.st_size, manifest.stamp_of(found.status), bool(found.status.st_mode & 0o100)
    )


@contextmanager
def held(config: Path, key: str) -> Iterator[None]:
    """Only this machine sends under its keys, so a lock on its own disk keeps two commands apart."""
    (folder := config / "locks").mkdir(parents=True, exist_ok=True)
    with (folder / key).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def of_files(machine: str, path: Path, found: list[FoundFile], stays: bool) -> Upload:
    """`found` lie under the name of `path`. What stays there is never written over, so each state has its own key."""
    items = list(map(_item, found))
    return Upload(_key(machine, "files", path, stays and items), "files", items, [one.source for one in found])


def _data(path: Path, inner: str, room: list[float], is_asked_for: bool) -> list[tuple[TransferItem, str]] | None:
    found, size = [], 0
    for top, subfolders, names in (
        os.walk(path, followlinks=True) if path.is_dir() else [(str(path.parent), [], [path.name])]
    ):
        subfolders[:] = [name for name in subfolders if not folders.is_litter(name)]
        for source in (os.path.join(top, name) for name in (*subfolders, *names) if not folders.is_litter(name)):
            name = os.path.normpath(f"{inner}/{os.path.relpath(source, path)}")
            if not os.path.exists(source):  # it may be meant for the cluster
                found.append((TransferItem(name, "link", stamp=os.readlink(source)), ""))
            elif os.path.isfile(source) or os.path.isdir(source):
                found.append((_item(FoundFile(name, source, os.stat(source))), source))
                size += found[-1][0].size
            if not is_asked_for and (size > room[0] or len(found) > room[1]):
                return None
    room[:] = room[0] - size, room[1] - len(found)
    return found


def of_project(
    machine: str,
    project: Path,
    needed: set[str],
    named: set[str],
    link: set[str],
    home: Path,
    in_place: bool,
    skip: set[Path],
) -> Upload:
    """What a submit there would freeze or link, but for environments, and data past a limit.

    Jobs that run `in_place` get a copy of their own, in which the folders of outputs exist.
    """
    repository = git.Repository(project)
    hidden = {project / name for name in os.listdir(project) if name.startswith(".")} if project == home else set()
    survey = ProjectScan(
        project, link=link, needed=needed, named=named, skip=hidden | skip, is_tracked=repository.is_tracked,
        link_over=parse_size(Profile().link_over, ""), max_size=MOST_DATA,
    )  # fmt: skip
    items, sources, notes, room = [], [], [], [float(MOST_DATA), MOST_DATA_FILES]
    for entry in survey.entries:
        path, found = project / entry.path, list[FoundFile]()
        if entry.kind != "link":
            with suppress(FileNotFoundError):  # an editor's temporary file
                found = [FoundFile(entry.path, str(path), path.stat())]
        elif not os.path.isabs(entry.target) or not path.exists():  # the latter may be meant for the cluster
            items.append(TransferItem(entry.path, "link", stamp=entry.target))
            sources.append("")
        elif not any((path / mark).exists() for mark in ("pyvenv.cfg", "conda-meta")):
            if (data := _data(path, entry.path, room, entry.path in link)) is None:
                limit = f"{format_size(MOST_DATA)} or {MOST_DATA_FILES:,} files"
                notes.append(
                    printable(f"{entry.path} was not sent: it is data, past {limit}. Try: data add, or --link")
                )
                items.append(TransferItem(entry.path, "unsent"))
                sources.append("")
            items += (item for item, _ in data or [])
            sources += (source for _, source in data or [])
        items += map(_item, found)
        sources += (one.source for one in found)
    for text in survey.left_out:
        kinds: list[Literal["unsent", "folder"]] = (
            ["unsent", "folder"] if in_place and text.endswith("/") else ["unsent"]
        )
        items += (TransferItem(text.rstrip("/"), kind) for kind in kinds)
        sources += [""] * len(kinds)
    if survey.left_out:
        notes.append(
            printable(f"Not sent, as earlier outputs: {', '.join(survey.left_out[:12])}. --link PATH sends one.")
        )
    commit = repository.commit()
    origin = git.Origin(machine, str(project), commit, repository.diff() if commit else b"", survey.kept_by_git)
    return Upload(
        _key(machine, "project", project, in_place), project.name or "project", items, sources, origin, tuple(notes)
    )
