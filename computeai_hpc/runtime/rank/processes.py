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
    cpu_seconds: float  # with those of the children that it has waited for
    memory: int


def adopt_orphans() -> None:
    """So that a process that outlives its parent can still be found, and ended."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _children() -> dict[int, list[ProcessInfo]]:
    children = defaultdict(list)
    ticks, page = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
    for name in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb", buffering=0) as file:
            fields = file.read(1024).rpartition(b")")[2].split()
            process = ProcessInfo(int(name), sum(map(int, fields[11:15])) / ticks, int(fields[21]) * page)
            children[int(fields[1])].append(process)
    return children


def descendants(pids: Iterable[int]) -> list[ProcessInfo]:
    children = _children()
    found = [child for pid in pids for child in children[pid]]
    for process in found:
        found.extend(children[process.pid])
    return found


class ProcessTree:
    """The processes of this node, as they are now."""

    def __init__(self) -> None:
        self._children = _children()

    def children(self, pid: int) -> list[int]:
        return [child.pid for child in self._children.get(pid, [])]

    def all(self) -> list[int]:
        return [process.pid for siblings in self._children.values() for process in siblings]


def _read(pid: int, name: str) -> bytes:
    """Return nothing for a process that is gone, or that is another user's."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""


def name_of(pid: int) -> str:
    return os.fsdecode(_read(pid, "comm")).strip()


def program_of(pid: int) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/exe").readlink().name
    return ""


def arguments_of(pid: int) -> list[str]:
    return os.fsdecode(_read(pid, "cmdline")).split("\0")


def environment_of(pid: int) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in os.fsdecode(_read(pid, "environ")).split("\0"))
    return {name: value for name, _, value in pairs if name}


def is_alive(pid: int) -> bool:
    state = _read(pid, "stat").rpartition(b")")[2].split()[:1]
    return state not in ([], [b"Z"])


def _is_in_mask(pid: int, mask: bytes, number: int) -> bool:
    bits = _read(pid, "status").partition(mask)[2].split()[:1]
    return bool(bits and int(bits[0], 16) >> (number - 1) & 1)


def catches(pid: int, number: int) -> bool:
    return _is_in_mask(pid, b"SigCgt:", number)


def dies_of(pid: int, number: int) -> bool:
    return not any(_is_in_mask(pid, mask, number) for mask in (b"SigCgt:", b"SigIgn:", b"SigBlk:"))


def outside_with(variables: dict[str, str], tree: ProcessTree) -> set[int]:
    """Return the processes that have these variables, and that are not below this one."""
    own = {process.pid for process in descendants([os.getpid()])}
    return {pid for pid in tree.all() if pid not in own and variables.items() <= environment_of(pid).items()}


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class SignalCanary:
    """Tells whether a signal that we got has reached our descendants too, by dying of it.

    Some sites signal only the processes that Slurm started, and others all below them. A user's program must get
    the signal once: twice may cut short its save.
    """

    def __init__(self, own_group: bool = False) -> None:
        self.process = self._start(0 if own_group else None)
        self.group = os.getpgid(self.process.pid)

    @staticmethod
    def _start(group: int | None) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=group)

    def saw(self, number: int) -> bool:
        try:
            code = self.process.wait(0.3)
        except subprocess.TimeoutExpired:
            return False
        self.dismiss()
        self.process = self._start(None)
        return code == -number

    def dismiss(self) -> None:
        self.process.communicate()


def oom_kills() -> int:
    """How many processes the kernel has killed for memory on this node."""
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_bytes().splitlines():
            if line.startswith(b"oom_kill "):
                return int(line.split()[1])
    return 0
