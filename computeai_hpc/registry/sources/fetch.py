"""Fill a draft from a path, an archive, a URL or a hub."""

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.text import is_url
from computeai_hpc.errors import InputError, nearest, printable
from computeai_hpc.registry.sources import archives, hubs
from computeai_hpc.storage.versions import folders, manifest
from computeai_hpc.storage.versions.draft import Draft
from computeai_hpc.storage.versions.version_store import as_name


def name_for(source: str) -> str:
    last = os.path.basename(re.split(r"[?#]|@[^/]*$", source)[0].rstrip("/") if is_url(source) else source)
    return as_name(last if os.path.isdir(source) else os.path.splitext(archives.SUFFIX.sub(".x", last))[0])


def existing(source: str) -> Path:
    path = Path(source)
    if not path.exists():
        meant = (
            nearest(path.name, os.listdir(path.parent))
            if os.access(path.parent, os.R_OK) and path.parent.is_dir()
            else None
        )
        raise InputError(f"there is no {path}", fix=str(path.with_name(meant)) if meant else "check the path")
    return path


def key_of(source: str) -> str:
    """What an interrupted add must have in common with this one, for this to go on from it."""
    path = None if is_url(source) else existing(source)
    return f"{source} {manifest.stamp_of(path.stat())}" if path and path.is_file() else source


def matches(path: str, patterns: list[str]) -> bool:
    """A pattern is a path, a folder, or a glob."""
    tidy = (os.path.normpath(pattern) for pattern in patterns)
    return any(f"{path}/".startswith(f"{pattern}/") or fnmatchcase(path, pattern) for pattern in tidy)


def select(paths: list[str], patterns: list[str]) -> set[str]:
    """A pattern that is the name of a file, such as x[1].csv, is no glob."""
    found = set[str]()
    for pattern in map(os.path.normpath, patterns):
        named = {path for path in paths if f"{path}/".startswith(f"{pattern}/")}
        found |= named or {path for path in paths if fnmatchcase(path, pattern)}
    return found


def walk(
    site: Site, path: Path, inner: str, skips: Callable[[str], bool] = folders.is_litter
) -> list[folders.FoundFile]:
    for ours in (site.workspace.root, site.workspace.durable):
        if ours.is_relative_to(path.resolve()):
            raise InputError(f"{path} holds the workspace itself", fix="give the folder that has only the files to add")
    return list(folders.walk(path, inner, skips))


def fill(site: Site, draft: Draft, source: str, extract: bool, only: list[str]) -> str:
    """What to record as its source."""
    if hubs.is_hub(source):
        return hubs.fetch(draft, source, only, site.environ)
    if only and not os.path.isdir(source):
        raise InputError("--only picks among the files of a folder or a hub", fix="leave it out")
    if is_url(source):
        if not source.lower().startswith(("http://", "https://")):
            detail = "A source is a path, or begins with https://, http://, hf:// or modelscope://."
            raise InputError(
                f"{source.partition('//')[0]}// is not understood", detail, "download it, and add the file"
            )
        from computeai_hpc.registry.sources import downloads

        (path, name), source = downloads.fetch(draft, source), downloads.shown(source)
    else:
        path, name = existing(source), os.path.basename(source)
    if extract and path.is_file() and archives.SUFFIX.search(name):
        archives.unpack(draft, path, source, site.profile)
    elif is_url(source):
        draft.take(name, path)
    else:
        found = walk(site, path, "" if path.is_dir() else name)
        wanted = select([f.path for f in found if not f.is_folder], only)
        folders.copy(draft, (f for f in found if not only or f.path in wanted), source)
    draft.finish_writing()
    return printable(source)
