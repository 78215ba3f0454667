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
    """What macOS and Windows leave in folders. A loader would take ._cat.jpg for an image."""
    return name in _LITTER or name.startswith("._")


class FoundFile(NamedTuple):
    path: str  # in the version
    source: str
    status: os.stat_result

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


def walk(source: Path | str, path: str, skips: Callable[[str], bool] = is_litter) -> Iterator[FoundFile]:
    """Links are followed, since a version must not depend on what lies outside it."""
    pending = [(path, str(source), frozenset[tuple[int, int]]())]
    while pending:
        inner, outer, above = pending.pop()
        try:
            found = FoundFile(inner, outer, os.stat(outer))
            names = sorted(os.listdir(outer), reverse=True) if found.is_folder else []
        except OSError as error:
            problem = "It is a link that leads nowhere" if os.path.islink(outer) else error.strerror
            raise InputError(f"cannot read {outer}", f"{problem}.", "check the path") from None
        identity = (found.status.st_dev, found.status.st_ino)
        if identity in above:
            raise InputError(f"{outer} is a link to a folder that holds it", fix="remove the link")
        if not found.is_folder and not stat.S_ISREG(found.status.st_mode):
            raise InputError(f"{outer} is a device, a pipe or a socket", fix="give a file or a folder")
        yield found
        if names:
            above |= {identity}
            pending += [(f"{inner}/{name}".lstrip("/"), f"{outer}/{name}", above) for name in names if not skips(name)]


def copy(draft: Draft, found: Iterable[FoundFile], what: str) -> None:
    listed = list(found)
    if draft.shelf.project and (private := {m[0] for item in listed if (m := _PRIVATE.search(item.path))}):
        draft.meter.announce(f"not shared, as they may hold credentials: {', '.join(sorted(private))}")
        listed = [item for item in listed if not _PRIVATE.search(item.path)]
    size = sum(item.status.st_size for item in listed if not item.is_folder)
    draft.check_room(size, what)
    draft.meter.begin("copying", size)
    for item in listed:
        if item.is_folder:
            draft.folder(item.path)
        else:
            draft.copy(*item)


def refer(draft: Draft, found: Iterable[FoundFile], by_link: bool) -> None:
    draft.meter.begin("listing")
    for item in found:
        if not item.is_folder:
            draft.refer(*item, by_link)
