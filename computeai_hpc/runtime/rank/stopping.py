"""Get SIGTERM to the process that trains, once, and keep those above it from cutting its save short.

Slurm signals only a task's first process at most sites, and few wrappers pass the signal on in a useful way.
"""

import os
import signal
import subprocess
from contextlib import suppress

from computeai_hpc.runtime.rank import processes
from computeai_hpc.runtime.rank.processes import ProcessTree

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "time"}
# A container's runtime would pass on a second signal, and its mounts must last.
_RUNTIMES = ("starter", "appinit", "sinit", "squashfuse", "fuse")
_TORCHRUN = "pt_elastic"


def _is_shell(pid: int) -> bool:
    return processes.name_of(pid) in _SHELLS or processes.program_of(pid) in _SHELLS


def _kills_on_sigterm(pid: int) -> bool:
    """Say whether this wrapper would kill its child, as accelerate does after five seconds."""
    words = [os.path.basename(word) for word in processes.arguments_of(pid)[:4]]
    is_accelerate = "accelerate.commands.launch" in words or {"accelerate", "launch"} <= set(words)
    return is_accelerate and processes.name_of(pid) != _TORCHRUN


def _may_save(pid: int) -> bool:
    return processes.catches(pid, signal.SIGTERM) and processes.program_of(pid).startswith("python")


def _is_a_filter(pid: int) -> bool:
    """Say whether it is like tee, which ends with its input, and whose death would break a saving process's prints."""
    with suppress(OSError):
        reads_a_pipe = os.readlink(f"/proc/{pid}/fd/0").startswith("pipe:")
        return reads_a_pipe and processes.dies_of(pid, signal.SIGTERM) and not _is_shell(pid)
    return False


class Stop:
    """One request to a rank to save and exit."""

    def __init__(self, output: int | None, nested_step: dict[str, str] | None) -> None:
        """`output` is the pipe of the rank's output. `nested_step` has the variables that mark a step of its own."""
        self._output = output
        self._nested_step = nested_step
        self._saving: list[int] = []
        self._paused: list[int] = []

    def send(self, pid: int) -> None:
        tree = ProcessTree()
        told = [target for top in self._tops(pid, tree) for target in self._targets(top, tree)]
        self._saving += filter(_may_save, told)
        if self._saving:
            told = [one for one in told if not _is_a_filter(one)]
        processes.send(self._paused, signal.SIGSTOP)
        if self._paused:
            self._keep_pipes_flowing()
        processes.send(told, signal.SIGTERM)

    def note_sent_to_all(self) -> None:
        """Wait for those that Slurm itself has signalled."""
        self._saving += filter(_may_save, (process.pid for process in processes.descendants([os.getpid()])))

    def _tops(self, pid: int, tree: ProcessTree) -> set[int]:
        """Go round the srun of Pyxis, which answers SIGTERM with SIGKILL, unless its step has not begun."""
        members = processes.outside_with(self._nested_step, tree) if self._nested_step else set()
        return members - {child for member in members for child in tree.children(member)} or {pid}

    def _targets(self, pid: int, tree: ProcessTree) -> list[int]:
        is_shell = _is_shell(pid)
        is_passed_over = processes.name_of(pid).startswith(_RUNTIMES) or (_kills_on_sigterm(pid) and tree.children(pid))
        # Below a process with a handler it stops: a data loader's dying workers would spoil the save.
        if not is_shell and not is_passed_over and not processes.dies_of(pid, signal.SIGTERM):
            return [pid]
        below = [target for child in tree.children(pid) for target in self._targets(child, tree)]
        if is_passed_over:
            return below
        # A shell's children outlive it, but not in a step of their own, which would end with it.
        if (is_shell and not self._nested_step) or not any(map(_may_save, below)):
            return [pid, *below]
        # Its death could take its children along, and alive it would take their exit for success. So it waits.
        self._paused.append(pid)
        return below

    def _keep_pipes_flowing(self) -> None:
        """Copy to the log what a paused parent would have read, so that its child does not block in mid-save."""
        if self._output is None:
            return
        pipes = {}
        for path in (f"/proc/{pid}/fd/{stream}" for pid in self._saving for stream in (1, 2)):
            with suppress(OSError):
                pipes[os.readlink(path)] = path
        own = f"/proc/self/fd/{self._output}"
        for name, path in pipes.items():
            if name.startswith("pipe:") and name != os.readlink(own):
                with suppress(OSError), open(path, "rb") as source, open(own, "wb") as log:
                    subprocess.Popen(["cat"], stdin=source, stdout=log)

    def is_saving(self) -> bool:
        """Say whether a process that may be saving is left. Once none is, their parents are ended too."""
        self._saving = list(filter(processes.is_alive, self._saving))
        if not self._saving:
            processes.send(self._paused, signal.SIGTERM)
            processes.send(self._paused, signal.SIGCONT)
            self._paused = []
        return bool(self._saving)
