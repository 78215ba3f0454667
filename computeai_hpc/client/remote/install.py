"""Install this very version in the user's home on a cluster. The laptop downloads, so the cluster needs only Python."""

import hashlib
import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

import msgspec

from computeai_hpc import __version__
from computeai_hpc.client.remote.clusters import RemotePython
from computeai_hpc.client.remote.rpc.streams import read_marked
from computeai_hpc.client.remote.ssh.transports import Pipe, Transport
from computeai_hpc.common.bundled import PACKAGE, bundled
from computeai_hpc.errors import ComputeAIError, printable

HOME = ".local/share/computeai/remote"
_LAPTOP_ONLY = ("keyring", "paramiko", "pip", "plotext", "submitit", "textual", "textual-serve")
# The cluster gets the libraries of these extras, as far as the laptop has them.
_CLUSTER_EXTRAS = ("hdf5", "hf", "modelscope", "optuna", "parquet", "serve")
_START = """\
import os
import sys

here = os.path.dirname(os.path.abspath(__file__))
sys.path[:0] = [here, os.path.join(os.path.dirname(here), {libraries!r})]
if sys.argv[1:] == ["--agent"]:
    from computeai_hpc.client.remote.rpc.agent import main
else:
    from computeai_hpc.cli.main import main
main()
"""


def _start_script(transport: Transport, text: str) -> Pipe:
    """Start a shell script on the login node. It goes to stdin, since the login shell may quote in any way."""
    pipe = transport.start("/bin/sh")
    pipe.write(f"{{\n{text}\nexit\n}}\n".encode())
    return pipe


def find_python(transport: Transport, wanted: str | None) -> RemotePython:
    """Return a Python on the cluster that can run computeai: the wanted one, or else any on PATH or in a module."""
    script = Path(__file__).with_name("find_python.sh").read_text(encoding="utf-8")
    answer = read_marked(_start_script(transport, f"wanted={shlex.quote(wanted or '')}\n{script}"))
    if answer.startswith("{"):
        return msgspec.json.decode(answer, type=RemotePython)
    too_old = printable(answer).strip(";").replace(";", ", ")
    found = f"There is: {too_old}." if answer else "None was found."
    where = f"at {wanted}" if wanted else "on PATH and in modules"
    raise ComputeAIError(
        "the cluster has no Python 3.11 or newer",
        f"{found} Looked {where}. The Python needs ssl and sqlite3.",
        "install Miniforge there, then --python with its full path",
    )


def _is_installed(distribution: str) -> bool:
    from importlib import metadata

    return any(metadata.distributions(name=distribution))


def select_requirements(declared: Iterable[str], is_installed: Callable[[str], bool]) -> list[str]:
    """Return the requirements that a cluster needs, from the package's own and what this machine has installed."""
    selected = []
    for line in declared:
        requirement = line.partition(";")[0].strip()
        name = re.split(r"[^\w-]", requirement)[0]
        extra = re.search(r"extra == .(\w+)", line)
        if name in _LAPTOP_ONLY:
            continue
        if extra is None or (extra[1] in _CLUSTER_EXTRAS and is_installed(name)):
            selected.append(requirement)
    return selected


@cache
def requirements() -> list[str]:
    """Return the requirements that this machine installs on a cluster."""
    from importlib import metadata

    return select_requirements(metadata.requires("computeai-hpc") or [], _is_installed)


def explain_missing_extra(error: ComputeAIError, cluster: str) -> None:
    """Add to an error about a missing extra that the extra belongs on this machine, and not on the cluster."""
    extra = re.search(r"computeai-hpc\[(\w+)\]", error.fix)
    if extra and extra[1] in _CLUSTER_EXTRAS:
        error.detail = f"Install the extra on this machine. Your next command then installs it on {cluster} too."


def _list_own_files() -> Iterator[tuple[str, Path]]:
    """Yield the files of this package that a cluster needs, each with its name in the installation."""
    yield from _list_files_under(PACKAGE, "computeai_hpc")
    for name in ("sbatch_templates", "site-config"):
        yield from _list_files_under(bundled(name), f"computeai_hpc/data/{name}")


