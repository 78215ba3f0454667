"""The copy of this package that jobs run, so that an upgrade changes no waiting job."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from computeai_hpc import __version__
from computeai_hpc.common import files
from computeai_hpc.common.bundled import PACKAGE
from computeai_hpc.storage.workspace.layout import Workspace

# The files and folders that jobs need. A test imports every program of a job from a copy of these alone.
_INCLUDED = (
    "__init__.py",
    "errors.py",
    "cluster/__init__.py",
    "cluster/schedulers",
    "common",
    "recipes/__init__.py",
    "recipes/inference/__init__.py",
    "recipes/inference/shard",
    "runtime",
    "serving/__init__.py",
    "serving/gateway",
    "serving/sessions/__init__.py",
    "serving/sessions/kinds.py",
    "serving/sessions/server.py",
    "spec",
    "storage",
)

_START = """\
import gc
import os
import sys

gc.set_threshold(50_000)  # This and the bare exit are for speed, since a launcher runs once for each rank.
sys.path.insert(0, __file__.rpartition("/")[0])
from computeai_hpc.runtime.entry import main

# This is for h5py, should there be an HDF5 checkpoint to check. It comes late, or msgspec would import more from there.
sys.path.append({libraries!r})
os._exit(main(sys.argv[1:]))
"""


def _interpreter() -> str:
    # The real file is used, since a virtual environment may be deleted or rebuilt while a job waits.
    return os.path.realpath(sys.executable)


def _list_included_files() -> Iterator[str]:
    for included in _INCLUDED:
        if included.endswith(".py"):
            yield f"{PACKAGE}/{included}"
            continue
        for folder, subfolders, names in os.walk(f"{PACKAGE}/{included}"):
            subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
            for name in sorted(names):
                yield f"{folder}/{name}"


def locate(workspace: Workspace) -> Path:
    """Return the folder for the copy of the package as it is now.

    The name covers the files' sizes and times, because an editable install changes under one version.
    """
    fingerprint = hashlib.sha256(f"{_interpreter()} {msgspec.__file__} {msgspec.__version__}".encode())
    for path in _list_included_files():
        status = os.stat(path)
        fingerprint.update(f"{path} {status.st_size} {status.st_mtime_ns}".encode())
    return workspace.toolkits / f"{__version__}-{fingerprint.hexdigest()[:8]}"


def isolated_python() -> list[str]:
    """Return the Python that runs the copy. -I and -S keep out the user's PYTHONPATH and site-packages."""
    return [_interpreter(), "-I", "-S"]


def command(bundle: Path) -> list[str]:
    """Return the command that starts the copy."""
    return [*isolated_python(), str(bundle / "start.py")]


def install(bundle: Path) -> None:
    """Make the copy, unless it exists."""
    if bundle.exists():
        return
    import compileall

    draft = files.name_draft(bundle)
    library = Path(msgspec.__file__).parent
    try:
        for path in _list_included_files():
            copy = draft / os.path.relpath(path, PACKAGE.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(library, draft / library.name, ignore=ignore, copy_function=shutil.copyfile)
        (draft / "start.py").write_text(_START.format(libraries=str(library.parent)), encoding="utf-8")
        # The copy is compiled now, since compute nodes may see this folder read-only.
        compileall.compile_dir(draft, quiet=2, ddir=bundle)
        draft.rename(bundle)
    except OSError:
        # If the copy exists, another submit has made it first.
        if not bundle.exists():
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
