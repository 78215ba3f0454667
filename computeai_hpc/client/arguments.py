"""Make the arguments of the client's calls. This runs on the caller's machine, which may be a laptop.

Each function imports what it needs, so that a command loads only the code that it runs.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from computeai_hpc.common import text
from computeai_hpc.errors import InputError

if TYPE_CHECKING:
    from computeai_hpc.client import Client
    from computeai_hpc.cluster.teams.declared import Teams
    from computeai_hpc.common.progress import Watcher
    from computeai_hpc.registry.collection import VersionInfo
    from computeai_hpc.registry.models import CallingOptions


def new_job_id() -> str:
    """Return an id for a job. The caller makes the id, so that a repeated call cannot submit a second job."""
    from computeai_hpc.jobs.submission import naming

    return naming.new_id()


def resolve_model(client: Client, typed: str, folder: str) -> str:
    """Return what the user typed for a model: a name in the registry, a job, a hub's name, or else a full path."""
    return text.model_source(typed, folder, client.models.names(), client.jobs.names())


def add_model(
    client: Client,
    typed: str,
    name: str | None,
    calling: CallingOptions,
    only: list[str],
    description: str,
    project: str | None,
    watcher: Watcher | None = None,
) -> VersionInfo:
    """Add what the user typed to the registry: a path in the folder of `calling`, a URL, or else a job's model."""
    is_path = os.path.lexists(os.path.join(calling.folder, typed))
    job_names = {typed.partition("/")[0], typed.rpartition("@")[0]}
    if is_path or job_names.isdisjoint(client.jobs.names()):
        source = text.resolve_path(typed, calling.folder)
        return client.models.add(
            source, name, calling=calling, only=only, description=description, project=project, watcher=watcher
        )
    if only:
        fix = f"computeai models add $(computeai path {typed.partition('@')[0]})/FILE"
        raise InputError("--only is not for a job", fix=fix)
    return client.models.add_of_job(
        typed, name, calling=calling, description=description, project=project, watcher=watcher
    )


def read_example(file: BinaryIO) -> tuple[str, bytes]:
    """Return the file's name and contents. One byte over the limit is enough for the client to refuse the file."""
    from computeai_hpc.client.types import LARGEST_EXAMPLE

    return os.path.basename(file.name), file.read(LARGEST_EXAMPLE + 1)


def is_image_path(typed: str) -> bool:
    """Return whether the user named an image by its path, rather than by its name in a registry."""
    from computeai_hpc.jobs import images

    return images.is_path(typed)


def read_registry_login(path: Path, image: str) -> tuple[str, str] | None:
    """Return the user and the password that a file holds for an image's registry."""
    from computeai_hpc.jobs import images

    return images.credentials_in(path, image)


def read_teams_file(path: Path) -> Teams:
    """Return the tenants, projects and pools that a teams.toml declares."""
    from computeai_hpc.cluster.teams import declared

    return declared.read(path)


def make_sbatch_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for sbatch, without those of the job that the caller may be running in."""
    from computeai_hpc.jobs.planning import environment

    return environment.for_job(environ)
