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


def suggest_name(source: str) -> str:
    """Return the name that a version from this source gets unless the user gives one."""
    path = source
    if is_url(source):
        path = re.split(r"[?#]|@[^/]*$", source)[0].rstrip("/")  # This drops a query, a fragment or a revision.
    name = os.path.basename(path)
    if os.path.isdir(source):
        return as_name(name)
    # An archive's suffix may have two parts, as .tar.gz has, so it is first made into one.
    return as_name(os.path.splitext(archives.SUFFIX.sub(".archive", name))[0])


def check_exists(source: str) -> Path:
    """Return the source as a path, or raise InputError with the name that may have been meant."""
    path = Path(source)
    if path.exists():
        return path
    meant = None
    if os.access(path.parent, os.R_OK) and path.parent.is_dir():
        meant = nearest(path.name, os.listdir(path.parent))
    raise InputError(f"there is no {path}", fix=str(path.with_name(meant)) if meant else "check the path")


def make_resume_key(source: str) -> str:
    """Return what an interrupted add must have in common with this one, for this one to go on from it."""
    if is_url(source):
        return source
    path = check_exists(source)
    return f"{source} {manifest.make_stamp(path.stat())}" if path.is_file() else source


def matches(path: str, patterns: list[str]) -> bool:
    """Return whether a path matches any pattern. A pattern is a path, a folder, or a glob."""
    tidy = (os.path.normpath(pattern) for pattern in patterns)
    return any(f"{path}/".startswith(f"{pattern}/") or fnmatchcase(path, pattern) for pattern in tidy)


def select(paths: list[str], patterns: list[str]) -> set[str]:
    """Return the paths that match any pattern. A pattern that is a file's name, such as x[1].csv, is no glob."""
    found = set[str]()
    for pattern in map(os.path.normpath, patterns):
        named = {path for path in paths if f"{path}/".startswith(f"{pattern}/")}
        found |= named or {path for path in paths if fnmatchcase(path, pattern)}
    return found


def walk(
    site: Site, path: Path, inner: str, skips: Callable[[str], bool] = folders.is_litter
) -> list[folders.FoundFile]:
    """List the files of a path, named as if they lay under `inner`. Refuse a path that holds the workspace."""
    for ours in (site.workspace.root, site.workspace.durable):
        if ours.is_relative_to(path.resolve()):
            raise InputError(f"{path} holds the workspace itself", fix="give the folder that has only the files to add")
    return list(folders.walk(path, inner, skips))


def fill(site: Site, draft: Draft, source: str, extract: bool, only: list[str]) -> str:
    """Fill a draft from a source, and return what to record as the version's source."""
    if hubs.is_hub(source):
        return hubs.fetch(draft, source, only, site.environ)
    if only and not os.path.isdir(source):
        raise InputError("--only picks among the files of a folder or a hub", fix="leave out --only")
    if is_url(source):
        source = _fill_from_url(site, draft, source, extract)
    else:
        _fill_from_path(site, draft, source, extract, only)
    draft.finish_writing()
    return printable(source)


def _fill_from_url(site: Site, draft: Draft, url: str, extract: bool) -> str:
    """Download into the draft, and return the URL without its secrets."""
    if not url.lower().startswith(("http://", "https://")):
        detail = "A source is a path, or begins with https://, http://, hf:// or modelscope://."
        raise InputError(f"{url.partition('//')[0]}// is not understood", detail, "download it, and add the file")
    from computeai_hpc.registry.sources import downloads

    path, name = downloads.fetch(draft, url)
    label = downloads.hide_secrets(url)
    if extract and archives.SUFFIX.search(name):
        archives.unpack(draft, path, label, site.profile)
    else:
        draft.take(name, path)
    return label


def _fill_from_path(site: Site, draft: Draft, source: str, extract: bool, only: list[str]) -> None:
    path = check_exists(source)
    name = os.path.basename(source)
    if extract and path.is_file() and archives.SUFFIX.search(name):
        archives.unpack(draft, path, source, site.profile)
        return
    found = walk(site, path, "" if path.is_dir() else name)
    if only:
        wanted = select([file.path for file in found if not file.is_folder], only)
        found = [file for file in found if file.path in wanted]
    folders.copy(draft, found, source)
