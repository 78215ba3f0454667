"""Install a tool from conda-forge, in the build for the GPUs that the job will have."""

import shutil
from pathlib import Path

from computeai_hpc.cluster.site.profile import Tool
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.units import parse_size
from computeai_hpc.registry.sources import room
from computeai_hpc.registry.tools.environments import ANY_BUILD
from computeai_hpc.registry.tools.running import SetUpError, step

# conda would ask the login node's driver, and take the CPU's build where there is none.
_CUDA = {"cu11": "11.8", "cu12": "12.9", "cu13": "13.9"}


def program(site: Site) -> str | None:
    """Return the path of micromamba, mamba or conda, if one is installed."""
    found = (shutil.which(name, path=site.environ.get("PATH")) for name in ("micromamba", "mamba", "conda"))
    return next(filter(None, found), site.environ.get("CONDA_EXE"))


def family(build: str) -> str:
    """Return the key of `conda_builds` for one of PyTorch's builds."""
    return build[:4]


def install(site: Site, name: str, tool: Tool, folder: Path, build: str) -> None:
    """Make a conda environment with the tool in the folder, or raise SetUpError."""
    package = tool.conda
    # The downloads are not kept, since conda would trust them after a purge.
    downloads = folder.with_name(f"downloads-{folder.name}")
    variables = {
        "CONDA_PKGS_DIRS": str(downloads),
        "MAMBA_ROOT_PREFIX": str(downloads),
        "XDG_CACHE_HOME": str(downloads),
    }
    if build != ANY_BUILD:
        if build not in tool.conda_builds:
            raise SetUpError(f"conda-forge has no {build} build of {name}, which these GPUs need.")
        package = f"{tool.conda}=*={tool.conda_builds[build]}"
        variables["CONDA_OVERRIDE_CUDA"] = _CUDA.get(build, "")
    room.check(folder.parent, name, parse_size(tool.size, "size"), tool.files)
    create = [program(site) or "", "create", "-y", "-p", str(folder), "--override-channels", "-c", "conda-forge"]
    try:
        step([*create, package], {**site.environ, **variables})
    finally:
        files.delete_tree(downloads)
