"""Find Triton, or set it up on the login node."""

import os
import platform
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.gateway.engines import wheel_server
from computeai_hpc.gateway.records import Engine
from computeai_hpc.jobs.images import Images
from computeai_hpc.library import tools
from computeai_hpc.sites.settings import expand
from computeai_hpc.sites.site import Site
from computeai_hpc.store.progress import Meter
from computeai_hpc.workspace import files

WHEEL = "nvidia-pytriton==0.7.0"
LIBRARIES = ("numpy<2", "onnxruntime")  # under numpy 2, this Triton answers with empty tensors
_PYTHONS = ("3.12", "3.11", "3.10")  # those that numpy 1 is built for
_GLIBC = (2, 35)
_AN_IMAGE = "an NGC tritonserver image, as `triton` in ~/.config/computeai/config.toml"
_ABOUT_PYTHON = "import sysconfig as s; print(*map(s.get_config_var, ['py_version_short', 'LIBDIR']), sep='\\n')"


def choose(site: Site) -> Engine:
    """Nothing is set up yet."""
    profile, search = site.profile, site.environ.get("PATH")
    if profile.triton is None:
        found = shutil.which("tritonserver", path=search)
        own = site.workspace.durable / "triton" / WHEEL.replace("==", "-")
        return Engine(kind="program", path=found) if found else Engine(kind="wheel", path=str(own))
    if "://" in profile.triton or "#" in profile.triton:
        address = (
            profile.triton if profile.container_runtime == "apptainer" else profile.triton.removeprefix("docker://")
        )
        return Engine(kind=profile.container_runtime, path=address)
    path = expand(shutil.which(profile.triton, path=search) or profile.triton, site.environ)
    if path is None or not path.is_absolute() or not path.exists():
        raise InputError(
            f'there is no Triton at "{profile.triton}"',
            f"That is the setting in {site.settings.sources['triton']}.",
            "a full path",
        )
    is_image = path.is_dir() or path.suffix in (".sif", ".sqsh", ".simg")
    return Engine(
        kind="wheel" if (path / "pyvenv.cfg").exists() else profile.container_runtime if is_image else "program",
        path=str(path),
    )


def prepare(site: Site, engine: Engine, meter: Meter) -> Engine:
    if engine.kind == "wheel" and not os.path.exists(engine.path):
        meter.announce("setting up Triton, once")
        with _draft(Path(engine.path)) as draft:
            set_up_wheel(draft, dict(site.environ))
    elif engine.kind == "apptainer" and "://" in engine.path:  # here, since nodes are often offline
        meter.announce("looking for Triton's image, which is pulled once")
        return Engine(kind="apptainer", path=Images(site).pull(engine.path).path)
    return engine


@contextmanager
def _draft(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".tmp-{os.urandom(6).hex()}")
    try:
        yield draft
        if not target.exists():  # else another command was quicker
            draft.rename(target)
    finally:
        files.delete_tree(draft)


def _run(argv: Sequence[str | Path], environ: dict[str, str]) -> str:
    status, said = tools.run(argv, environ)
    if status:
        raise ComputeAIError("Triton could not be set up", said, "again; offline, set PIP_FIND_LINKS to its wheels")
    return said


def _python(environ: dict[str, str]) -> tuple[str, str, Path]:
    """With its version and its shared library, which Triton embeds."""
    others = (shutil.which(f"python{version}", path=environ.get("PATH")) for version in _PYTHONS)
    for python in filter(None, (os.path.realpath(sys.executable), *others)):
        version, folder = _run([python, "-I", "-c", _ABOUT_PYTHON], environ).splitlines()
        if version in _PYTHONS and (library := Path(folder, f"libpython{version}.so.1.0")).exists():
            return python, version, library
    raise ComputeAIError(
        "Triton's wheel needs a Python from 3.10 to 3.12 with its shared library",
        "There is none on PATH.",
        f"load such a module; or {_AN_IMAGE}",
    )


def set_up_wheel(folder: Path, environ: dict[str, str]) -> None:
    glibc = platform.libc_ver()[1]
    if platform.system() != "Linux" or tuple(map(int, glibc.split(".")[:2] if glibc else [0])) < _GLIBC:
        raise ComputeAIError(
            "Triton's wheel needs Linux with glibc 2.35", f"This machine has {glibc or platform.system()}.", _AN_IMAGE
        )
    python, version, library = _python(environ)
    _run([python, "-m", "venv", folder], environ)
    pip = [
        str(folder / "bin/python"),
        *["-m", "pip", "install", "--no-cache-dir", "--no-compile", "--only-binary", ":all:"],
    ]
    _run([*pip, "--no-deps", WHEEL], environ)  # only its server is used
    _run([*pip, *LIBRARIES], environ)
    home = wheel_server(folder)
    shutil.copy(home / "python_backend_stubs" / version / "triton_python_backend_stub", home / "backends/python")
    (folder / "lib" / library.name).symlink_to(library)
