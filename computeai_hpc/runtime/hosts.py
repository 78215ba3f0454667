"""What a supervisor needs from the place where it runs: Slurm, or this machine."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime import causes
from computeai_hpc.runtime.channel import Hello
from computeai_hpc.runtime.decision import INTERRUPTIONS
from computeai_hpc.schedulers.slurm import commands, queue
from computeai_hpc.spec.plan import Plan
from computeai_hpc.workspace import files
from computeai_hpc.workspace.layout import AttemptFolder, JobFolder
from computeai_hpc.workspace.records import Cause, Resubmitted, Stranded

LOOPBACK = "127.0.0.1"
Command = tuple[list[str], dict[str, str]]
# They would show each task only its own GPU, and then set_device(LOCAL_RANK) fails.
_PER_TASK = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
_QUERY_TIMEOUT = 15


def _launcher(attempt: AttemptFolder) -> list[str]:
    return [sys.executable, "-I", "-S", sys.argv[0], "launch", str(attempt.path)]


class Host(Protocol):
    slurm_id: str | None
    restarts: int
    nodes: str
    requeued: bool  # already on its way back, as of the last call of `interruption`

    def launchers(self, attempt: AttemptFolder) -> list[Command]: ...
    def master_address(self, hellos: list[Hello]) -> str: ...
    def seconds_left(self) -> float | None: ...
    def interruption(self) -> Cause | None: ...
    def can_go_on_here(self, cause: Cause) -> bool: ...
    def come_back(self, was_terminated: Callable[[float], bool]) -> Resubmitted | Stranded | None: ...
    def stay_away(self) -> None: ...


class LocalHost:
    slurm_id: str | None = None
    restarts = 0
    requeued = False

    def __init__(self, plan: Plan) -> None:
        self.nodes = os.uname().nodename
        self._plan = plan
        self._began = time.monotonic()

    def launchers(self, attempt: AttemptFolder) -> list[Command]:
        self._began = time.monotonic()
        ranks = range(self._plan.allocation.ranks)
        return [(_launcher(attempt), os.environ | {"COMPUTEAI_LOCAL_RANK": str(rank)}) for rank in ranks]

    def master_address(self, hellos: list[Hello]) -> str:
        return LOOPBACK

    def seconds_left(self) -> float | None:
        limit = self._plan.allocation.seconds
        return limit and limit - (time.monotonic() - self._began)

    def interruption(self) -> Cause | None:
        return None

    def can_go_on_here(self, cause: Cause) -> bool:
        return True

    def come_back(self, was_terminated: Callable[[float], bool]) -> Stranded:
        return Stranded(detail="The job was told to end, and without Slurm nothing can start it again.")

    def stay_away(self) -> None:
        pass


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Slurm signals our children too, and they inherit this mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class SlurmHost:
    def __init__(self, plan: Plan, job: JobFolder, request: int) -> None:
        self._id = os.environ["SLURM_JOB_ID"]
        self.slurm_id: str | None = self._id
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.nodes = os.environ.get("SLURM_JOB_NODELIST", "")
        self.requeued = False
        self._plan = plan
        self._script = job.request(request, "sbatch")
        self._log = job.scheduler_log(self._id)
        self._log_start = 0
        self._ends_at = plan.allocation.seconds and time.monotonic() + plan.allocation.seconds

    def launchers(self, attempt: AttemptFolder) -> list[Command]:
        self._log_start = files.size(self._log)
        asked = self._plan.allocation
        flags = [f"--ntasks={asked.ranks}", "--kill-on-bad-exit=1", "--wait=0", "--export=ALL", "--input=all"]
        if asked.cpus_per_task:
            flags.append(f"--cpus-per-task={asked.cpus_per_task}")
        environ = {name: value for name, value in os.environ.items() if name not in _PER_TASK}
        return [(["srun", *flags, *self._plan.srun_flags, *_launcher(attempt)], environ)]

    def master_address(self, hellos: list[Hello]) -> str:
        first = hellos[0]
        if all(hello.node == first.node for hello in hellos):
            return LOOPBACK
        address = first.host
        if "{address}" in self._plan.master_addr:
            # A node's name need not resolve; the address at which Slurm reaches it does.
            with suppress(ComputeAIError):
                fields = self._run("scontrol", "show", "node", first.node_name).split()
                address = next((field[9:] for field in fields if field.startswith("NodeAddr=")), address)
        return self._plan.master_addr.replace("{address}", address).replace("{hostname}", first.host.split(".")[0])

    def _run(self, *command: str) -> str:
        with _undisturbed():
            return commands.run(list(command), os.environ, _QUERY_TIMEOUT)

    def _entry(self) -> queue.QueueEntry | None:
        with suppress(ComputeAIError), _undisturbed():
            return queue.one_job(self._id, os.environ, _QUERY_TIMEOUT)
        return None

    def seconds_left(self) -> float | None:
        """Asked of Slurm, since an admin may change the limit."""
        if entry := self._entry():
            rounded_up = -(self._plan.allocation.seconds or 0) % 60  # Slurm counts in minutes
            self._ends_at = entry.seconds_left and time.monotonic() + entry.seconds_left - rounded_up
        return self._ends_at and self._ends_at - time.monotonic()

    def _said(self) -> str:
        return files.read_text(self._log, self._log_start)

    def interruption(self) -> Cause | None:
        entry = self._entry()
        self.requeued = causes.was_requeued(entry, self.restarts)
        return causes.of_interruption(entry, self.restarts, self._said())

    def can_go_on_here(self, cause: Cause) -> bool:
        """After a failure, keeping the nodes beats queueing again while most of their time is left."""
        limit = self._plan.allocation.seconds
        plenty = not limit or not self._ends_at or self._ends_at - time.monotonic() > limit / 2
        return plenty and cause not in (Cause.TIME_LIMIT, Cause.LOST, Cause.OUT_OF_MEMORY, *INTERRUPTIONS)

    def come_back(self, was_terminated: Callable[[float], bool]) -> Resubmitted | Stranded | None:
        if self.requeued:
            return None
        try:
            self._persist(lambda: self._run("scontrol", "requeue", self._id))
        except ComputeAIError as error:
            cause = self.interruption()
            return None if self.requeued or cause is Cause.CANCELLED else self._resubmit(error)
        # An scancel that came just before our requeue is undone by it. Slurm's parting line tells.
        if was_terminated(5) and causes.in_slurm_log(self._said()) is Cause.CANCELLED:
            self.stay_away()
        return None

    def _persist(self, request: Callable[[], object]) -> None:
        """A controller that is down usually returns, and nothing outside this job would ask again."""
        for pause in (2, 5, 15, 30, 60, 60, 120):
            try:
                request()
                return
            except commands.SlurmRefusal:
                raise
            except ComputeAIError:
                time.sleep(pause)
        request()

    def _resubmit(self, refusal: ComputeAIError) -> Resubmitted | Stranded:
        if not self._plan.recovery.may_resubmit:
            return Stranded(detail=f"{refusal.detail}\nThis site allows no sbatch from inside a job.")
        try:
            with _undisturbed():
                environ = commands.without_job_variables(os.environ)
                slurm_id, _ = commands.sbatch(self._script, environ, f"--dependency=afterany:{self._id}")
        except ComputeAIError as error:
            return Stranded(detail=f"{refusal.detail}\n{error.detail or error.title}")
        return Resubmitted(slurm_id=slurm_id)

    def stay_away(self) -> None:
        with suppress(ComputeAIError):
            self._run("scancel", self._id)
