"""Bring files and folders on this machine into a draft."""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.errors import InputError
from computeai_hpc.storage.versions.draft import Draft

_LITTER = {"__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini"}
_PRIVATE = re.compile(r"(?<![^/])\.(env(\.\w+)?|git|git-credentials|netrc|ssh|aws|kaggle|docker)(?![^/])")


def is_litter(name: str) -> bool:
    """Return whether macOS or Windows has left this file behind. A loader would take ._cat.jpg for an image."""
    return name in _LITTER or name.startswith("._")


class FoundFile(NamedTuple):
    path: str  # Where it goes in the version.
    source: str  # Where it is now.
    status: os.stat_result

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


def walk(source: Path | str, path: str, skips: Callable[[str], bool] = is_litter) -> Iterator[FoundFile]:
    """Yield a file, or a folder and all that it holds, to be stored as `path`.

    Links are followed, since a version must not depend on what lies outside it.
    """
    pending = [(path, str(source), frozenset[tuple[int, int]]())]
    while pending:
        stored_path, source_path, ancestors = pending.pop()
        found, names = _inspect(stored_path, source_path)
        identity = (found.status.st_dev, found.status.st_ino)
        if identity in ancestors:
            raise InputError(f"{source_path} is a link to a folder that holds it", fix="remove the link")
        if not found.is_folder and not stat.S_ISREG(found.status.st_mode):
            raise InputError(f"{source_path} is a device, a pipe or a socket", fix="give a file or a folder")
        yield found
        if names:
            ancestors |= {identity}
        for name in sorted(names, reverse=True):
            if not skips(name):
                pending.append((f"{stored_path}/{name}".lstrip("/"), f"{source_path}/{name}", ancestors))


def _inspect(stored_path: str, source_path: str) -> tuple[FoundFile, list[str]]:
    """Return a file or folder, and the names in it. Raises InputError if it cannot be read."""
    try:
        found = FoundFile(stored_path, source_path, os.stat(source_path))
        names = os.listdir(source_path) if found.is_folder else []
    except OSError as error:
        problem = "It is a link that leads nowhere" if os.path.islink(source_path) else error.strerror
        raise InputError(f"cannot read {source_path}", f"{problem}.", "check the path") from None
    return found, names


def copy(draft: Draft, found: Iterable[FoundFile], what: str) -> None:
    """Copy files into a draft. `what` names them in an error."""
    items = list(found)
    if draft.store.project:
        items = _drop_private_files(draft, items)
    size = sum(item.status.st_size for item in items if not item.is_folder)
    draft.check_room(size, what)
    draft.meter.begin("copying", size)
    for item in items:
        if item.is_folder:
            draft.folder(item.path)
        else:
            draft.copy(item.path, item.source, item.status)


def _drop_private_files(draft: Draft, items: list[FoundFile]) -> list[FoundFile]:
    """Return the files that a project's other members may see, and say which were dropped."""
    public = []
    private_names = set()
    for item in items:
        if private := _PRIVATE.search(item.path):
            private_names.add(private[0])
        else:
            public.append(item)
    if private_names:
        draft.meter.announce(f"not shared, as they may hold credentials: {', '.join(sorted(private_names))}")
    return public


def refer(draft: Draft, found: Iterable[FoundFile], by_link: bool) -> None:
    """List files in a draft, and leave them where they are."""
    draft.meter.begin("listing")
    for item in found:
        if not item.is_folder:
            draft.refer(item.path, item.source, item.status, by_link)
