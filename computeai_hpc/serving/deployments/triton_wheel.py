"""Set up NVIDIA's wheel of Triton in a folder, with no root, on any Linux that has glibc 2.28 or newer."""

import os
import platform
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.registry.tools.running import make_venv, run, step
from computeai_hpc.serving.gateway.triton.start_command import wheel_server

WHEEL = "nvidia-pytriton==0.7.0"
LIBRARIES = ("numpy<2", "onnxruntime")  # Under numpy 2, this Triton answers with empty tensors.
_PYTHONS = ("3.12", "3.11", "3.10")  # numpy 1 is built for these.
_GLIBC = (2, 35)
_ABOUT_PYTHON = (
    "import ensurepip, sysconfig; print(*map(sysconfig.get_config_var, ['py_version_short', 'LIBDIR']), sep='\\n')"
)
_PIP_INSTALL = ("-m", "pip", "install", "--no-cache-dir", "--no-compile", "--only-binary", ":all:")

_OWN_PYTHON = "3.11"
_RATTLER = "py-rattler>=0.16,<1"  # It installs from conda-forge, where there may be no conda.
_FROM_CONDA_FORGE = """
import asyncio, os, sys, rattler

async def install(prefix, *packages):
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=os.environ["RATTLER_CACHE_DIR"], show_progress=False)

asyncio.run(install(*sys.argv[1:]))
os._exit(0)  # Its threads may crash the interpreter's own ending.
"""
# The loader is named here and not in LD_LIBRARY_PATH, since Triton starts the host's shell, which needs its own.
_WITH_OWN_GLIBC = """#!/bin/sh
top=$(dirname "$0")/{top}
exec "$top/{loader}" --library-path "$top/{glibc}:$top/lib${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}" "$0.real" "$@"
"""


def _find_host_python(environ: Mapping[str, str]) -> tuple[str, str, Path] | None:
    """Return a Python that Triton can embed, with its version and its shared library."""
    others = (shutil.which(f"python{version}", path=environ.get("PATH")) for version in _PYTHONS)
    for python in filter(None, (os.path.realpath(sys.executable), *others)):
        status, output = run([python, "-I", "-c", _ABOUT_PYTHON], environ)
        version, _, folder = output.strip().partition("\n")
        library = Path(folder, f"libpython{version}.so.1.0")
        if status == 0 and version in _PYTHONS and library.exists():
            return python, version, library
    return None


def _has_new_glibc() -> bool:
    version = os.confstr("CS_GNU_LIBC_VERSION") or "glibc 0.0"
    return tuple(map(int, version.split()[1].split(".")[:2])) >= _GLIBC


def _install_wheels(folder: Path, version: str, environ: Mapping[str, str]) -> Path:
    """Install Triton's wheel and its libraries into an environment, and return the server's folder."""
    pip = [str(folder / "bin/python"), *_PIP_INSTALL]
    packages = folder / f"lib/python{version}/site-packages"
    # The wheel's tag is stricter than its programs, which need glibc 2.34. Only its server is used.
    as_if_new = [f"--platform=manylinux_2_35_{platform.machine()}", f"--target={packages}"]
    step([*pip, *as_if_new, "--no-deps", WHEEL], environ)
    step([*pip, *LIBRARIES], environ)
    home = wheel_server(folder)
    shutil.copy(home / "python_backend_stubs" / version / "triton_python_backend_stub", home / "backends/python")
    return home


def _install_from_conda_forge(folder: Path, environ: Mapping[str, str]) -> None:
    """Make an environment with a Python and a C library of its own."""
    downloads = folder.with_name(files.DRAFT_PREFIX + folder.name)
    system = "linux-64" if platform.machine() == "x86_64" else f"linux-{platform.machine()}"
    packages = [f"python={_OWN_PYTHON}", "pip", "libstdcxx>=13", f"sysroot_{system}=2.34"]
    try:
        step([sys.executable, *_PIP_INSTALL, f"--target={downloads}/rattler", _RATTLER], environ)
        own = {**environ, "RATTLER_CACHE_DIR": f"{downloads}/cache"}
        step([sys.executable, "-c", _FROM_CONDA_FORGE, folder, *packages], own, downloads / "rattler")
    finally:
        files.delete_tree(downloads)
    # These are for compilers, and are most of the size and of the files.
    for unused in (*folder.glob("*/sysroot/usr"), folder / "include", folder / "share/terminfo"):
        files.delete_tree(unused)


def _start_with_own_glibc(program: Path, folder: Path) -> None:
    """Replace a program by a script that starts it with the environment's own C library."""
    (loader,) = folder.glob("*-conda-linux-gnu/sysroot/lib64/ld-linux*")
    loader = loader.relative_to(folder)
    program.rename(f"{program}.real")
    top = os.path.relpath(folder, program.parent)
    program.write_text(_WITH_OWN_GLIBC.format(top=top, loader=loader, glibc=loader.parent), encoding="utf-8")
    program.chmod(0o755)


def set_up(folder: Path, environ: Mapping[str, str]) -> None:
    """Use the host's own Python and C library where they will do, and else conda-forge's. Raise SetUpError."""
    if _has_new_glibc() and (found := _find_host_python(environ)):
        python, version, library = found
        make_venv(python, folder, environ)
        _install_wheels(folder, version, environ)
        (folder / "lib" / library.name).symlink_to(library)
        return
    _install_from_conda_forge(folder, environ)
    home = _install_wheels(folder, _OWN_PYTHON, environ)
    for program in ("bin/tritonserver", "backends/python/triton_python_backend_stub"):
        _start_with_own_glibc(home / program, folder)
