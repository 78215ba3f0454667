"""A supervisor's dealings with Slurm: starting the ranks, learning of interruptions, and the way back."""

import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from computeai_hpc.cluster.schedulers.slurm import commands, exclusion, queue
from computeai_hpc.cluster.schedulers.slurm.discovery import host_names, node_addresses
from computeai_hpc.cluster.schedulers.slurm.states import translate
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.supervisor import causes, clock, requeue
from computeai_hpc.runtime.supervisor.allocations import Allocation, launcher_command
from computeai_hpc.runtime.supervisor.batch_shell import Command
from computeai_hpc.spec.plan import Plan, by_need
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import AttemptFolder, JobFolder
from computeai_hpc.storage.workspace.records import Cause, Handover

# They would show each task only its own GPU, and then set_device(LOCAL_RANK) fails.
_PER_TASK = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
_MOST_SUCCESSORS = 3
_QUERY_TIMEOUT = 15


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Slurm signals our children too, and they inherit this mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class SlurmAllocation(Allocation):
    def __init__(self, plan: Plan, job: JobFolder, request: int, part: int) -> None:
        # One element's own job id is the whole array's, and requeueing that would requeue its siblings.
        self._id = self._own_id = os.environ["SLURM_JOB_ID"]
        if plan.array:
            self.element = int(os.environ["SLURM_ARRAY_TASK_ID"])
            self._id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{self.element}"
        self.slurm_id = self._id
        self._successors = 0
        self._requeued: bool | None = False  # It is None where the log has told of the ending, and not of that.
        self._avoided: list[str] = []
        self._avoids_for_all_tasks = False
        super().__init__(plan, job, request, part)
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        parts = [os.environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{group}") for group in range(len(plan.components))]
        self.nodes = ",".join(dict.fromkeys(filter(None, parts))) or os.environ.get("SLURM_JOB_NODELIST", "")
        if plan.wrapped:
            self._log = Path(os.path.realpath("/proc/self/fd/2"))
        self._seconds = plan.array.seconds if plan.array else plan.allocation.seconds
        self._ends_at = self._seconds and clock.now() + self._seconds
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
            steps.append((["srun", *flags, *self._plan.srun_flags, *launcher_command(attempt)], own))
            first += asked.ranks
        return steps

    def alive(self, histories: list[TaskRecords]) -> list[str]:
        wanted = {slurm_id for other in histories for slurm_id in other.slurm_ids_of(other.number)[-1:]}
        live = (entry for entry in queue.my_jobs(os.environ) if translate(entry.state)[1] is None)
        return [slurm_id for entry in live for slurm_id in entry.ids if slurm_id in wanted]

    def addresses(self, hosts: dict[str, str]) -> dict[str, str]:
        with _undisturbed():
            return node_addresses(self._plan.master_addr, hosts, os.environ)

    def node_names(self) -> list[str]:
        with suppress(ComputeAIError), _undisturbed():
            return host_names(self.nodes, os.environ)
        return []

    def _run(self, *command: str) -> str:
        with _undisturbed():
            return commands.run(list(command), os.environ, _QUERY_TIMEOUT)

    def _ask(self) -> queue.QueueEntry | None:
        with suppress(ComputeAIError), _undisturbed():
            return queue.one_job(self._id, os.environ, _QUERY_TIMEOUT)
        return None

    def _entry(self) -> queue.QueueEntry | None:
        """Ask the controller, unless the log says that Slurm is ending the job. Then no time may be lost."""
        if causes.ended_by_slurm(self._said()):
            return None
        answers: list[queue.QueueEntry | None] = []
        asking = threading.Thread(target=lambda: answers.append(self._ask()), daemon=True)
        asking.start()
        while True:
            asking.join(0.5)
            if not asking.is_alive() or causes.ended_by_slurm(self._said()):
                return answers[0] if answers else None

    def seconds_left(self) -> float | None:
        """Asked of Slurm, since an admin may change the limit."""
        if entry := self._entry():
            rounded_up = -(self._seconds or 0) % 60  # Slurm counts in minutes
            self._ends_at = entry.seconds_left and clock.now() + entry.seconds_left - rounded_up
        packed = self._plan.array and self._plan.array.pack > 1
        limits = (self._ends_at and self._ends_at - clock.now(), super().seconds_left() if packed else None)
        return min(filter(None, limits), default=None)

    def _said(self) -> str:
        try:
            said = files.read_end(self._log, self._log_start)
        except OSError:  # A broken mount must not keep the job from its requeue.
            return ""
        if not self._plan.wrapped:
            return said
        # The rest is the script's own output, its steps' endings, and other elements' that share the file.
        return "\n".join(re.findall(rf"^.*(?:\*\*\* JOB {self._own_id} |Exceeded job memory limit).*$", said, re.M))

    def interruption(self) -> Cause | None:
        entry = self._entry()
        said = self._said()
        if entry is None and (logged := causes.ended_by_slurm(said)):
            self.answered = True
            self._requeued = True if logged is Cause.REQUEUED else None
            return logged
        self.answered = entry is not None
        self._requeued = causes.was_requeued(entry, self.restarts)
        return causes.classify_interruption(entry, self.restarts, said)

    def is_requeued(self) -> bool:
        if self._requeued is None:
            self._requeued = causes.was_requeued(self._ask(), self.restarts)
        return self._requeued

    def avoid(self, nodes: list[str], for_all_tasks: bool) -> None:
        self._avoided = nodes
        self._avoids_for_all_tasks = for_all_tasks

    def readmit(self, nodes: list[str]) -> None:
        if not nodes or not self._plan.array:
            return
        array = self._id.partition("_")[0]
        with suppress(ComputeAIError), _undisturbed():
            before = queue.excluded_nodes(self._id, os.environ, _QUERY_TIMEOUT)
            names = host_names(before, os.environ) if before else []
            kept = exclusion.joined(*(name for name in names if name not in nodes))
            self._run("scontrol", "update", f"JobId={array}", f"ExcNodeList={kept}")

    def has_room(self, share: float) -> bool:
        limit = self._plan.allocation.seconds
        return not limit or not self._ends_at or self._ends_at - clock.now() > limit * share

    def requeue_self(self, signals: Signals) -> None:
        self.left = True
        if self.successor:
            if self.is_requeued():
                self.cancel_self()
            return
        if self._requeued:
            return
        # This comes before the requeue, after which Slurm leaves us only its KillWait.
        excluded = self._nodes_to_exclude()
        if self.needs_new_job and self._plan.recovery.may_resubmit and self._is_replaced(excluded):
            return
        try:
            self._requeue()
        except ComputeAIError as error:
            self._come_back_without_requeue(error, excluded)
            return
        if excluded:
            self._exclude(excluded)
        # An scancel that came just before our requeue is undone by it. Slurm's parting line tells.
        if signals.wait_for_termination(5) and causes.in_slurm_log(self._said()) is Cause.CANCELLED:
            self.cancel_self()

    def _come_back_without_requeue(self, error: ComputeAIError, excluded: str) -> None:
        entry = self._ask()
        is_cancelled = causes.classify_interruption(entry, self.restarts, self._said()) is Cause.CANCELLED
        if is_cancelled or causes.was_requeued(entry, self.restarts):
            return
        self.resubmit(self._after_this_job, error.detail, excluded)

    @property
    def _after_this_job(self) -> str:
        # It is last in line where tasks are throttled, since it will be outside its array's count.
        is_throttled = self._plan.array and self._plan.array.max_parallel
        return "singleton" if is_throttled else f"afterany:{self._id}"

    def _is_replaced(self, excluded: str) -> bool:
        try:
            self._submit_in_our_place(self._after_this_job, excluded)
        except ComputeAIError:
            # If Slurm has taken it after all, it waits for this job, and then finds nothing left to do.
            return False
        return True

    def _nodes_to_exclude(self) -> str:
        """Return the job's new list of excluded nodes, or nothing if it is to stay as it is."""
        if not self._avoided:
            return ""
        try:
            script = files.read_text(self._job.request(self._request, "sbatch"))
        except OSError:  # The node's fault may be that it cannot read the file.
            script = exclusion.script_of(self._plan.directives)
        flags = list(map(os.fsdecode, self._plan.wrapped.options)) if self._plan.wrapped else []
        with suppress(ComputeAIError), _undisturbed():
            before = queue.excluded_nodes(self._id, os.environ, _QUERY_TIMEOUT)
            if spared := exclusion.spared(self._avoided, before, script, os.environ, flags):
                return exclusion.joined(before, *spared)
        return ""

    def _exclude(self, nodes: str) -> None:
        """Slurm changes only a job that waits, and holds a requeued one for long enough."""
        # The array's other tasks would otherwise each find the same fault. Those that run are refused.
        slurm_id = self._id.partition("_")[0] if self._avoids_for_all_tasks else self._id
        with suppress(ComputeAIError):
            self._run("scontrol", "update", f"JobId={slurm_id}", f"ExcNodeList={nodes}")

    def _requeue(self) -> None:
        with _undisturbed():
            if self._plan.array and causes.ended_by_slurm(self._said()) is Cause.PREEMPTED:
                requeue.with_its_siblings(self._job, self._id)
            else:
                requeue.alone(self._id)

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
        last = TaskRecords(self._job, self.element).last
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

    def resubmit(self, dependency: str, refusal: str = "", excluded: str = "") -> None:
        if not self._plan.recovery.may_resubmit:
            self.hand_over(Handover(detail=f"{refusal}\nThis site allows no sbatch from inside a job.".strip()))
            return
        try:
            self._submit_in_our_place(dependency, excluded)
        except ComputeAIError as error:
            self.hand_over(Handover(detail=f"{refusal}\n{error.detail or error.title}".strip()))

    def _submit_in_our_place(self, dependency: str, excluded: str) -> None:
        flags = [f"--dependency={dependency}"]
        if excluded:
            flags.append(f"--exclude={excluded}")
        successor = self._submit_again(*flags)
        self.hand_over(Handover(successor=successor))
        with suppress(ComputeAIError), _undisturbed():
            for dependent, text in queue.dependents(self._id, os.environ).items():
                if dependent != successor.partition("_")[0]:
                    repointed = re.sub(rf"(?<=:){self._id}(?![\d_])", successor, text)
                    self._run("scontrol", "update", f"JobId={dependent}", f"Dependency={repointed}")

    def cancel_self(self) -> None:
        self.left = True
        with suppress(ComputeAIError):
            self._run("scancel", self._id)
