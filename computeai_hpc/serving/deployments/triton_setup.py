"""Find Triton, or set it up on the login node."""

import os
import platform
import shutil
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.cluster.site.profile import Tool
from computeai_hpc.cluster.site.settings import expand
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.images import Images
from computeai_hpc.registry.sources import room
from computeai_hpc.registry.tools import environments
from computeai_hpc.registry.tools.running import SetUpError
from computeai_hpc.serving.deployments import triton_wheel
from computeai_hpc.serving.gateway.triton import start_command
from computeai_hpc.storage.deployments.records import TritonInstall

_AN_IMAGE = "an NGC tritonserver image, as `triton` in ~/.config/computeai/config.toml"
# Triton needs this much room while it is being set up with a C library of its own.
_MOST_BYTES = 1500 * 2**20
_MOST_FILES = 15_000


def _get_own_link(site: Site) -> Path:
    tool = Tool(requirements=[triton_wheel.WHEEL, *triton_wheel.LIBRARIES])
    return environments.link_for(site.workspace, "triton", tool, environments.ANY_BUILD)


def _find_named(site: Site, named: str) -> TritonInstall:
    """Return the Triton that the profile names, which is an image, a program, or a folder with the wheel."""
    runtime = site.profile.container_runtime
    if "://" in named or "#" in named:
        return TritonInstall(kind=runtime, path=named)
    path = expand(shutil.which(named, path=site.environ.get("PATH")) or named, site.environ)
    if path is None or not path.is_absolute() or not path.exists():
        detail = f"That is the setting in {site.settings.sources['triton']}."
        raise InputError(f'there is no Triton at "{named}"', detail, "a full path")
    if start_command.wheel_server(path).exists():
        return TritonInstall(kind="wheel", path=str(path))
    is_image = path.is_dir() or path.suffix in (".sif", ".sqsh", ".simg")
    return TritonInstall(kind=runtime if is_image else "program", path=str(path))


def choose(site: Site) -> TritonInstall:
    """Return the Triton to use, or refuse where none can run. Nothing is set up yet."""
    # Version 1 of the workspace kept it in the durable folder.
    stored = site.workspace.durable / "triton" / triton_wheel.WHEEL.replace("==", "-")
    if site.profile.triton is not None:
        engine = _find_named(site, site.profile.triton)
    elif found := shutil.which("tritonserver", path=site.environ.get("PATH")):
        engine = TritonInstall(kind="program", path=found)
    elif platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        detail = f"This is {platform.system()} on {platform.machine()}."
        raise InputError("Triton's wheel needs Linux on x86-64 or Arm", detail, _AN_IMAGE)
    else:
        engine = TritonInstall(kind="wheel", path=str(stored if stored.exists() else _get_own_link(site)))
    if engine.kind in ("wheel", "program") and start_command.shm_guard() is None:
        raise InputError("Triton cannot be kept private here", start_command.NO_PRIVATE_SHM, _AN_IMAGE)
    return engine


def _set_up(site: Site, link: Path, meter: ProgressMeter) -> None:
    with environments.new_folder(link) as folder:
        room.check(link.parent, "Triton", _MOST_BYTES, _MOST_FILES)
        meter.announce(f"setting up Triton in {link.parent}")
        try:
            triton_wheel.set_up(folder, site.environ)
        except SetUpError as error:
            fix = f"again, from a host that reaches PyPI and conda-forge; or {_AN_IMAGE}"
            raise ComputeAIError("Triton could not be set up", str(error), fix) from None
        environments.seal(folder, link)


def _prepare_image(site: Site, engine: TritonInstall, meter: ProgressMeter) -> TritonInstall:
    images = Images(site)
    path = engine.container.path if engine.container else engine.path
    if not os.path.exists(path):
        if os.path.isabs(engine.path):
            raise InputError(f"Triton's image {engine.path} is gone", fix="put it back")
        meter.announce("looking for Triton's image, which is pulled once")  # Nodes are often offline.
        path = images.pull(engine.path.replace("#", "/", 1)).path
    mounts = [str(found) for text in site.profile.container_mounts if (found := expand(text, site.environ))]
    return replace(engine, container=images.container(engine.path, path, mounts))


def prepare(site: Site, engine: TritonInstall, meter: ProgressMeter) -> TritonInstall:
    """Set Triton up or pull its image, unless that has been done and no purge has taken any of it."""
    if engine.kind in ("apptainer", "pyxis"):
        return _prepare_image(site, engine, meter)
    own = _get_own_link(site)
    if own == Path(engine.path) and not environments.is_whole(own):
        _set_up(site, own, meter)
    return engine
