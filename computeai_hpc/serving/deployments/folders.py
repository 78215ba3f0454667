"""Deployments by name."""

from contextlib import suppress
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError, nearest
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Deployment
from computeai_hpc.storage.workspace.layout import Workspace

links = DeploymentFolder.links
named = DeploymentFolder.named


def names(workspace: Workspace) -> list[str]:
    return sorted(files.names_in(links(workspace)))


def find(workspace: Workspace, name: str) -> DeploymentFolder:
    if (folder := named(workspace, name)) is None:
        raise InputError(
            f'there is no deployment "{name}"', fix=nearest(name, names(workspace)) or "computeai deployments"
        )
    return folder


def make_authority(folder: DeploymentFolder, settings: Deployment) -> None:
    """Make the authority for its certificates, if it needs one and has none."""
    if settings.tls == "own" and not folder.authority.exists():
        from computeai_hpc.serving.gateway.http import tls

        tls.make_authority(folder)


def store(folder: DeploymentFolder, deployment: Deployment) -> None:
    make_authority(folder, deployment)
    files.replace(folder.spec, deployment)  # Its folder is private already.
    folder.spec.chmod(0o600)


def discard(folder: DeploymentFolder, name: str) -> None:
    if (holder := named(folder.workspace, name)) and holder.id == folder.id:
        (links(folder.workspace) / name).unlink(missing_ok=True)
    with suppress(ComputeAIError, OSError):
        projects = {folder.settings_of(job).project_folder for job in folder.revision_jobs().values()}
        for shared in filter(None, projects):
            files.delete_tree(Path(shared, "deployments", folder.id))
    for path in (folder.path, folder.state):
        files.delete_tree(path)
