"""Plan a job's containers: their images, and what they see."""

import os
import re

import msgspec

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.settings import expand
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.images import Images
from computeai_hpc.jobs.planning import code
from computeai_hpc.jobs.planning.plan import JobRequest
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.launchers import LAUNCHERS
from computeai_hpc.spec.plan import Container, Inputs


def check_launcher(profile: Profile, launcher: str) -> None:
    """Refuse a launcher that cannot work with the site's container runtime."""
    if LAUNCHERS[launcher].needs_one_step and profile.container_runtime == "pyxis":
        raise InputError(
            f"--launcher {launcher} cannot be used with an image under Pyxis",
            "Each rank gets a Slurm step of its own there, so MPI would see a world of one.",
            "computeai-sbatch, with `srun --mpi=pmix --container-image` in your own script",
        )


def list_needed_paths(
    site: Site, spec: JobSpec, frozen: code.Frozen, pinned: Inputs, checkpoint_folder: str | None
) -> list[str]:
    """Return the paths outside the project that a container must see."""
    workspace = site.workspace
    paths = [str(workspace.root), str(workspace.durable), checkpoint_folder or ""]
    paths += [entry.target for entry in frozen.entries or []]
    paths += [os.path.realpath(pin.path) for pin in (*pinned.datasets, *pinned.code, *pinned.models)]
    paths += map(os.path.realpath, workspace.datasets.glob("*"))
    paths += _list_openpai_folders(spec)
    for text in (*site.profile.container_mounts, *pinned.local_disks):
        paths.append(str(expand(text, site.environ) or ""))
    return list(filter(os.path.isabs, paths))


def _list_openpai_folders(spec: JobSpec) -> list[str]:
    variables = spec.env or {}
    return [value for name, value in variables.items() if re.fullmatch(r"PAI_\w+_DIR", name)]


def _choose_mounts(visible: list[str], kept: list[Container]) -> list[str]:
    """Return the fewest folders that hold these paths, and all that the earlier containers saw."""
    paths = set(visible)
    for container in kept:
        paths.update(container.mounts)
    return [path for path in sorted(paths) if not any(path.startswith(f"{other}/") for other in paths)]


def plan_containers(
    site: Site, request: JobRequest, specs: list[JobSpec], visible: list[str]
) -> tuple[list[Container | None], list[str]]:
    """Return a container for each of `specs` that has an image, and notes. A resumed job keeps its images."""
    kept = list(request.kept.containers) if request.kept else []
    mounts = _choose_mounts(visible, kept)
    images = Images(site)
    containers: list[Container | None] = []
    notes = []
    for spec in specs:
        container = None
        if spec.image and kept:
            container = _reuse(kept.pop(0), mounts)
        elif spec.image:
            auth = spec.registry_auth
            container, image_notes = images.for_job(spec.image, request.folder, auth, mounts, request.dry_run)
            notes += image_notes
        containers.append(container)
    return containers, notes


def _reuse(container: Container, mounts: list[str]) -> Container:
    if not os.path.exists(container.path):
        fix = f"--image {container.reference}, to pull it anew"
        raise InputError(f"the job's copy of {container.reference} is gone", fix=fix)
    return msgspec.structs.replace(container, mounts=mounts)
