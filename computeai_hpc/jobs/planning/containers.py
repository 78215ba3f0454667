"""Plan a job's containers: their images, and what they see."""

import os
import re
from pathlib import Path

import msgspec

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.cluster.site.settings import expand
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.images import Images
from computeai_hpc.jobs.planning import code
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Container, Inputs


def check_launcher(profile: Profile, launcher: str) -> None:
    if launcher == "mpi" and profile.container_runtime == "pyxis":
        raise InputError(
            "--launcher mpi cannot be used with an image under Pyxis",
            "Each rank gets a Slurm step of its own there, so MPI would see a world of one.",
            "computeai-sbatch, with `srun --mpi=pmix --container-image` in your own script",
        )


def outside(site: Site, frozen: code.Frozen, pinned: Inputs, spec: JobSpec, checkpoints: str | None) -> list[str]:
    """What a container must see."""
    workspace, linked = site.workspace, [entry.target for entry in frozen.entries or [] if os.path.isabs(entry.target)]
    linked += [
        os.path.realpath(path)
        for path in (
            *(pin.path for pin in (*pinned.datasets, *pinned.code, *pinned.models)),
            *map(str, workspace.datasets.glob("*")),
        )
    ]
    named = [text for name, text in (spec.env or {}).items() if re.fullmatch(r"PAI_\w+_DIR", name)]
    disks = [str(expand(text, site.environ) or "") for text in (*site.profile.container_mounts, *pinned.local_disks)]
    every = [str(workspace.root), str(workspace.durable), *linked, *named, *disks, checkpoints or ""]
    return [path for path in every if os.path.isabs(path)]


def plan_containers(
    site: Site,
    specs: list[JobSpec],
    folder: Path,
    seen: list[str],
    earlier: list[Container],
    dry_run: bool,
    notes: list[str],
) -> list[Container | None]:
    seen = sorted({*seen, *(path for container in earlier for path in container.mounts)})
    mounts = [path for path in seen if not any(path.startswith(f"{other}/") for other in seen)]
    images, found, kept = Images(site), list[Container | None](), iter(earlier)
    for spec in specs:
        container = next(kept, None) if spec.image else None
        if container and not os.path.exists(container.path):
            raise InputError(
                f"the job's copy of {container.reference} is gone",
                fix=f"--image {container.reference}, to pull it anew",
            )
        if spec.image and container is None:
            container, more = images.for_job(spec.image, folder, spec.registry_auth, mounts, dry_run)
            notes += more
        found.append(container and msgspec.structs.replace(container, mounts=mounts))
    return found
