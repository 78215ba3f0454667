"""Put this very version in the user's home on a cluster. The laptop downloads; the cluster needs only Python."""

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
from computeai_hpc.client.remote.ssh.transports import Transport
from computeai_hpc.common.bundled import PACKAGE, bundled
from computeai_hpc.errors import ComputeAIError, printable

HOME = ".local/share/computeai/remote"
_FRONT_END = ("keyring", "paramiko", "pip", "plotext", "submitit", "textual", "textual-serve")
_HUBS = ("hf", "modelscope")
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


def _script(carrier: Transport, text: str) -> tuple[Callable[[bytes], object], Callable[[], str]]:
    """On stdin, since the login shell may quote in any way."""
    pipe = carrier.start("/bin/sh")
    pipe.write(f"{{\n{text}\nexit\n}}\n".encode())
    return pipe.write, lambda: read_marked(pipe)


def find_python(carrier: Transport, wanted: str | None) -> RemotePython:
    script = f"wanted={shlex.quote(wanted or '')}\n" + Path(__file__).with_name("find_python.sh").read_text(
        encoding="utf-8"
    )
    if not (answer := _script(carrier, script)[1]()).startswith("{"):
        found = f"There is: {printable(answer).strip(';').replace(';', ', ')}." if answer else "None was found."
        detail = f"{found} Looked {f'at {wanted}' if wanted else 'on PATH and in modules'}. It needs ssl and sqlite3."
        raise ComputeAIError(
            "the cluster has no Python 3.11 or newer",
            detail,
            "install Miniforge there, then --python with its full path",
        )
    return msgspec.json.decode(answer, type=RemotePython)


@cache
def requirements() -> list[str]:
    from importlib import metadata, util

    found = []
    for line in metadata.requires("computeai-hpc") or []:
        requirement, extra = line.partition(";")[0].strip(), re.search(r"extra == .(\w+)", line)
        name = re.split(r"[^\w-]", requirement)[0]
        has_extra = extra is None or (extra[1] in _HUBS and util.find_spec(name.replace("-", "_")))
        found += [requirement] if has_extra and name not in _FRONT_END else []
    return found


def _own_files() -> Iterator[tuple[str, Path]]:
    roots = {"": PACKAGE, **{f"data/{name}/": bundled(name) for name in ("sbatch_templates", "site-config")}}
    for prefix, root in roots.items():
        for folder, subfolders, names in os.walk(root):
            unwanted = ("__pycache__", *(("tui", "data") if Path(folder) == PACKAGE else ()))
            subfolders[:] = sorted(name for name in subfolders if name not in unwanted)
            yield from (
                (f"computeai_hpc/{prefix}{Path(folder, name).relative_to(root)}", Path(folder, name))
                for name in sorted(names)
            )


def folder_for(python: RemotePython) -> str:
    """By content, since a checkout changes under one version."""
    digest = hashlib.sha256(msgspec.json.encode(python))
    for name, path in _own_files():
        digest.update(name.encode() + path.read_bytes())
    return f"{HOME}/{__version__}-{digest.hexdigest()[:12]}"


def download(python: RemotePython, folder: Path) -> None:
    newest = int(python.glibc.split(".")[1]) if python.glibc else 0
    tags = [f"manylinux_2_{minor}" for minor in range(newest, 16, -1)] + [
        "manylinux2014",
        "manylinux2010",
        "manylinux1",
    ]
    flags = [f"--python-version={python.version}", *(f"--platform={tag}_{python.machine}" for tag in tags)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={folder}", *flags]
    if (
        done := subprocess.run([*command, *requirements()], capture_output=True, text=True, errors="replace")
    ).returncode:
        said = "\n".join(done.stderr.strip().splitlines()[-4:])
        raise ComputeAIError(
            f"the libraries for Python {python.version} on {python.machine} could not be downloaded",
            said,
            "again, with this machine online",
        )


def _exports(python: RemotePython) -> str:
    return (
        f'export LD_LIBRARY_PATH={shlex.quote(python.library_path)}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"\n'
        * bool(python.library_path)
    )


def _send(carrier: Transport, python: RemotePython, target: str, zips: Callable[[], Iterable[bytes]]) -> None:
    if _script(carrier, f'test -d "$HOME/{target}"; printf "\\n@@computeai %s\\n" $?')[1]() == "0":
        return
    source = Path(__file__).with_name("unpack.py").read_text(encoding="utf-8")
    write, read = _script(carrier, _exports(python) + shlex.join([python.path, "-I", "-S", "-c", source, target]))
    if (answer := read()) == "ready":
        for data in zips():
            write(b"%d\n%b" % (len(data), data))
        write(b"0\n")
        answer = read()
    if answer != "done":
        raise ComputeAIError(
            "computeai could not be installed in your home there", printable(answer), "check its space and permissions"
        )


def install(carrier: Transport, python: RemotePython, tell: Callable[[str], object]) -> None:
    """Nothing that is there is changed, since waiting jobs use its libraries."""
    key = hashlib.sha256(repr((requirements(), python.version, python.machine, python.glibc)).encode())
    libraries, target = f"libraries-{key.hexdigest()[:12]}", folder_for(python)

    def wheels() -> Iterator[bytes]:
        with tempfile.TemporaryDirectory() as folder:
            tell("Downloading its libraries here, and sending them")
            download(python, Path(folder))
            yield from map(Path.read_bytes, sorted(Path(folder).iterdir()))

    def package() -> Iterator[bytes]:
        with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, path in _own_files():
                archive.writestr(name, path.read_bytes())
            archive.writestr("start.py", _START.format(libraries=libraries))
            run = f'exec {shlex.quote(python.path)} -I -S "$HOME/{target}/start.py" "$@"\n'
            archive.writestr("computeai", f"#!/bin/sh\n{_exports(python)}{run}")
        yield packed.getvalue()

    tell(f"Installing computeai {__version__} in ~/{HOME}, for {python.path}")
    _send(carrier, python, f"{HOME}/{libraries}", wheels)
    _send(carrier, python, target, package)
