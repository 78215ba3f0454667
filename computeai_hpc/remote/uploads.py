"""On the laptop: which of its files the cluster needs."""

import hashlib
import os
import socket
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.errors import printable
from computeai_hpc.remote.transfer import Item
from computeai_hpc.sites.profile import Profile
from computeai_hpc.spec.units import format_size, parse_size
from computeai_hpc.store import folders, manifest
from computeai_hpc.store.folders import Found
from computeai_hpc.workspace import files, git
from computeai_hpc.workspace.survey import Survey

MOST_DATA, MOST_DATA_FILES = 2**30, 20_000  # in a project, unasked


class Upload(NamedTuple):
    key: str
    name: str
    items: list[Item]
    sources: list[str]
    origin: git.Origin | None = None
    notes: tuple[str, ...] = ()


def machine(config: Path) -> str:
    """A laptop's host name changes with its network."""
    with suppress(FileExistsError):
        files.create(config / "machine.json", uuid.uuid4().hex)
    return files.read(config / "machine.json", str) or socket.gethostname()


def _key(*parts: object) -> str:
    return hashlib.sha256(os.fsencode(repr(parts))).hexdigest()[:12]


def _item(found: Found) -> Item:
    if found.is_folder:
        return Item(found.path, "folder")
    return Item(
        found.path, "file", found.status.st_size, manifest.stamp_of(found.status), bool(found.status.st_mode & 0o100)
    )


def of_files(machine: str, path: Path, found: list[Found]) -> Upload:
    """`found` lie under the name of `path`."""
    return Upload(_key(machine, "files", path), "files", list(map(_item, found)), [one.source for one in found])


def _data(path: Path, inner: str, room: list[float], is_asked_for: bool) -> list[Found] | None:
    found, size = [], 0
    for one in folders.walk(path, inner):
        found.append(one)
        size += one.status.st_size
        if not is_asked_for and (size > room[0] or len(found) > room[1]):
            return None
    room[:] = room[0] - size, room[1] - len(found)
    return found


def of_project(machine: str, project: Path, needed: set[str], link: set[str], home: Path, folders_too: bool) -> Upload:
    """What a submit there would freeze or link, but for environments, and data past a limit."""
    repository = git.Repository(project)
    hidden = {project / name for name in os.listdir(project) if name.startswith(".")} if project == home else set()
    survey = Survey(
        project, link=link, needed=needed, skip=hidden, is_tracked=repository.is_tracked,
        link_over=parse_size(Profile().link_over, ""), max_size=MOST_DATA,
    )  # fmt: skip
    items, sources, notes, room = [], [], [], [float(MOST_DATA), MOST_DATA_FILES]
    for entry in survey.entries:
        path, found = project / entry.path, list[Found]()
        if entry.kind != "link":
            with suppress(FileNotFoundError):  # an editor's temporary file
                found = [Found(entry.path, str(path), path.stat())]
        elif not os.path.isabs(entry.target) or not path.exists():  # the latter may be meant for the cluster
            items.append(Item(entry.path, "link", stamp=entry.target))
            sources.append("")
        elif not any((path / mark).exists() for mark in ("pyvenv.cfg", "conda-meta")):
            if (data := _data(path, entry.path, room, entry.path in link)) is None:
                limit = f"{format_size(MOST_DATA)} or {MOST_DATA_FILES:,} files"
                notes.append(
                    printable(f"{entry.path} was not sent: it is data, past {limit}. Try: data add, or --link")
                )
            found = data or []
        items += map(_item, found)
        sources += (one.source for one in found)
    for path_text in (text for text in survey.left_out if folders_too and text.endswith("/")):
        items.append(Item(path_text[:-1], "folder"))
        sources.append("")
    if survey.left_out:
        notes.append(
            printable(f"Not sent, as earlier outputs: {', '.join(survey.left_out[:12])}. --link PATH sends one.")
        )
    commit = repository.commit()
    origin = git.Origin(machine, str(project), commit, repository.diff() if commit else b"", survey.kept_by_git)
    return Upload(_key(machine, "project", project), project.name or "project", items, sources, origin, tuple(notes))
