"""Deployments by name."""

import re
from pathlib import Path

from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError, InputError, nearest
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Deployment
from computeai_hpc.storage.workspace.layout import Workspace

# A name is part of URLs, of files' names and of a job's name. Providers and routes follow the same rule.
VALID_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}")
NAME_RULE = "A name has up to 48 letters, digits and . _ -, and starts with a letter or digit."

links = DeploymentFolder.links
named = DeploymentFolder.named


def names(workspace: Workspace) -> list[str]:
    """Return the names of all deployments, sorted."""
    return sorted(files.names_in(links(workspace)))


def find(workspace: Workspace, name: str) -> DeploymentFolder:
    """Return the deployment with this name, or raise InputError."""
    folder = named(workspace, name)
    if folder is None:
        fix = nearest(name, names(workspace)) or "computeai deployments"
        raise InputError(f'there is no deployment "{name}"', fix=fix)
    return folder


def make_authority(folder: DeploymentFolder, settings: Deployment) -> None:
    """Make the authority for a deployment's certificates, if it needs one and has none."""
    if settings.tls == "own" and not folder.authority.exists():
        from computeai_hpc.serving.gateway.http import tls

        tls.make_authority(folder)


def store(folder: DeploymentFolder, deployment: Deployment) -> None:
    """Write a deployment's settings, which only its owner may read."""
    make_authority(folder, deployment)
    files.replace(folder.spec, deployment)  # Its folder is private already.
    folder.spec.chmod(0o600)


def discard(folder: DeploymentFolder, name: str) -> None:
    """Delete a deployment's files, and free its name unless another deployment has taken that."""
    holder = named(folder.workspace, name)
    if holder and holder.id == folder.id:
        (links(folder.workspace) / name).unlink(missing_ok=True)
    with log.on_error("the deployment's notices stay in its project's folder", ComputeAIError, OSError):
        projects = {folder.get_settings(job).project_folder for job in folder.revision_jobs().values()}
        for shared in filter(None, projects):
            files.delete_tree(Path(shared, "deployments", folder.id))
    for path in (folder.path, folder.state):
        files.delete_tree(path)
