"""Find and signal the processes that a rank has started."""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36


class ProcessInfo(NamedTuple):
    pid: int
    cpu_seconds: float  # This includes the children that it has waited for.


def adopt_orphans() -> None:
    """Become the parent of every descendant that outlives its own, so that it can still be found and ended."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def has_children() -> bool:
    """Return whether this process has a child. That is far quicker than a search of the node's processes."""
    if sys.platform != "linux":
        return True
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _list_children() -> dict[int, list[ProcessInfo]]:
    """Return the children of each process on this node."""
    children: dict[int, list[ProcessInfo]] = defaultdict(list)
    if sys.platform != "linux":
        return children
    ticks_per_second = os.sysconf("SC_CLK_TCK")
    for name in filter(str.isdecimal, os.listdir("/proc")):
        # A process may exit at any moment.
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb", buffering=0) as file:
            # proc(5) lists these fields. They follow the name, which is in brackets.
            fields = file.read(1024).rpartition(b")")[2].split()
            parent = int(fields[1])
            cpu_seconds = sum(map(int, fields[11:15])) / ticks_per_second
            children[parent].append(ProcessInfo(int(name), cpu_seconds))
    return children


def descendants(pids: Iterable[int]) -> list[ProcessInfo]:
    """Return all processes below these."""
    children = _list_children()
    found = [child for pid in pids for child in children[pid]]
    for process in found:  # The list grows as it is walked.
        found.extend(children[process.pid])
    return found


class ProcessTree:
    """The processes of this node, as they are now."""

    def __init__(self) -> None:
        self._children = _list_children()

    def children(self, pid: int) -> list[int]:
        return [child.pid for child in self._children.get(pid, [])]

    def all(self) -> list[int]:
        return [process.pid for siblings in self._children.values() for process in siblings]


def _read(pid: int, name: str) -> bytes:
    """Read a file of a process. Return no bytes if the process is gone, or is another user's."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""


def read_name(pid: int) -> str:
    return os.fsdecode(_read(pid, "comm")).strip()


def read_program(pid: int) -> str:
    """Return the name of a process's executable, or an empty text if the process is gone or is another user's."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/exe").readlink().name
    return ""


def read_arguments(pid: int) -> list[str]:
    return os.fsdecode(_read(pid, "cmdline")).split("\0")


def read_variables(pid: int) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in os.fsdecode(_read(pid, "environ")).split("\0"))
    return {name: value for name, _, value in pairs if name}


def is_alive(pid: int) -> bool:
    state = _read(pid, "stat").rpartition(b")")[2].split()[:1]
    return state not in ([], [b"Z"])


def _is_in_mask(pid: int, mask: bytes, number: int) -> bool:
    words = _read(pid, "status").partition(mask)[2].split()
    if not words:
        return False
    bits = int(words[0], 16)
    return bool(bits & (1 << (number - 1)))


def catches(pid: int, number: int) -> bool:
    """Return whether a process has a handler for this signal."""
    return _is_in_mask(pid, b"SigCgt:", number)


def dies_of(pid: int, number: int) -> bool:
    """Return whether a process neither catches, ignores nor blocks this signal."""
    return not any(_is_in_mask(pid, mask, number) for mask in (b"SigCgt:", b"SigIgn:", b"SigBlk:"))


def find_outsiders_with(variables: dict[str, str], tree: ProcessTree) -> set[int]:
    """Return the processes that have these variables, and that are not below this one."""
    own = {process.pid for process in descendants([os.getpid()])}
    return {pid for pid in tree.all() if pid not in own and variables.items() <= read_variables(pid).items()}


def send(pids: Iterable[int], number: int) -> None:
    """Send a signal to those of these processes that still exist and that are this user's."""
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class SignalCanary:
    """A child that dies of any signal, and so shows whether a signal to this process has reached its descendants too.

    Some sites signal only the processes that Slurm started, and others all below them. A user's program must get
    the signal once: twice may cut short its save.
    """

    def __init__(self, own_group: bool = False) -> None:
        """Start the child. With `own_group`, it leads a new process group, which other children can join."""
        self.process = self._start(0 if own_group else None)
        self.group = os.getpgid(self.process.pid)

    @staticmethod
    def _start(group: int | None) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=group)

    def saw(self, number: int) -> bool:
        """Return whether the child has died of this signal. A dead child is replaced."""
        try:
            code = self.process.wait(0.3)
        except subprocess.TimeoutExpired:
            return False
        self.dismiss()
        self.process = self._start(None)
        return code == -number

    def dismiss(self) -> None:
        self.process.communicate()


def measure_largest_child() -> int | None:
    """Return the most bytes that any one descendant has had resident, of those that have ended."""
    if sys.platform != "linux":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024


def count_oom_kills() -> int:
    """Return how many processes the kernel has killed for memory on this node."""
    with suppress(OSError):  # Only Linux has this file.
        for line in Path("/proc/vmstat").read_bytes().splitlines():
            if line.startswith(b"oom_kill "):
                return int(line.split()[1])
    return 0
