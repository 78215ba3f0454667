"""Get SIGTERM to the process that trains, once, and keep the processes above it from cutting its save short.

Slurm signals only a task's first process at most sites, and few wrappers pass the signal on in a useful way.
"""

import os
import signal
import subprocess
from contextlib import suppress

from computeai_hpc.common import log
from computeai_hpc.runtime.rank import processes
from computeai_hpc.runtime.rank.processes import ProcessTree

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "time"}
# A container's runtime would pass on a second signal, and its mounts must last.
_CONTAINER_RUNTIMES = ("starter", "appinit", "sinit", "squashfuse", "fuse")
_TORCHRUN = "pt_elastic"


def _is_shell(pid: int) -> bool:
    return processes.read_name(pid) in _SHELLS or processes.read_program(pid) in _SHELLS


def _kills_on_sigterm(pid: int) -> bool:
    """Return whether this wrapper would kill its child, as accelerate does after five seconds."""
    words = [os.path.basename(word) for word in processes.read_arguments(pid)[:4]]
    is_accelerate = "accelerate.commands.launch" in words or {"accelerate", "launch"} <= set(words)
    return is_accelerate and processes.read_name(pid) != _TORCHRUN


def _may_save(pid: int) -> bool:
    """Return whether this is a Python with a handler for SIGTERM."""
    return processes.catches(pid, signal.SIGTERM) and processes.read_program(pid).startswith("python")


def _is_a_filter(pid: int) -> bool:
    """Return whether this is like tee, which ends with its input, and whose death would break the rank's prints."""
    with suppress(OSError):  # The process has exited.
        reads_a_pipe = os.readlink(f"/proc/{pid}/fd/0").startswith("pipe:")
        return reads_a_pipe and processes.dies_of(pid, signal.SIGTERM) and not _is_shell(pid)
    return False


def _is_passed_over(pid: int, tree: ProcessTree) -> bool:
    """Return whether this process must get no signal, although those below it do."""
    if processes.read_name(pid).startswith(_CONTAINER_RUNTIMES):
        return True
    return _kills_on_sigterm(pid) and bool(tree.children(pid))


class StopRequest:
    """One request to a rank to save and exit."""

    def __init__(self, output: int | None, nested_step: dict[str, str] | None) -> None:
        """Take the pipe of the rank's output, and the variables that mark its processes if Pyxis runs them."""
        self._output = output
        self._nested_step = nested_step
        self._saving: list[int] = []
        self._paused: list[int] = []  # These are parents of saving processes, and are ended after them.

    def send(self, pid: int) -> None:
        """Send SIGTERM to the right processes at and below the rank's first process."""
        tree = ProcessTree()
        targets = []
        for top in self._find_tops(pid, tree):
            targets += self._choose_targets(top, tree)
        self._saving += filter(_may_save, targets)
        if self._saving:
            targets = [target for target in targets if not _is_a_filter(target)]
        processes.send(self._paused, signal.SIGSTOP)
        if self._paused:
            self._keep_pipes_flowing()
        processes.send(targets, signal.SIGTERM)

    def note_sent_to_all(self) -> None:
        """Note that Slurm itself has signalled every process, so that those which may save are waited for."""
        pids = [process.pid for process in processes.descendants([os.getpid()])]
        self._saving += filter(_may_save, pids)

    def _find_tops(self, pid: int, tree: ProcessTree) -> set[int]:
        """Return the topmost processes of the rank.

        The srun of Pyxis answers SIGTERM with SIGKILL, so the processes of its step are taken once it has begun.
        """
        if not self._nested_step:
            return {pid}
        members = processes.find_outsiders_with(self._nested_step, tree)
        children = {child for member in members for child in tree.children(member)}
        return members - children or {pid}

    def _choose_targets(self, pid: int, tree: ProcessTree) -> list[int]:
        """Return the processes at and below this one that are to get SIGTERM, and note those that are to be paused."""
        is_shell = _is_shell(pid)
        is_passed_over = _is_passed_over(pid, tree)
        # The search stops at a process with a handler, since a data loader's dying workers would spoil the save.
        if not is_shell and not is_passed_over and not processes.dies_of(pid, signal.SIGTERM):
            return [pid]
        below = []
        for child in tree.children(pid):
            below += self._choose_targets(child, tree)
        if is_passed_over:
            return below
        # A shell's children outlive it, but not in a step of their own, which would end with the shell.
        is_safe_to_end = is_shell and not self._nested_step
        if is_safe_to_end or not any(map(_may_save, below)):
            return [pid, *below]
        # This parent's death could take its children along, and alive it would take their exit for success.
        self._paused.append(pid)
        return below

    def _keep_pipes_flowing(self) -> None:
        """Copy to the log what a paused parent would have read, so that its child does not block in mid-save."""
        if self._output is None:
            return
        pipes = {}
        for pid in self._saving:
            for path in (f"/proc/{pid}/fd/1", f"/proc/{pid}/fd/2"):
                with suppress(OSError):  # The process has exited, or has closed the stream.
                    pipes[os.readlink(path)] = path
        own = f"/proc/self/fd/{self._output}"
        for name, path in pipes.items():
            if name.startswith("pipe:") and name != os.readlink(own):
                with (
                    log.on_error("A saving process's output could not be redirected.", OSError),
                    open(path, "rb") as source,
                    open(own, "wb") as target,
                ):
                    subprocess.Popen(["cat"], stdin=source, stdout=target)

    def poll(self) -> bool:
        """End the paused parents if no process may be saving any more. Return whether one still may."""
        self._saving = list(filter(processes.is_alive, self._saving))
        if not self._saving:
            processes.send(self._paused, signal.SIGTERM)
            processes.send(self._paused, signal.SIGCONT)
            self._paused = []
        return bool(self._saving)
