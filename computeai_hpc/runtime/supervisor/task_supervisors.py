"""Under --tasks-per-gpu, each running task has a supervisor of its own, as a child of the Slurm job's supervisor.

They are processes, so that one which hangs or dies takes no neighbour with it.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import ExitStack
from typing import IO

import msgspec

from computeai_hpc.common import log
from computeai_hpc.runtime.channel import LineSplitter
from computeai_hpc.runtime.own_command import make_own_command
from computeai_hpc.runtime.supervisor.allocations.base import Assignment
from computeai_hpc.runtime.supervisor.allocations.shared import Departure

PASSED_ON = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


def become_task_supervisor() -> None:
    """Die with the job's supervisor, as one process would, and take the signals that were held back so far."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)


class TaskSupervisor:
    """The process that runs one task's attempts. Its standard output carries its `Departure`."""

    def __init__(self, assignment: Assignment, slurm_id: str | None, task: int) -> None:
        self.task = task
        self.departure: Departure | None = None
        self.status: int | None = None  # It is None until the process has exited.
        self._lines = LineSplitter()
        numbers = map(str, (assignment.request, assignment.part, task))
        argv = make_own_command("supervise", str(assignment.job.path), *numbers)
        self._reader, writer = os.pipe()
        with ExitStack() as stack:
            stack.callback(os.close, writer)
            stderr = _open_steps_log(stack, assignment, slurm_id, task)
            # The child inherits this mask. A signal would kill it before it has set its handlers.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            self._process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=writer, stderr=stderr)

    def fileno(self) -> int:
        return self._reader

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def read(self) -> None:
        """Take what the process has written. The end of its output is the end of the process."""
        data = os.read(self._reader, 1 << 16)
        for line in self._lines.feed(data):
            with log.on_error("A task's supervisor has sent something unknown.", msgspec.DecodeError):
                self.departure = msgspec.json.decode(line, type=Departure)
        if not data:
            os.close(self._reader)
            self.status = self._process.wait()


def _open_steps_log(
    stack: ExitStack, assignment: Assignment, slurm_id: str | None, task: int
) -> IO[bytes] | int | None:
    """Return where the task's srun is to print. Without Slurm, that is the job's own log."""
    if slurm_id is None:
        return None
    with log.on_error("The log of a task's steps could not be opened.", OSError):
        return stack.enter_context(assignment.job.steps_log(slurm_id, task).open("ab"))
    return subprocess.DEVNULL


def wait_for_news(running: list[TaskSupervisor], wake_up: int) -> None:
    """Wait until a supervisor reports or exits, or until the descriptor `wake_up` can be read."""
    readable, _, _ = select.select([wake_up, *(supervisor.fileno() for supervisor in running)], [], [])
    for supervisor in running:
        if supervisor.fileno() in readable:
            supervisor.read()
