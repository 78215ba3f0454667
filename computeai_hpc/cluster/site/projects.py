"""A project's folder, which Unix guards, and the project that the user has chosen."""

import grp
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.cluster.site.settings import expand
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import InputError

SITE = "site"  # It stands for the site's catalogue, wherever a project may be named.
NAME = re.compile(r"\w[\w.@+-]{0,63}", re.ASCII)


class _ChosenProject(msgspec.Struct, frozen=True):
    """The contents of project.json."""

    format: int
    project: str


def chosen(site: Site) -> str | None:
    """Return the project that the user has chosen with `projects use`."""
    choice = files.read(site.workspace.durable / "project.json", _ChosenProject)
    return choice.project if choice else None


def choose(site: Site, project: str | None) -> None:
    """Remember the user's choice of project, or with None forget it."""
    path = site.create_workspace().durable / "project.json"
    if project:
        files.replace(path, _ChosenProject(1, project))
    else:
        path.unlink(missing_ok=True)


def checked_name(typed: str) -> str:
    """Return a project's name in lower case, as Slurm keeps accounts. Refuse text that cannot be a name."""
    name = typed.strip().lower()
    if not NAME.fullmatch(name):
        raise InputError(f"{typed!r} cannot be a project's name", fix="computeai projects")
    return name


def locate_group_folder(site: Site, project: str) -> Path | None:
    """Return the folder that the project's Unix group owns, if the site has such folders. It may not exist."""
    template = site.profile.site_catalogue if project == SITE else site.profile.project_folder
    return expand(template.replace("{project}", project), site.environ) if template else None


def readable(site: Site, project: str) -> Path | None:
    """Return our part of the project's folder, if it exists and the user may read it."""
    group_folder = locate_group_folder(site, project)
    if group_folder and os.access(group_folder / "computeai", os.R_OK | os.X_OK):
        return group_folder / "computeai"
    return None


def folder(site: Site, project: str, to_write: bool = False) -> Path:
    """Return our part of the project's folder, and make it if it is to be written. Refuse a user who has no access."""
    group_folder = locate_group_folder(site, project)
    if group_folder is None:
        key = "site_catalogue" if project == SITE else "project_folder"
        raise InputError(f"this site has no {key.replace('_', ' ')}", fix=f"set {key} in the site's profile")
    if not os.path.isdir(group_folder):
        detail = f"The folder would be {group_folder}."
        raise InputError(f'there is no folder for a project "{project}"', detail, "computeai projects")
    ours = group_folder / "computeai"
    if os.path.isdir(ours):
        _require_access(ours, project, to_write)
        return ours
    _require_access(group_folder, project, to_write)
    if to_write:
        _make_our_part(ours, project)
    return ours


def list_unix_groups() -> list[str]:
    """Return the names of the user's Unix groups."""
    names = []
    for group_id in {os.getgid(), *os.getgroups()}:
        with suppress(KeyError):  # A group need not have a name.
            names.append(grp.getgrgid(group_id).gr_name)
    return names


def _require_access(path: Path, project: str, to_write: bool) -> None:
    mode = os.R_OK | os.X_OK
    if to_write:
        mode |= os.W_OK
    if not os.access(path, mode):
        action = "add to" if to_write else "read"
        detail = f"{path} is for the Unix group {_name_group(path)}."
        raise InputError(f"you may not {action} {project}", detail, "ask an admin to add you to that group")


def _name_group(path: Path) -> str:
    group_id = path.stat().st_gid
    try:
        return grp.getgrgid(group_id).gr_name
    except KeyError:
        return str(group_id)


def _make_our_part(ours: Path, project: str) -> None:
    parent = ours.parent.stat()
    # A project's folder may be open to all for reading, but what is shared in our part is for members alone.
    mode = (stat.S_IMODE(parent.st_mode) | 0o2700) if project == SITE else 0o2770
    ours.mkdir(mode=0o700, exist_ok=True)
    # These are refused if another member has just made the folder.
    with suppress(PermissionError):
        os.chown(ours, -1, parent.st_gid)
    with suppress(PermissionError):
        ours.chmod(mode)
