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
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.registry.tools import conda_install, environments, pip_install
from computeai_hpc.registry.tools.builds import Hardware
from computeai_hpc.registry.tools.environments import ANY_BUILD
from computeai_hpc.registry.tools.running import SetUpError
from computeai_hpc.spec.plan import Resources


class ToolInstall(NamedTuple):
    """Where a tool is. With neither a folder nor an image, its program is on PATH."""

    programs: str | None = None  # This is its bin folder.
    image: str | None = None
    is_due: bool = False  # The tool has yet to be set up.


@cache
def _bundled() -> dict[str, Tool]:
    return msgspec.convert(tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")), dict[str, Tool])


def known(site: Site) -> dict[str, Tool]:
    """Return the tools of tools.toml and the site's own engines, by name."""
    return _bundled() | site.profile.engines


def _suggest_setting(name: str) -> str:
    return f'tools = {{ "{name}" = "ENVIRONMENT OR IMAGE" }} in ~/.config/computeai/config.toml'


def _find_configured(site: Site, name: str, named: str) -> ToolInstall:
    if "://" in named:
        return ToolInstall(image=named)
    path = expand(named, site.environ)
    if path is None or not path.is_absolute() or not path.exists():
        detail = f"That is the setting in {site.settings.sources['tools']}."
        raise InputError(f'there is no {name} at "{named}"', detail, "a full path, or a docker:// reference")
    if path.is_file() or (path / "etc/passwd").exists():  # An image is a file, or an unpacked folder.
        return ToolInstall(image=str(path))
    return ToolInstall(str(path / "bin" if (path / "bin").is_dir() else path))


def provided(site: Site, name: str) -> ToolInstall | None:
    """Return the place that the site or the user has for the tool, or None if it is ours to set up."""
    tool = known(site)[name]
    if name in site.profile.tools:
        return _find_configured(site, name, site.profile.tools[name])
    if tool.requirements:
        return None
    has_own_program = tool.command and not tool.command[0].startswith("python")
    if has_own_program and (found := shutil.which(tool.command[0], path=site.environ.get("PATH"))):
        return ToolInstall(os.path.dirname(found))
    if name in site.profile.engines and not tool.conda:
        return ToolInstall()
    if not tool.conda:
        raise InputError(f"{name} is not installed here", fix=_suggest_setting(name))
    return None


def unfitted(site: Site, name: str) -> ToolInstall:
    """Return a place that marks the tool as ours to set up, for as long as the GPUs are not known."""
    link = environments.link_for(site.workspace, name, known(site)[name], ANY_BUILD)
    return ToolInstall(str(link / "bin"), is_due=True)


def _list_builds(tool: Tool, hardware: Hardware) -> list[str]:
    """Return the builds that a new set-up may have, the best first."""
    if tool.cuda:
        return [f"cu{tool.cuda}0"]
    if tool.requirements:
        return hardware.builds()
    if not tool.conda_builds:
        return [ANY_BUILD]
    # Unlike PyTorch, a program that is built for CUDA may not start on a node with no driver.
    if not hardware.wants_gpus:
        return ["cpu"]
    return list(map(conda_install.family, hardware.builds()))


def _is_usable_build(tool: Tool, build: str, hardware: Hardware) -> bool:
    if build == ANY_BUILD or tool.cuda:
        return True
    if tool.requirements:
        return hardware.can_use(build)
    return build in _list_builds(tool, hardware)


def _parse_release(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")[:2]))


def _refuse_unless_installable(site: Site, name: str, tool: Tool) -> None:
    if not tool.requirements and not conda_install.program(site):
        detail = f"With conda or micromamba on PATH, {tool.conda} would come from conda-forge."
        raise InputError(f"{name} is not installed here", detail, _suggest_setting(name))
    library, version = platform.libc_ver()
    if tool.glibc and library == "glibc" and _parse_release(version) < _parse_release(tool.glibc):
        raise InputError(
            f"{' '.join(tool.requirements)} cannot be installed on this system",
            f"Its wheels need glibc {tool.glibc}, and this system has {version}. An image brings its own.",
            f"--image docker://AN-IMAGE-OF-{name.upper()}; or {_suggest_setting(name)}",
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
    place = provided(site, name)
    if place is not None:
        return place
    tool = known(site)[name]
    hardware = Hardware(site, gpus, asked)
    _refuse_unless_it_can_run(name, tool, hardware)
    for link, build in environments.existing(site.workspace, name, tool):
        if _is_usable_build(tool, build, hardware) and environments.is_whole(link):
            return ToolInstall(str(link / "bin"))
    _refuse_unless_installable(site, name, tool)
    link = environments.link_for(site.workspace, name, tool, _list_builds(tool, hardware)[0])
    return ToolInstall(str(link / "bin"), is_due=True)


def _install(site: Site, name: str, tool: Tool, folder: Path, builds: list[str]) -> str:
    """Return the build that was installed."""
    try:
        if tool.requirements:
            return pip_install.PipInstaller(site, name, tool, folder).install(builds)
        conda_install.install(site, name, tool, folder, builds[0])
    except SetUpError as error:
        raise ComputeAIError(f"{name} could not be set up", str(error), f"again; or {_suggest_setting(name)}") from None
    return builds[0]


def prepare(
    site: Site, name: str, meter: ProgressMeter, gpus: int | None = None, asked: Resources | None = None
) -> ToolInstall:
    """Do as `find`, and set the tool up if it is missing, has lost files, or does not suit the GPUs."""
    place = find(site, name, gpus, asked)
    if not place.is_due:
        return place
    workspace = site.create_workspace()
    tool = known(site)[name]
    builds = _list_builds(tool, Hardware(site, gpus, asked))
    with environments.new_folder(environments.link_for(workspace, name, tool, builds[0])) as folder:
        meter.announce(f"setting up {name}; that takes minutes, and gigabytes in {folder.parent}")
        build = _install(site, name, tool, folder, builds)
        link = environments.link_for(workspace, name, tool, build)
        environments.seal(folder, link)
    return ToolInstall(str(link / "bin"))
