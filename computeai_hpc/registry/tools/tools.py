"""Find a tool's environment or image; or set it up on scratch, from the login node."""

import os
import platform
import shutil
import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.site.profile import Tool
from computeai_hpc.cluster.site.settings import expand
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.registry.tools import conda_install, environments, pip_install
from computeai_hpc.registry.tools.builds import Hardware
from computeai_hpc.registry.tools.environments import ANY_BUILD
from computeai_hpc.registry.tools.running import SetUpError
from computeai_hpc.spec.plan import Resources


class ToolInstall(NamedTuple):
    programs: str | None = None  # its bin folder
    image: str | None = None
    is_due: bool = False  # it has yet to be set up


@cache
def _bundled() -> dict[str, Tool]:
    return msgspec.convert(tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")), dict[str, Tool])


def known(site: Site) -> dict[str, Tool]:
    return _bundled() | site.profile.engines


def _setting(name: str) -> str:
    return f'tools = {{ "{name}" = "ENVIRONMENT OR IMAGE" }} in ~/.config/computeai/config.toml'


def _named(site: Site, name: str, named: str) -> ToolInstall:
    if "://" in named:
        return ToolInstall(image=named)
    if (path := expand(named, site.environ)) is None or not path.is_absolute() or not path.exists():
        detail = f"That is the setting in {site.settings.sources['tools']}."
        raise InputError(f'there is no {name} at "{named}"', detail, "a full path, or a docker:// reference")
    if path.is_file() or (path / "etc/passwd").exists():
        return ToolInstall(image=str(path))
    return ToolInstall(str(path / "bin" if (path / "bin").is_dir() else path))


def provided(site: Site, name: str) -> ToolInstall | None:
    """Return the place that the site or the user has for the tool, or None if it is ours to set up."""
    tool = known(site)[name]
    if (named := site.profile.tools.get(name)) is not None:
        return _named(site, name, named)
    if tool.requirements:
        return None
    has_own_program = tool.command and not tool.command[0].startswith("python")
    if has_own_program and (found := shutil.which(tool.command[0], path=site.environ.get("PATH"))):
        return ToolInstall(os.path.dirname(found))
    if name in site.profile.engines and not tool.conda:
        return ToolInstall()
    if not tool.conda:
        raise InputError(f"{name} is not installed here", fix=_setting(name))
    return None


def unfitted(site: Site, name: str) -> ToolInstall:
    """Return a place that marks the tool as ours to set up, for as long as the GPUs are not known."""
    link = environments.link_for(site.workspace, name, known(site)[name], ANY_BUILD)
    return ToolInstall(str(link / "bin"), is_due=True)


def _builds(tool: Tool, hardware: Hardware) -> list[str]:
    """Return the builds that a new set-up may have, the best first."""
    if tool.cuda:
        return [f"cu{tool.cuda}0"]
    if tool.requirements:
        return hardware.builds()
    if not tool.conda_builds:
        return [ANY_BUILD]
    # Unlike PyTorch, a program that is built for CUDA may not start on a node with no driver.
    return list(map(conda_install.family, hardware.builds())) if hardware.wants_gpus else ["cpu"]


def _will_do(tool: Tool, build: str, hardware: Hardware) -> bool:
    if build == ANY_BUILD or tool.cuda:
        return True
    return hardware.can_use(build) if tool.requirements else build in _builds(tool, hardware)


def _release(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")[:2]))


def _refuse_unless_installable(site: Site, name: str, tool: Tool) -> None:
    if not tool.requirements and not conda_install.program(site):
        detail = f"With conda or micromamba on PATH, {tool.conda} would come from conda-forge."
        raise InputError(f"{name} is not installed here", detail, _setting(name))
    library, version = platform.libc_ver()
    if tool.glibc and library == "glibc" and _release(version) < _release(tool.glibc):
        raise InputError(
            f"{' '.join(tool.requirements)} cannot be installed on this system",
            f"Its wheels need glibc {tool.glibc}, and this system has {version}. An image brings its own.",
            f"--image docker://AN-IMAGE-OF-{name.upper()}; or {_setting(name)}",
        )


def _refuse_unless_it_can_run(name: str, tool: Tool, hardware: Hardware) -> None:
    if tool.cuda and (objection := hardware.objection_to_cuda(tool.cuda)):
        raise InputError(
            f"{' '.join(tool.requirements)} is built for NVIDIA GPUs with CUDA {tool.cuda}, and cannot run here",
            objection,
            f"other GPUs; --engine transformers; or --image with a {name} that is built for these GPUs",
        )


def find(site: Site, name: str, gpus: int | None = None, asked: Resources | None = None) -> ToolInstall:
    """Return where the tool is, or will be. Nothing is set up yet.

    `gpus` is how many the job has, if that is known, and `asked` tells their type.
    """
    if (place := provided(site, name)) is not None:
        return place
    tool = known(site)[name]
    hardware = Hardware(site, gpus, asked)
    _refuse_unless_it_can_run(name, tool, hardware)
    for link, build in environments.existing(site.workspace, name, tool):
        if _will_do(tool, build, hardware) and environments.is_whole(link):
            return ToolInstall(str(link / "bin"))
    _refuse_unless_installable(site, name, tool)
    link = environments.link_for(site.workspace, name, tool, _builds(tool, hardware)[0])
    return ToolInstall(str(link / "bin"), is_due=True)


def _install(site: Site, name: str, tool: Tool, folder: Path, builds: list[str]) -> str:
    """Return the build that was installed."""
    try:
        if tool.requirements:
            return pip_install.Installer(site, name, tool, folder).install(builds)
        conda_install.install(site, name, tool, folder, builds[0])
    except SetUpError as error:
        raise ComputeAIError(f"{name} could not be set up", str(error), f"again; or {_setting(name)}") from None
    return builds[0]


def prepare(
    site: Site, name: str, meter: ProgressMeter, gpus: int | None = None, asked: Resources | None = None
) -> ToolInstall:
    """Do as `find`, and set the tool up if it is missing, has lost files, or does not suit the GPUs."""
    if not (place := find(site, name, gpus, asked)).is_due:
        return place
    workspace = site.create_workspace()
    tool = known(site)[name]
    builds = _builds(tool, Hardware(site, gpus, asked))
    planned = environments.link_for(workspace, name, tool, builds[0])
    folder = planned.with_name(f"{planned.name}.{os.urandom(4).hex()}")
    folder.parent.mkdir(exist_ok=True)
    meter.announce(f"setting up {name}; that takes minutes, and gigabytes in {folder.parent}")
    try:
        link = environments.link_for(workspace, name, tool, _install(site, name, tool, folder, builds))
        environments.seal(folder, link)
    except BaseException:
        files.delete_tree(folder)
        raise
    return ToolInstall(str(link / "bin"))
