"""Find and signal the processes that a rank has started."""

import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "time"}
_RUNTIMES = ("starter", "appinit", "sinit")
_PR_SET_CHILD_SUBREAPER = 36


class Process(NamedTuple):
    pid: int
    cpu_seconds: float  # with those of the children that it has waited for
    memory: int


def adopt_orphans() -> None:
    """So that a process that outlives its parent can still be found, and ended."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _children() -> dict[int, list[Process]]:
    children = defaultdict(list)
    ticks, page = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
    for name in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb", buffering=0) as file:
            fields = file.read(1024).rpartition(b")")[2].split()
            process = Process(int(name), sum(map(int, fields[11:15])) / ticks, int(fields[21]) * page)
            children[int(fields[1])].append(process)
    return children


def descendants(pids: Iterable[int]) -> list[Process]:
    children = _children()
    found = [child for pid in pids for child in children[pid]]
    for process in found:
        found.extend(children[process.pid])
    return found


def _name_of(pid: int) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return ""


def _is_shell(pid: int) -> bool:
    with suppress(OSError):
        return _name_of(pid) in _SHELLS or Path(f"/proc/{pid}/exe").readlink().name in _SHELLS
    return False


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def ask_to_stop(pid: int) -> None:
    """Shells pass no signal on. Below them it stops: a data loader's dying workers would spoil the save."""
    children, pids = _children(), [pid]
    for parent in pids:
        if _is_shell(parent) or _name_of(parent).startswith(_RUNTIMES):
            pids.extend(child.pid for child in children[parent])
    # A container's runtime would pass on a second one, and its mounts must last.
    send((pid for pid in pids if not _name_of(pid).startswith((*_RUNTIMES, "squashfuse", "fuse"))), signal.SIGTERM)


class Witness:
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
