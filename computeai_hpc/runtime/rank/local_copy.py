"""--local-copy: one copy of the pinned datasets on each node, shared by all that run there.

Locks can be trusted on a node's own disk. Whoever uses a copy holds a shared one, and the last to leave deletes it.
"""

import fcntl
import hashlib
import os
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from computeai_hpc.common import files
from computeai_hpc.common.units import format_duration, format_size
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec.plan import Inputs
from computeai_hpc.storage.workspace.layout import make_private

_NEWS_EVERY = 10


def _is_memory(folder: str) -> bool:
    device = os.stat(folder).st_dev
    with suppress(OSError):
        for line in files.read_text(Path("/proc/self/mountinfo")).splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0] in ("tmpfs", "ramfs", "rootfs")
    return False


def _place(inputs: Inputs) -> Path:
    choices = (os.path.expandvars(text) for text in inputs.local_disks)
    usable = (path for path in choices if os.path.isabs(path) and os.access(path, os.W_OK))
    is_named = len(inputs.local_disks) == 1
    # A copy in memory counts against the job's, and would get it killed.
    disk = next((path for path in usable if is_named or not _is_memory(path)), None)
    if disk is None:
        raise ComputeAIError(f"none of {', '.join(inputs.local_disks)} is a folder on a disk to write in")
    make_private(own := Path(disk, f"computeai-{os.getuid()}-{os.uname().nodename}"))
    return own / hashlib.sha256(os.fsencode(" ".join(sorted(pin.path for pin in inputs.datasets)))).hexdigest()[:16]


def _lock(path: Path, how: int) -> int:
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, how)
        except OSError:
            os.close(fd)
            raise
        if os.fstat(fd).st_nlink:  # else the copy was deleted while we waited
            return fd
        os.close(fd)


def _sweep(own: Path) -> None:
    """Killed jobs' copies too."""
    for lock in own.glob("*.used"):
        with suppress(OSError):
            fd = _lock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            files.delete_tree(lock.with_suffix(""))
            lock.unlink()
            os.close(fd)


@contextmanager
def held(inputs: Inputs) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError, ComputeAIError):  # `start` will say what is wrong
            if inputs.local_disks:
                place = _place(inputs)
                stack.callback(_sweep, place.parent)
                stack.callback(os.close, _lock(place.with_suffix(".used"), fcntl.LOCK_SH))
        yield


def _copy(inputs: Inputs, place: Path) -> None:
    began = due = time.monotonic()
    done = 0

    def copy(source: str, target: str) -> None:
        nonlocal done, due
        done += os.path.getsize(shutil.copy(source, target))
        if time.monotonic() > due + _NEWS_EVERY:
            due = time.monotonic()
            print(f"computeai: {format_size(done)} copied so far", flush=True)

    _sweep(place.parent)
    if inputs.size > (free := shutil.disk_usage(place).free):
        raise ComputeAIError(f"{place.parent} has {format_size(free)} free for {format_size(inputs.size)}")
    for pin in inputs.datasets:
        shutil.copytree(pin.path, place / "draft" / pin.entry, symlinks=not pin.linked, copy_function=copy)
    (place / "draft").rename(place / "data")
    names, took = ", ".join(map(str, inputs.datasets)), format_duration(time.monotonic() - began)
    print(f"computeai: copied {names} ({format_size(done)}) to {os.uname().nodename} in {took}", flush=True)


def _links(inputs: Inputs, shared: Path) -> Path:
    from computeai_hpc.runtime.supervisor.inputs import make_links

    place = _place(inputs)
    place.mkdir(exist_ok=True)
    fd = _lock(place / "copying", fcntl.LOCK_EX)
    try:
        if not (place / "data").exists():
            files.delete_tree(place / "draft")
            _copy(inputs, place)
    finally:
        files.delete_tree(place / "draft")
        os.close(fd)
    folder = place / hashlib.sha256(os.fsencode(shared)).hexdigest()[:8]
    make_links(folder, {pin.entry: str(place / "data" / pin.entry) for pin in inputs.datasets}, shared)
    return folder


def start(inputs: Inputs, argv: list[str]) -> NoReturn:
    """A process between the launcher and the command, so that a long copy can be stopped like the command."""
    try:
        os.environ["DATASET_DIR"] = str(_links(inputs, Path(os.environ["DATASET_DIR"])))
    except (OSError, ComputeAIError) as error:
        print(f"computeai: no local copy, so the shared data is used: {str(error)[:500]}", flush=True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would too
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        print(f"computeai: cannot start {argv[0]}: {error.strerror}", flush=True)
        os._exit(127)
