"""--local-copy: one copy of the pinned datasets on each node, shared by all the jobs that run there.

Locks can be trusted on a node's own disk. Whoever uses a copy holds a shared lock, and the last to leave deletes it.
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

from computeai_hpc.common import files, log
from computeai_hpc.common.units import format_duration, format_size
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec import shell_words
from computeai_hpc.spec.plan import Inputs
from computeai_hpc.storage.workspace.layout import make_private

_PROGRESS_EVERY = 10


@contextmanager
def held(inputs: Inputs) -> Iterator[None]:
    """Keep this node's copy from being deleted. Afterwards, delete every copy that nobody uses."""
    with ExitStack() as stack:
        if inputs.local_disks:
            # `copy_and_exec` meets the same error, and tells the user.
            with log.on_error("The local copy could not be locked.", OSError, ComputeAIError):
                copy = _locate_copy(inputs)
                stack.callback(_delete_unused_copies, copy.parent)
                stack.callback(os.close, _lock(copy.with_suffix(".used"), fcntl.LOCK_SH))
        yield


def copy_and_exec(inputs: Inputs, argv: list[str]) -> NoReturn:
    """Make the copy, and become the rank's command. As its own process, a long copy can be stopped like the command."""
    shared = os.environ["DATASET_DIR"]
    try:
        local = str(_make_dataset_folder(inputs, Path(shared)))
        os.environ["DATASET_DIR"] = local
        argv = _lead_to_copy(argv, shared, local)
    except (OSError, ComputeAIError) as error:
        print(f"computeai: no local copy, so the shared data is used: {str(error)[:500]}", flush=True)
    # Python ignores these signals, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        print(f"computeai: cannot start {argv[0]}: {error.strerror}", flush=True)
        os._exit(127)


def _lead_to_copy(argv: list[str], shared: str, local: str) -> list[str]:
    """Let the paths that {job.data} has become, in the command and in the variables, lead to the copy."""
    # A word may be shell code, in which only a plain path can take the place of another.
    if not (shell_words.is_plain(shared) and shell_words.is_plain(local)):
        return argv
    for name, value in os.environ.items():
        if f"{shared}/" in value:
            os.environ[name] = value.replace(f"{shared}/", f"{local}/")
    return [word.replace(f"{shared}/", f"{local}/") for word in argv]


def _is_in_memory(folder: str) -> bool:
    device = os.stat(folder).st_dev
    with log.on_error("The node's mounts could not be read.", OSError):
        for line in files.read_text(Path("/proc/self/mountinfo")).splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                file_system = line.partition(" - ")[2].split()[0]
                return file_system in ("tmpfs", "ramfs", "rootfs")
    return False


def _choose_disk(choices: list[str]) -> str:
    """Return the first of these folders that this node has and that can take a copy."""
    is_named_by_user = len(choices) == 1
    for folder in map(os.path.expandvars, choices):
        if not os.path.isabs(folder) or not os.access(folder, os.W_OK):
            continue
        # A copy in memory counts against the job's memory, and would get the job killed.
        if is_named_by_user or not _is_in_memory(folder):
            return folder
    raise ComputeAIError(f"none of {', '.join(choices)} is a writable folder on a disk")


def _locate_copy(inputs: Inputs) -> Path:
    """Return the place for the copy of these datasets, in a private folder that holds all of this user's copies."""
    copies = Path(_choose_disk(inputs.local_disks), f"computeai-{os.getuid()}-{os.uname().nodename}")
    make_private(copies)
    paths = " ".join(sorted(pin.path for pin in inputs.datasets))
    return copies / hashlib.sha256(os.fsencode(paths)).hexdigest()[:16]


def _lock(path: Path, how: int) -> int:
    """Lock a file, and return the descriptor that holds the lock."""
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, how)
        except OSError:
            os.close(fd)
            raise
        if os.fstat(fd).st_nlink:
            return fd
        # The file was deleted, with its copy, during the wait.
        os.close(fd)


def _delete_unused_copies(copies: Path) -> None:
    """Delete every copy that nobody has locked, including those that killed jobs have left."""
    for lock in copies.glob("*.used"):
        with log.on_error("An unused local copy could not be deleted.", OSError), suppress(BlockingIOError):
            fd = _lock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            files.delete_tree(lock.with_suffix(""))
            lock.unlink()
            os.close(fd)


def _copy_datasets(inputs: Inputs, copy: Path) -> None:
    began = time.monotonic()
    reported_at = began
    copied = 0

    def copy_file(source: str, target: str) -> None:
        nonlocal copied, reported_at
        copied += os.path.getsize(shutil.copy(source, target))
        if time.monotonic() > reported_at + _PROGRESS_EVERY:
            reported_at = time.monotonic()
            print(f"computeai: {format_size(copied)} copied so far", flush=True)

    _delete_unused_copies(copy.parent)
    free = shutil.disk_usage(copy).free
    if inputs.size > free:
        raise ComputeAIError(f"{copy.parent} has {format_size(free)} free for {format_size(inputs.size)}")
    for pin in inputs.datasets:
        shutil.copytree(pin.path, copy / "draft" / pin.entry, symlinks=not pin.linked, copy_function=copy_file)
    (copy / "draft").rename(copy / "data")
    names = ", ".join(map(str, inputs.datasets))
    took = format_duration(time.monotonic() - began)
    print(f"computeai: copied {names} ({format_size(copied)}) to {os.uname().nodename} in {took}", flush=True)


def _make_dataset_folder(inputs: Inputs, shared: Path) -> Path:
    """Copy the datasets unless another rank has, and return a folder like `shared` that links to the copy."""
    from computeai_hpc.runtime.supervisor.inputs import make_links

    copy = _locate_copy(inputs)
    copy.mkdir(exist_ok=True)
    fd = _lock(copy / "copying", fcntl.LOCK_EX)
    try:
        if not (copy / "data").exists():
            files.delete_tree(copy / "draft")
            _copy_datasets(inputs, copy)
    finally:
        files.delete_tree(copy / "draft")
        os.close(fd)
    folder = copy / hashlib.sha256(os.fsencode(shared)).hexdigest()[:8]
    make_links(folder, {pin.entry: str(copy / "data" / pin.entry) for pin in inputs.datasets}, shared)
    return folder
