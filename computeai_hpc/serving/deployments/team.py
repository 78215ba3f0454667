"""Deployments as a project's members see them, from the notices that servers leave in its folder."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import InputError
from computeai_hpc.serving.gateway.notices import SHARED_AUTHORITY
from computeai_hpc.storage.deployments.records import Notice


class TeamDeployment(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    owner: str
    state: str
    model: str
    urls: list[str]
    ca_certificate: str | None
    requests: int
    errors: int
    holders: dict[str, int]  # requests, by the holder of the key


def folder_for(site: Site, project: str | None, deployment_id: str) -> str | None:
    """None where the project has no folder that the user may write in."""
    with suppress(InputError, OSError):
        if project:
            top = projects.folder(site, project, to_write=True)
            files.make_shared(top / "deployments" / deployment_id, top)
            return str(top)
    return None


def _state(alive: list[Notice]) -> str:
    if any(notice.state == "ready" for notice in alive):
        return "READY"
    return "STARTING" if alive else "STOPPED"


def _combined(folder: Path) -> TeamDeployment | None:
    with suppress(PermissionError):
        notices = [one for name in files.names_in(folder) if (one := files.read_if_whole(folder / name, Notice))]
        if last := max(notices, key=lambda notice: notice.time, default=None):
            alive = [notice for notice in notices if notice.is_alive]
            urls = sorted(notice.url for notice in alive if notice.state == "ready")
            return TeamDeployment(
                name=last.name,
                owner=last.owner,
                state=_state(alive),
                model=last.model,
                urls=urls,
                ca_certificate=str(authority) if (authority := folder / SHARED_AUTHORITY).exists() else None,
                requests=sum(notice.requests for notice in notices),
                errors=sum(notice.errors for notice in notices),
                holders=dict(sum((Counter(notice.holders) for notice in notices), Counter[str]())),
            )
    return None


def list_for_project(site: Site, project: str) -> list[TeamDeployment]:
    top = projects.folder(site, projects.checked_name(project)) / "deployments"
    return list(filter(None, (_combined(top / name) for name in sorted(files.names_in(top)))))
