"""What a supervisor needs from the place where it runs: Slurm, or this machine."""

import os
import re
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime import causes
from computeai_hpc.runtime.batch_shell import Command
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.schedulers import local
from computeai_hpc.schedulers.slurm import commands, queue
from computeai_hpc.schedulers.slurm.discovery import node_addresses
from computeai_hpc.schedulers.slurm.states import translate
from computeai_hpc.spec.plan import Plan, PlannedRole, by_need
from computeai_hpc.workspace import files
from computeai_hpc.workspace.history import History
from computeai_hpc.workspace.layout import AttemptFolder, JobFolder
from computeai_hpc.workspace.records import Cause, Handover

# They would show each task only its own GPU, and then set_device(LOCAL_RANK) fails.
_PER_TASK = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
_MOST_SUCCESSORS = 3
_QUERY_TIMEOUT = 15
_PAUSES = (2, 5, 15, 30, 60, 60, 120)


def _launcher(attempt: AttemptFolder) -> list[str]:
    return [sys.executable, "-I", "-S", sys.argv[0], "launch", str(attempt.path)]


class Host(ABC):
    slurm_id: str | None = None
    element = 0  # its index in an array
    restarts = 0
    requeued = False  # already on its way back, as of the last call of `interruption`
    answered = True  # whether that call got an answer
    successor: str | None = None  # of a service, submitted while it still runs
    left = False  # nothing more is to run in this allocation

    def __init__(self, plan: Plan, job: JobFolder, request: int, part: int) -> None:
        self.nodes, self.part = os.uname().nodename, part
        self._plan, self._job, self._request = plan, job, request
        self._began = time.monotonic()
        self._log, self._log_start = job.scheduler_log(self.slurm_id), 0

    def begin_attempt(self) -> tuple[Path, int]:
        """The scheduler's log, and where this attempt's part of it begins."""
        self._began, self._log_start = time.monotonic(), files.size(self._log)
        return self._log, self._log_start

    def seconds_left(self) -> float | None:
        limit = self._plan.allocation.seconds
        return limit and limit - (time.monotonic() - self._began)

    def hand_over(self, handover: Handover) -> None:
        self.left = True
        path = self._job.handover(self.slurm_id or f"local-{self._request}")
        try:
            self._job.handovers.mkdir(exist_ok=True)
            files.replace(path, handover)
        except OSError as error:
            files.report_unwritten(path, error)

    @abstractmethod
    def launchers(self, attempt: AttemptFolder) -> list[Command]: ...

    @abstractmethod
    def alive(self, histories: list[History]) -> list[str]:
        """What the scheduler still has of these tasks."""

    def addresses(self, hosts: dict[str, str]) -> dict[str, str]:
        """From the names of nodes, each with its host's."""
        return hosts

    @property
    def _ports(self) -> dict[str, str]:
        roles: list[PlannedRole | None] = [*self._plan.roles] or [None]
        return {"COMPUTEAI_PORTS": str(max(sum(self._plan.ports_of(role).values()) for role in roles))}

    def interruption(self) -> Cause | None:
        return None

    def has_room(self, share: float) -> bool:
        """Whether the allocation has this share of one attempt's time limit left."""
        return True

    def come_back(self, signals: Signals) -> None:
        self.left = True

    def call_successor(self) -> bool:
        """Whether there is no need to look again."""
        return True

    def check_on_successor(self) -> None:
        self.successor = None

    def is_queued(self, slurm_id: str) -> bool:
        return False

    def dismiss_successor(self) -> None:
        self.successor = None

    def resubmit(self, dependency: str, refusal: str = "") -> None:
        self.left = True

    def stay_away(self) -> None:
        self.left = True