def _list_files_under(root: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    for folder, subfolders, names in os.walk(root):
        unwanted = {"__pycache__"}
        if Path(folder) == PACKAGE:
            unwanted |= {"tui", "data"}
        subfolders[:] = sorted(set(subfolders) - unwanted)
        for name in sorted(names):
            path = Path(folder, name)
            yield f"{prefix}/{path.relative_to(root)}", path


def _name_libraries(python: RemotePython) -> str:
    key = repr((requirements(), python.version, python.machine, python.glibc))
    return f"libraries-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


def folder_for(python: RemotePython) -> str:
    """Return this installation's folder within the cluster's home.

    The name depends on the content, since a checkout changes under one version. It depends on the libraries too, so
    that an extra which the user installs here reaches the cluster with the next command.
    """
    digest = hashlib.sha256(msgspec.json.encode(python) + _name_libraries(python).encode())
    for name, path in _list_own_files():
        digest.update(name.encode() + path.read_bytes())
    return f"{HOME}/{__version__}-{digest.hexdigest()[:12]}"


def download(python: RemotePython, folder: Path) -> None:
    """Download wheels of the requirements that suit the cluster's Python, processor and C library."""
    glibc_minor = int(python.glibc.split(".")[1]) if python.glibc else 0
    tags = [f"manylinux_2_{minor}" for minor in range(glibc_minor, 16, -1)]
    tags += ["manylinux2014", "manylinux2010", "manylinux1"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}"]
    command.append(f"--python-version={python.version}")
    command += [f"--platform={tag}_{python.machine}" for tag in tags]
    done = subprocess.run([*command, *requirements()], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ComputeAIError(
            f"the libraries for Python {python.version} on {python.machine} could not be downloaded",
            "\n".join(done.stderr.strip().splitlines()[-4:]),
            "again, with this machine online",
        )


def _export_library_path(python: RemotePython) -> str:
    """Return the line of shell that a Python from a module needs before it can start, or nothing."""
    if not python.library_path:
        return ""
    return f'export LD_LIBRARY_PATH={shlex.quote(python.library_path)}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"\n'


def _unpack_on_cluster(transport: Transport, python: RemotePython, target: str, zips: Iterator[bytes]) -> None:
    """Make one folder in the cluster's home from zip files. If the folder exists, `zips` is never started."""
    check = _start_script(transport, f'test -d "$HOME/{target}"; printf "\\n@@computeai %s\\n" $?')
    if read_marked(check) == "0":
        return
    source = Path(__file__).with_name("unpack.py").read_text(encoding="utf-8")
    command = shlex.join([python.path, "-I", "-S", "-c", source, target])
    pipe = _start_script(transport, _export_library_path(python) + command)
    answer = read_marked(pipe)
    if answer == "ready":
        for data in zips:
            pipe.write(b"%d\n%b" % (len(data), data))
        pipe.write(b"0\n")
        answer = read_marked(pipe)
    if answer != "done":
        raise ComputeAIError(
            "computeai could not be installed in your home on the cluster",
            printable(answer),
            "check the space and permissions there",
        )


def _fetch_wheels(python: RemotePython, notify: Callable[[str], object]) -> Iterator[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        notify("Downloading its libraries here, and sending them")
        download(python, Path(folder))
        yield from map(Path.read_bytes, sorted(Path(folder).iterdir()))


def _zip_package(python: RemotePython, target: str) -> Iterator[bytes]:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, path in _list_own_files():
            archive.writestr(name, path.read_bytes())
        archive.writestr("start.py", _START.format(libraries=_name_libraries(python)))
        run = f'exec {shlex.quote(python.path)} -I -S "$HOME/{target}/start.py" "$@"\n'
        archive.writestr("computeai", f"#!/bin/sh\n{_export_library_path(python)}{run}")
    yield packed.getvalue()


def install(transport: Transport, python: RemotePython, notify: Callable[[str], object]) -> None:
    """Install the package and its libraries. Nothing that is there is changed, since waiting jobs use it."""
    target = folder_for(python)
    notify(f"Installing computeai {__version__} in ~/{HOME}, for {python.path}")
    _unpack_on_cluster(transport, python, f"{HOME}/{_name_libraries(python)}", _fetch_wheels(python, notify))
    _unpack_on_cluster(transport, python, target, _zip_package(python, target))
