"""Find another member's deployment in a project's folder, and follow its servers by their notices.

Any member can write there. So a notice counts only if its file belongs to the user whom it names.
"""

import os
import pwd
import re
import stat
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import list_readable_projects
from computeai_hpc.common import files
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.serving.deployments import folders
from computeai_hpc.storage.deployments.folder import list_server_files
from computeai_hpc.storage.deployments.records import Deployment, Directory, Notice

_REFERENCE = re.compile(r"((?P<project>[^:]+):)?(?P<name>[^:@]+)(@(?P<owner>[^:]+))?")
_LARGEST_NOTICE = 2**20


class SharedDeployment(msgspec.Struct, frozen=True, kw_only=True):
    """One deployment of one member. Another that takes its name later is not this one."""

    project: str
    name: str
    owner: str
    id: str

    def __str__(self) -> str:
        return f"{self.project}:{self.name}@{self.owner}"


def _read_notice(path: Path) -> Notice | None:
    """Return a notice, unless it is damaged, is not its owner's, or was written for another deployment."""
    with suppress(FileNotFoundError, PermissionError, msgspec.DecodeError, KeyError, ValueError):
        if path.is_symlink() or not stat.S_ISREG(files.stat_afresh(path).st_mode):
            return None
        with files.opened(path) as file:
            writer = os.fstat(file.fileno()).st_uid
            notice = msgspec.json.decode(file.read(_LARGEST_NOTICE), type=Notice)
        if pwd.getpwnam(notice.owner).pw_uid == writer and notice.id == path.parent.name:
            return notice
    return None


def _read_notices(folder: Path) -> list[Notice]:
    """Return the notices of a deployment's recent servers, the newest first."""
    with suppress(PermissionError, NotADirectoryError):
        notices = filter(None, map(_read_notice, list_server_files(folder)))
        return sorted(notices, key=lambda notice: -notice.time)
    return []


def _list_deployments(site: Site, project: str) -> list[SharedDeployment]:
    """Return a project's deployments. Of those that one member has made under one name, only the newest counts."""
    top = projects.folder(site, project) / "deployments"
    notices = [notice for name in files.names_in(top) for notice in _read_notices(top / name)]
    newest = {(notice.name, notice.owner): notice.id for notice in sorted(notices, key=lambda notice: notice.time)}
    return [SharedDeployment(project=project, name=name, owner=owner, id=id_) for (name, owner), id_ in newest.items()]


def find(site: Site, typed: str) -> SharedDeployment | None:
    """Return the deployment that [PROJECT:]NAME[@OWNER] names, or None for a plain name that is no other member's."""
    parts = _REFERENCE.fullmatch(typed)
    if parts is None or folders.named(site.workspace, typed):
        return None
    names = [projects.checked_name(parts["project"])] if parts["project"] else list_readable_projects(site)
    known = [one for project in names if project != projects.SITE for one in _list_deployments(site, project)]
    found = [one for one in known if one.name == parts["name"] and parts["owner"] in (None, one.owner)]
    if len(found) > 1:
        raise InputError(f'several deployments are called "{typed}"', fix=" or ".join(sorted(map(str, found))))
    if found:
        return found[0]
    if typed == parts["name"]:
        return None
    detail = "Members see a deployment that was made with --project, once its first server has started."
    fix = nearest(typed, map(str, known)) or f"computeai deployments --project {parts['project'] or 'PROJECT'}"
    raise InputError(f'there is no deployment "{typed}"', detail, fix)


def is_own(site: Site, shared: SharedDeployment) -> bool:
    """Return whether the deployment is in this user's own workspace, so that no key is needed."""
    folder = folders.named(site.workspace, shared.name)
    return folder is not None and folder.id == shared.id


def read_directory(site: Site, shared: SharedDeployment) -> Directory:
    """Return what a member needs in order to reach a deployment. Raises InputError once it has been removed."""
    folder = projects.folder(site, projects.checked_name(shared.project)) / "deployments" / shared.id
    notices = [notice for notice in _read_notices(folder) if notice.owner == shared.owner]
    if not notices:
        raise InputError(f"{shared} has been removed", fix=f"computeai deployments --project {shared.project}")
    latest = notices[0]
    servers = [notice.server for notice in notices if notice.server]
    deployment = Deployment(
        name=shared.name,
        id=shared.id,
        time=latest.time,
        secret="",
        kind=latest.kind,
        request_limit=latest.request_limit,
        no_tls=not any(server.certificate for server in servers if server.is_alive or server is latest.server),
        owner=shared.owner,
        project=shared.project,
    )
    return Directory(
        deployment=deployment,
        servers=[server for server in servers if server.is_ready and server.certificate],
        leaving=[server for server in servers if server.state == "leaving"],
        keys={},
        is_over=False,
        is_shared=True,
    )