class LocalHost(Host):
    def launchers(self, attempt: AttemptFolder) -> list[Command]:
        ranks = range(self._plan.allocation.ranks)
        return [(_launcher(attempt), os.environ | self._ports | {"COMPUTEAI_LOCAL_RANK": str(rank)}) for rank in ranks]

    def alive(self, histories: list[History]) -> list[str]:
        return [
            other.name for other in histories if local.is_alive(other.folder, other.number, other.part(other.number))
        ]


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Slurm signals our children too, and they inherit this mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class SlurmHost(Host):
    def __init__(self, plan: Plan, job: JobFolder, request: int, part: int) -> None:
        # One element's own job id is the whole array's, and requeueing that would requeue its siblings.
        self._id = self._own_id = os.environ["SLURM_JOB_ID"]
        if plan.array:
            self.element = int(os.environ["SLURM_ARRAY_TASK_ID"])
            self._id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{self.element}"
        self.slurm_id, self._successors = self._id, 0
        super().__init__(plan, job, request, part)
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        parts = [os.environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{group}") for group in range(len(plan.components))]
        self.nodes = ",".join(dict.fromkeys(filter(None, parts))) or os.environ.get("SLURM_JOB_NODELIST", "")
        if plan.wrapped:
            self._log = Path(os.path.realpath("/proc/self/fd/2"))
        self._seconds = plan.array.seconds if plan.array else plan.allocation.seconds
        self._ends_at = self._seconds and time.monotonic() + self._seconds
        if self.restarts and (earlier := files.read_if_whole(job.handover(self._id), Handover)):
            self.successor = earlier.successor if plan.recovery.service else None
            if not earlier.successor:
                job.handover(self._id).unlink()  # somebody has found it a way back

    def launchers(self, attempt: AttemptFolder) -> list[Command]:
        """A step for each part of a heterogeneous job: in one step, only the first part would get our input."""
        parts, steps, first = self._plan.components or [self._plan.allocation], [], 0
        environ = {name: value for name, value in os.environ.items() if not name.startswith(_PER_TASK)} | self._ports
        for at, asked in enumerate(parts):
            flags = [f"--ntasks={asked.ranks}", "--kill-on-bad-exit=1", "--wait=0", "--export=ALL", "--input=all"]
            flags += [f"--het-group={by_need(parts).index(at)}"] * (len(parts) > 1)
            flags += [f"--cpus-per-task={asked.cpus_per_task}"] * bool(asked.cpus_per_task)
            own = environ | {"COMPUTEAI_FIRST_RANK": str(first)}
            steps.append((["srun", *flags, *self._plan.srun_flags, *_launcher(attempt)], own))
            first += asked.ranks
        return steps

    def alive(self, histories: list[History]) -> list[str]:
        wanted = {slurm_id for other in histories for slurm_id in other.slurm_ids_of(other.number)[-1:]}
        live = (entry for entry in queue.my_jobs(os.environ) if translate(entry.state)[1] is None)
        return [slurm_id for entry in live for slurm_id in entry.ids if slurm_id in wanted]

    def addresses(self, hosts: dict[str, str]) -> dict[str, str]:
        with _undisturbed():
            return node_addresses(self._plan.master_addr, hosts, os.environ)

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
            rounded_up = -(self._seconds or 0) % 60  # Slurm counts in minutes
            self._ends_at = entry.seconds_left and time.monotonic() + entry.seconds_left - rounded_up
        packed = self._plan.array and self._plan.array.pack > 1
        limits = (self._ends_at and self._ends_at - time.monotonic(), super().seconds_left() if packed else None)
        return min(filter(None, limits), default=None)

    def _said(self) -> str:
        said = files.read_end(self._log, self._log_start)
        if not self._plan.wrapped:
            return said
        # The rest is the script's own output, its steps' endings, and other elements' that share the file.
        return "\n".join(re.findall(rf"^.*(?:\*\*\* JOB {self._own_id} |Exceeded job memory limit).*$", said, re.M))

    def interruption(self) -> Cause | None:
        entry = self._entry()
        self.answered, self.requeued = entry is not None, causes.was_requeued(entry, self.restarts)
        return causes.of_interruption(entry, self.restarts, self._said())

    def has_room(self, share: float) -> bool:
        limit = self._plan.allocation.seconds
        return not limit or not self._ends_at or self._ends_at - time.monotonic() > limit * share

    def come_back(self, signals: Signals) -> None:
        self.left = True
        if self.successor and self.requeued:
            self.stay_away()
        if self.requeued or self.successor:
            return
        try:
            self._requeue()
        except ComputeAIError as error:
            cause = self.interruption()
            if not self.requeued and cause is not Cause.CANCELLED:
                # Last in line where tasks are throttled, since it will be outside its array's count.
                throttled = self._plan.array and self._plan.array.max_parallel
                self.resubmit("singleton" if throttled else f"afterany:{self._id}", error.detail)
            return
        # An scancel that came just before our requeue is undone by it. Slurm's parting line tells.
        if signals.wait_for_termination(5) and causes.in_slurm_log(self._said()) is Cause.CANCELLED:
            self.stay_away()

    def _requeue(self) -> None:
        """A controller that is down usually returns, and nothing outside this job would ask again."""
        for pause in _PAUSES:
            try:
                self._run("scontrol", "requeue", self._id)
                return
            except commands.SlurmRefusal:
                raise
            except ComputeAIError:
                time.sleep(pause)
        self._run("scontrol", "requeue", self._id)

    def _submit_again(self, *more: str) -> str:
        wrapped, suffix = self._plan.wrapped, f"_{self.element}" if self._plan.array else ""
        flags = [*map(os.fsdecode, wrapped.options)] if wrapped else []
        flags += [*more, *([f"--array={self.element}"] if suffix else [])]
        kept = {name: value for name, value in os.environ.items() if name.startswith("SBATCH_")}
        kept.pop("SBATCH_WAIT", None)
        script, folder = self._job.request(self._request, "sbatch"), os.environ["SLURM_SUBMIT_DIR"] if wrapped else None
        with _undisturbed():
            environ = commands.without_job_variables(os.environ) | kept
            return commands.sbatch(script, environ, *flags, cwd=folder, part=self.part)[0] + suffix

    def is_queued(self, slurm_id: str) -> bool:
        """In doubt it is, since two successors would be one too many."""
        try:
            with _undisturbed():
                entry = queue.one_job(slurm_id, os.environ, _QUERY_TIMEOUT)
        except commands.SlurmRefusal:
            return False
        except ComputeAIError:
            return True
        return entry is not None and entry.state != "COMPLETING" and translate(entry.state)[1] is None

    def check_on_successor(self) -> None:
        """It may have been cancelled, or have failed, before it took over."""
        if not self.successor or self.is_queued(self.successor):
            return
        last = History(self._job, self.element).last
        if last is None or last.started.slurm_id == self._id:
            self.successor = None
            self._job.handover(self._id).unlink(missing_ok=True)

    def call_successor(self) -> bool:
        self.check_on_successor()
        if self._plan.recovery.may_resubmit and not self.successor and self._successors < _MOST_SUCCESSORS:
            try:
                self.successor = self._submit_again()
            except ComputeAIError as error:
                print(f"computeai: no successor could be submitted: {error}", file=sys.stderr, flush=True)
                return isinstance(error, commands.NoAnswer)  # it may exist, and two would be one too many
            self.hand_over(Handover(successor=self.successor))
            self.left, self._successors = False, self._successors + 1
        return not self.successor

    def dismiss_successor(self) -> None:
        if self.successor:
            with suppress(ComputeAIError):
                self._run("scancel", self.successor)

    def resubmit(self, dependency: str, refusal: str = "") -> None:
        if not self._plan.recovery.may_resubmit:
            return self.hand_over(Handover(detail=f"{refusal}\nThis site allows no sbatch from inside a job.".strip()))
        try:
            successor = self._submit_again(f"--dependency={dependency}")
        except ComputeAIError as error:
            return self.hand_over(Handover(detail=f"{refusal}\n{error.detail or error.title}".strip()))
        self.hand_over(Handover(successor=successor))
        with suppress(ComputeAIError), _undisturbed():
            for dependent, text in queue.dependents(self._id, os.environ).items():
                if dependent != successor.partition("_")[0]:
                    repointed = re.sub(rf"(?<=:){self._id}(?![\d_])", successor, text)
                    self._run("scontrol", "update", f"JobId={dependent}", f"Dependency={repointed}")
        return None

    def stay_away(self) -> None:
        self.left = True
        with suppress(ComputeAIError):
            self._run("scancel", self._id)
