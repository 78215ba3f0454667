"""The private files of providers and routes. A router sees a change within a second."""

import re
from pathlib import Path

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec.job import slug
from computeai_hpc.storage.deployments import routing
from computeai_hpc.storage.deployments.records import FORMAT, DeploymentRecord

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}")


def path_of(site: Site, kind: type[DeploymentRecord], name: str) -> Path:
    if not _NAME.fullmatch(name):
        detail = "A name has up to 48 letters, digits and . _ -, and starts with a letter or digit."
        raise InputError(f"{name!r} cannot be a {kind.__name__.lower()}'s name", detail, slug(name))
    (folder := routing.folder_of(site.create_workspace(), kind)).mkdir(mode=0o700, exist_ok=True)
    return folder / f"{name}.json"


def named(site: Site, kind: type[routing.R], name: str) -> routing.R:
    found, unreadable = routing.read_each(site.workspace, kind)
    if name in unreadable:
        raise unreadable[name]
    if name not in found:
        noun = kind.__name__.lower()
        raise InputError(f'there is no {noun} "{name}"', fix=nearest(name, found) or f"computeai {noun}s")
    return found[name]


def if_whole(site: Site, kind: type[routing.R], name: str) -> routing.R | None:
    """Return None for a file that is missing or damaged, which the caller is about to replace or delete."""
    path = path_of(site, kind, name)
    files.refuse_if_newer(path, FORMAT)
    return files.read_if_whole(path, kind)


def remove(site: Site, kind: type[routing.R], name: str) -> routing.R | None:
    """Return what was removed, or None if its file was damaged."""
    _, unreadable = routing.read_each(site.workspace, kind)
    record = if_whole(site, kind, name) if name in unreadable else named(site, kind, name)
    path_of(site, kind, name).unlink(missing_ok=True)
    return record
