"""The copy of this package that jobs run, so that an upgrade changes no waiting job."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import msgspec

from computeai_hpc import __version__
from computeai_hpc.bundled import PACKAGE
from computeai_hpc.workspace.layout import Workspace

_CLIENT_ONLY = (
    "__pycache__",
    "cli",
    "client.py",
    "data",
    "executor",
    "jobs",
    "library",
    "recipes",
    "relay",
    "remote",
    "sessions",
    "serving",
    "sites",
    "teams",
    "tui",
)

_START = """\
import gc
import os
import sys

gc.set_threshold(50_000)  # this and the bare exit are for speed: a launcher runs once per rank
sys.path.insert(0, __file__.rpartition("/")[0])
sys.path.append({libraries!r})  # for h5py, should there be an HDF5 checkpoint to check
from computeai_hpc.runtime.entry import main

os._exit(main(sys.argv[1:]))
"""


def _interpreter() -> str:
    # The real file, since a virtual environment may be deleted or rebuilt while a job waits.
    return os.path.realpath(sys.executable)


def locate(workspace: Workspace) -> Path:
    """Named by the files' sizes and times too, because an editable install changes under one version."""
    fingerprint = hashlib.sha256(f"{_interpreter()} {msgspec.__file__} {msgspec.__version__}".encode())
    for folder, subfolders, names in os.walk(PACKAGE):
        subfolders[:] = sorted(name for name in subfolders if name not in _CLIENT_ONLY)
        for name in sorted(names):
            status = os.stat(f"{folder}/{name}")
            fingerprint.update(f"{name} {status.st_size} {status.st_mtime_ns}".encode())
    return workspace.toolkits / f"{__version__}-{fingerprint.hexdigest()[:8]}"


def command(toolkit: Path) -> list[str]:
    """-I and -S keep the user's PYTHONPATH, PYTHONHOME and site-packages out."""
    return [_interpreter(), "-I", "-S", str(toolkit / "start.py")]


def install(toolkit: Path) -> None:
    if toolkit.exists():
        return
    import compileall

    draft = toolkit.with_name(f".tmp-{os.urandom(6).hex()}")
    ignore = shutil.ignore_patterns(*_CLIENT_ONLY)
    library = Path(msgspec.__file__).parent
    try:
        for package in (PACKAGE, library):
            shutil.copytree(package, draft / package.name, ignore=ignore, copy_function=shutil.copyfile)
        (draft / "start.py").write_text(_START.format(libraries=str(library.parent)), encoding="utf-8")
        # Compiled now, since compute nodes may see this folder read-only.
        compileall.compile_dir(draft, quiet=2, ddir=toolkit)
        draft.rename(toolkit)
    except OSError:
        if not toolkit.exists():  # else another submit got there first
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
