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

SITE = "site"  # stands for the site's catalogue, wherever a project may be named
NAME = re.compile(r"\w[\w.@+-]{0,63}", re.ASCII)


class _Choice(msgspec.Struct, frozen=True):
    """project.json"""

    format: int
    project: str


def chosen(site: Site) -> str | None:
    choice = files.read(site.workspace.durable / "project.json", _Choice)
    return choice.project if choice else None


def choose(site: Site, project: str | None) -> None:
    path = site.create_workspace().durable / "project.json"
    files.replace(path, _Choice(1, project)) if project else path.unlink(missing_ok=True)


def checked_name(typed: str) -> str:
    """Slurm keeps accounts in lower case."""
    if not NAME.fullmatch(name := typed.strip().lower()):
        raise InputError(f"{typed!r} cannot be a project's name", fix="computeai projects")
    return name


def place(site: Site, project: str) -> Path | None:
    """The folder that the group owns."""
    template = site.profile.site_catalogue if project == SITE else site.profile.project_folder
    return expand(template.replace("{project}", project), site.environ) if template else None


def readable(site: Site, project: str) -> Path | None:
    """Our part of it, if there is one that the user may read."""
    top = place(site, project)
    return top / "computeai" if top and os.access(top / "computeai", os.R_OK | os.X_OK) else None


def _group(path: Path) -> str:
    with suppress(KeyError):
        return grp.getgrgid(path.stat().st_gid).gr_name
    return str(path.stat().st_gid)


def folder(site: Site, project: str, to_write: bool = False) -> Path:
    if (top := place(site, project)) is None:
        key = "site_catalogue" if project == SITE else "project_folder"
        raise InputError(f"this site has no {key.replace('_', ' ')}", fix=f"set {key} in the site's profile")
    if not os.path.isdir(top):
        raise InputError(f'there is no folder for a project "{project}"', f"It would be {top}.", "computeai projects")
    ours = top / "computeai"
    guard = ours if os.path.isdir(ours) else top
    if not os.access(guard, os.R_OK | os.X_OK | (os.W_OK * to_write)):
        title = f"you may not {'add to' if to_write else 'read'} {project}"
        raise InputError(title, f"{guard} is for the Unix group {_group(guard)}.", "ask an admin to add you to it")
    if to_write and guard == top:
        found = top.stat()
        ours.mkdir(mode=0o700, exist_ok=True)
        with suppress(PermissionError):  # another member has just made it
            os.chown(ours, -1, found.st_gid)
        with suppress(PermissionError):
            # A project's folder may be open to all for reading; what is shared here is for members alone.
            ours.chmod(stat.S_IMODE(found.st_mode) | 0o2700 if project == SITE else 0o2770)
    return ours


def group_names() -> list[str]:
    names = []
    for number in {os.getgid(), *os.getgroups()}:
        with suppress(KeyError):
            names.append(grp.getgrgid(number).gr_name)
    return names
