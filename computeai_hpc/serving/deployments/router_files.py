"""The private files of providers and routes. A router sees a change within a second."""

from pathlib import Path

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.serving.deployments.folders import NAME_RULE, VALID_NAME
from computeai_hpc.spec.job import slug
from computeai_hpc.storage.deployments import routing
from computeai_hpc.storage.deployments.records import FORMAT, DeploymentRecord


def prepare_path(site: Site, record_type: type[DeploymentRecord], name: str) -> Path:
    """Return the file for a provider or a route of this name, and make its private folder."""
    if not VALID_NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot be a {record_type.__name__.lower()}'s name", NAME_RULE, slug(name))
    folder = routing.get_folder(site.create_workspace(), record_type)
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder / f"{name}.json"


def find(site: Site, record_type: type[routing.R], name: str) -> routing.R:
    """Return the provider or route with this name, or raise an error."""
    found, unreadable = routing.read_each(site.workspace, record_type)
    if name in unreadable:
        raise unreadable[name]
    if name not in found:
        noun = record_type.__name__.lower()
        raise InputError(f'there is no {noun} "{name}"', fix=nearest(name, found) or f"computeai {noun}s")
    return found[name]


def read_if_whole(site: Site, record_type: type[routing.R], name: str) -> routing.R | None:
    """Return None for a file that is missing or damaged, which the caller is about to replace or delete."""
    path = prepare_path(site, record_type, name)
    files.refuse_if_newer(path, FORMAT)
    return files.read_if_whole(path, record_type)


def remove(site: Site, record_type: type[routing.R], name: str) -> routing.R | None:
    """Return what was removed, or None if its file was damaged."""
    _, unreadable = routing.read_each(site.workspace, record_type)
    record = read_if_whole(site, record_type, name) if name in unreadable else find(site, record_type, name)
    prepare_path(site, record_type, name).unlink(missing_ok=True)
    return record
