"""Deployments as a project's members see them, from the notices that servers leave in its folder."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.errors import InputError
from computeai_hpc.serving.gateway.notices import SHARED_AUTHORITY
from computeai_hpc.storage.deployments.records import Notice


class TeamDeployment(msgspec.Struct, frozen=True, kw_only=True):
    """A deployment as every member of its project may see it."""

    name: str
    owner: str
    state: str
    model: str
    urls: list[str]
    ca_certificate: str | None
    requests: int
    errors: int
    holders: dict[str, int]  # requests, by the holder of the key


def prepare_project_folder(site: Site, project: str | None, deployment_id: str) -> str | None:
    """Make a place for a deployment's notices. Return the project's folder, or None if the user cannot write there."""
    if not project:
        return None
    try:
        top = projects.folder(site, project, to_write=True)
        files.make_shared(top / "deployments" / deployment_id, top)
    except (InputError, OSError) as error:
        log.debug("the members of %s will not see this deployment: %s", project, error)
        return None
    return str(top)


def _find_state(alive: list[Notice]) -> str:
    if any(notice.state == "ready" for notice in alive):
        return "READY"
    return "STARTING" if alive else "STOPPED"


def _read_notices(folder: Path) -> list[Notice]:
    notices = (files.read_if_whole(folder / name, Notice) for name in files.names_in(folder))
    return [notice for notice in notices if notice]


def _combine_notices(folder: Path) -> TeamDeployment | None:
    """Return the deployment whose servers leave their notices in this folder, or None if there are none."""
    notices = _read_notices(folder)
    if not notices:
        return None
    latest = max(notices, key=lambda notice: notice.time)
    alive = [notice for notice in notices if notice.is_alive]
    authority = folder / SHARED_AUTHORITY
    return TeamDeployment(
        name=latest.name,
        owner=latest.owner,
        state=_find_state(alive),
        model=latest.model,
        urls=sorted(notice.url for notice in alive if notice.state == "ready"),
        ca_certificate=str(authority) if authority.exists() else None,
        requests=sum(notice.requests for notice in notices),
        errors=sum(notice.errors for notice in notices),
        holders=dict(sum((Counter(notice.holders) for notice in notices), Counter[str]())),
    )


def list_for_project(site: Site, project: str) -> list[TeamDeployment]:
    """Return the deployments of a project's members."""
    top = projects.folder(site, projects.checked_name(project)) / "deployments"
    deployments = []
    for name in sorted(files.names_in(top)):
        with suppress(PermissionError):  # Its owner has closed the folder to the other members.
            if deployment := _combine_notices(top / name):
                deployments.append(deployment)
    return deployments
