"""A supervisor's dealings with Slurm: learning of interruptions, and bringing the job back after one."""

import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from computeai_hpc.cluster.schedulers.slurm import commands, exclusion, queue
from computeai_hpc.cluster.schedulers.slurm.directives import find_value
from computeai_hpc.cluster.schedulers.slurm.discovery import host_names, node_addresses
from computeai_hpc.cluster.schedulers.slurm.states import translate
from computeai_hpc.common import files, log
from computeai_hpc.common.units import slurm_time
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.supervisor import causes, clock
from computeai_hpc.runtime.supervisor.allocations import requeue, srun
from computeai_hpc.runtime.supervisor.allocations.base import Allocation, Assignment, SbatchCall
from computeai_hpc.runtime.supervisor.allocations.scheduler_log import SchedulerLog, UserScriptLog
from computeai_hpc.runtime.supervisor.batch_shell import LauncherCommand
from computeai_hpc.runtime.supervisor.decision import INTERRUPTIONS
from computeai_hpc.spec.plan import Plan
from computeai_hpc.spec.tasks import join_elements
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import AttemptFolder
from computeai_hpc.storage.workspace.records import Cause, Handover

_QUERY_TIMEOUT = 15
_SIGTERM_AFTER_REQUEUE = 5  # Slurm's SIGTERM follows a requeue within so many seconds.


@contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Shield Slurm's commands from the SIGTERM that Slurm sends to the whole job. They inherit this mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _run(*command: str) -> None:
    with _sigterm_blocked():
        commands.run(list(command), os.environ, _QUERY_TIMEOUT)


def _read_node_list(plan: Plan) -> str:
    """Return Slurm's list of the job's nodes, over all components of a heterogeneous job."""
    lists = [os.environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{group}") for group in range(len(plan.components))]
    distinct = dict.fromkeys(filter(None, lists))
    return ",".join(distinct) or os.environ.get("SLURM_JOB_NODELIST", "")


def _has_ended(entry: queue.QueueEntry) -> bool:
    _, cause = translate(entry.state)
    return cause is not None


class SlurmAllocation(Allocation):
    """One Slurm job, or one element of an array."""

    slurm_id: str

    def __init__(self, assignment: Assignment, sbatch_call: SbatchCall) -> None:
        plan = assignment.plan
        slurm_id = os.environ["SLURM_JOB_ID"]
        time_limit = plan.allocation.seconds
        if plan.array:
            # One element's own job id is the whole array's, and requeueing that would requeue its siblings.
            self.element = int(os.environ["SLURM_ARRAY_TASK_ID"])
            slurm_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{self.element}"
            time_limit = plan.array.seconds
        scheduler_log = SchedulerLog(assignment.job.scheduler_log(slurm_id))
        if sbatch_call.has_user_logs:
            scheduler_log = UserScriptLog(os.environ["SLURM_JOB_ID"])
        super().__init__(assignment, slurm_id, _read_node_list(plan), scheduler_log)
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.may_submit = plan.recovery.may_resubmit
        self._sbatch_call = sbatch_call
        self._array_id = slurm_id.partition("_")[0]
        self._time_limit = time_limit
        # Until Slurm has said how much time it has granted, only the minimum is certain.
        certain = plan.allocation.min_seconds or time_limit
        self._ends_at = clock.now() + certain if certain else None
        # This is None where the log has shown that the job is ending, but not whether it has been requeued.
        self._is_requeued: bool | None = False
        self._node_addresses: dict[str, str] = {}
        self._avoided: list[str] = []
        self._avoids_for_all_tasks = False
        if self.restarts:
            self._review_earlier_handover()

    def _review_earlier_handover(self) -> None:
        earlier = files.read_if_whole(self._handover_file, Handover)
        if earlier is None:
            return
        self.earlier_successor = earlier.successor
        if not earlier.successor:
            # The record says that the job could not come back, and somebody has brought it back after all.
            self.delete_handover()

    def make_launcher_commands(self, attempt: AttemptFolder) -> list[LauncherCommand]:
        return srun.make_steps(self._plan, attempt, self._make_launcher_variables())

    def find_unfinished(self, histories: list[TaskRecords]) -> list[str]:
        wanted = {slurm_id for task in histories for slurm_id in task.list_slurm_ids(task.number)[-1:]}
        unfinished = [entry for entry in queue.my_jobs(os.environ) if not _has_ended(entry)]
        return [slurm_id for entry in unfinished for slurm_id in entry.ids if slurm_id in wanted]

    def resolve_addresses(self, hosts: dict[str, str]) -> dict[str, str]:
        with _sigterm_blocked():
            return node_addresses(self._plan.master_addr, hosts, os.environ, self._node_addresses)

    def list_nodes(self) -> list[str]:
        with log.on_error("The job's nodes could not be listed.", ComputeAIError), _sigterm_blocked():
            return host_names(self.nodes, os.environ)
        return []

    def _query(self) -> queue.QueueEntry | None:
        """Return what the controller says of this job, or None if it does not answer."""
        with log.on_error("Slurm did not report the job's state.", ComputeAIError), _sigterm_blocked():
            return queue.one_job(self.slurm_id, os.environ, _QUERY_TIMEOUT)
        return None

    def _query_unless_ending(self) -> queue.QueueEntry | None:
        """Ask the controller, but give up once the log says that Slurm is ending the job, when time is short."""
        if self._read_ending_from_log():
            return None
        answers: list[queue.QueueEntry | None] = []
        query = threading.Thread(target=lambda: answers.append(self._query()), daemon=True)
        query.start()
        query.join(0.5)
        while query.is_alive() and not self._read_ending_from_log():
            query.join(0.5)
        return answers[0] if answers else None

    def _read_ending_from_log(self) -> Cause | None:
        return causes.ended_by_slurm(self.scheduler_log.read())

    def refresh(self) -> None:
        entry = self._query_unless_ending()
        text = self.scheduler_log.read()
        logged = causes.ended_by_slurm(text)
        if entry is None and logged:
            self.has_answered = True
            self._is_requeued = True if logged is Cause.REQUEUED else None
            self.interruption = logged
        else:
            self.has_answered = entry is not None
            self._is_requeued = causes.was_requeued(entry, self.restarts)
            self.interruption = causes.classify_interruption(entry, self.restarts, text)
        state = entry.state if entry else "unknown"
        log.debug("Slurm's state of the job: %s. Interruption: %s.", state, self.interruption or "none")

    def is_requeued(self) -> bool:
        if self._is_requeued is None:
            self._is_requeued = causes.was_requeued(self._query(), self.restarts)
        return self._is_requeued

    def is_queued(self, slurm_id: str) -> bool:
        """Return whether another job is waiting or running. Say yes in doubt, lest a service get two successors."""
        try:
            with _sigterm_blocked():
                entry = queue.one_job(slurm_id, os.environ, _QUERY_TIMEOUT)
        except commands.SlurmRefusal:
            return False  # Slurm has forgotten the job.
        except ComputeAIError as error:
            log.warning("Slurm did not report the state of job %s.", slurm_id, error=error)
            return True
        return entry is not None and entry.state != "COMPLETING" and not _has_ended(entry)

    def seconds_left(self) -> float | None:
        """Ask Slurm how long the attempt may still run, since backfill or an admin may have changed the limit."""
        entry = self._query_unless_ending()
        if entry and entry.seconds_left:
            asked = self._time_limit or 0
            # Slurm has rounded the limit up to whole minutes, unless it has granted less than was asked for.
            rounding = -asked % 60 if (entry.limit or 0) >= asked else 0
            self._ends_at = clock.now() + entry.seconds_left - rounding
        elif entry:
            self._ends_at = None
        limits: list[float | None] = []
        if self._ends_at:
            limits.append(self._ends_at - clock.now())
        if self._plan.array and self._plan.array.pack > 1:
            # Each task of a pack also has a limit of its own.
            limits.append(super().seconds_left())
        return min(filter(None, limits), default=None)

    def has_time_left(self, share: float) -> bool:
        limit = self._plan.allocation.min_seconds or self._plan.allocation.seconds
        if not limit or not self._ends_at:
            return True
        return self._ends_at - clock.now() > limit * share

    def avoid(self, nodes: list[str], for_all_tasks: bool) -> None:
        self._avoided = nodes
        self._avoids_for_all_tasks = for_all_tasks

    def readmit(self, nodes: list[str]) -> None:
        if not nodes or not self._plan.array:
            return
        with log.on_error("The array could not be given its nodes back.", ComputeAIError), _sigterm_blocked():
            excluded = queue.excluded_nodes(self.slurm_id, os.environ, _QUERY_TIMEOUT)
            names = host_names(excluded, os.environ) if excluded else []
            still_excluded = exclusion.join_lists(*(name for name in names if name not in nodes))
            _run("scontrol", "update", f"JobId={self._array_id}", f"ExcNodeList={still_excluded}")

    def _choose_excluded_nodes(self) -> str:
        """Return the job's new list of excluded nodes, or an empty text if the list is to stay as it is."""
        if not self._avoided:
            return ""
        try:
            script = files.read_text(self._job.request(self._assignment.request, self._assignment.script))
        except OSError as error:
            # The node's fault may be that it cannot read the file.
            log.warning("The sbatch file could not be read.", error=error)
            script = exclusion.make_test_script(self._plan.directives)
        with log.on_error("The nodes to exclude could not be chosen.", ComputeAIError), _sigterm_blocked():
            excluded = queue.excluded_nodes(self.slurm_id, os.environ, _QUERY_TIMEOUT)
            dispensable = exclusion.choose_excludable(
                self._avoided, excluded, script, os.environ, self._sbatch_call.flags
            )
            if dispensable:
                return exclusion.join_lists(excluded, *dispensable)
        return ""

    def _exclude(self, nodes: str) -> None:
        """Exclude nodes after a requeue. Slurm changes only a job that waits, and holds a requeued job long enough."""
        # The array's other tasks would otherwise each find the same fault. Slurm refuses for those that run.
        slurm_id = self._array_id if self._avoids_for_all_tasks else self.slurm_id
        with log.on_error("The nodes could not be excluded for every task.", ComputeAIError):
            _run("scontrol", "update", f"JobId={slurm_id}", f"ExcNodeList={nodes}")

    def requeue_self(self, signals: Signals) -> None:
        self.has_left = True
        if self._is_requeued:
            log.debug("Slurm has requeued the job already.")
            self._ask_for_next_slice()
            return
        # This comes before the requeue, after which Slurm leaves the supervisor only its KillWait.
        excluded = self._choose_excluded_nodes()
        if self.needs_new_job and self.may_submit and self._try_to_replace_self(excluded):
            return
        try:
            self._send_requeue()
        except ComputeAIError as error:
            log.warning("The job could not be requeued.", error=error)
            self._resubmit_unless_settled(error, excluded)
            return
        if excluded:
            self._exclude(excluded)
        self._ask_for_next_slice()
        # The requeue undoes an scancel that came just before it. Slurm's last line in the log shows such an scancel.
        is_terminated = signals.wait_for_termination(_SIGTERM_AFTER_REQUEUE)
        if is_terminated and causes.in_slurm_log(self.scheduler_log.read()) is Cause.CANCELLED:
            self.cancel_self()

    def _ask_for_next_slice(self) -> None:
        """Set the time of a requeued job, which would else keep the limit that backfill has shortened."""
        if self.next_slice is None:
            return
        fields = [f"TimeMin={slurm_time(self.next_slice.min_seconds)}"]
        # Slurm refuses a new limit for a preempted job until that has left its nodes.
        if self.interruption is not Cause.PREEMPTED:
            fields.append(f"TimeLimit={slurm_time(self.next_slice.seconds)}")
        with log.on_error("The time of the next slice could not be set.", ComputeAIError):
            _run("scontrol", "update", f"JobId={self.slurm_id}", *fields)

    def _send_requeue(self) -> None:
        with _sigterm_blocked():
            if self._plan.array and self._read_ending_from_log() is Cause.PREEMPTED:
                requeue.requeue_with_siblings(self._job, self.slurm_id)
            else:
                requeue.requeue_alone(self.slurm_id)

    def _resubmit_unless_settled(self, error: ComputeAIError, excluded: str) -> None:
        """Submit a new job after a failed requeue, unless the job has been cancelled or requeued meanwhile."""
        entry = self._query()
        cause = causes.classify_interruption(entry, self.restarts, self.scheduler_log.read())
        if cause is Cause.CANCELLED or causes.was_requeued(entry, self.restarts):
            return
        self.resubmit(self._dependency_of_replacement, error.detail, excluded)

    @property
    def _dependency_of_replacement(self) -> str:
        if self._plan.array and self._plan.array.max_parallel:
            # The new job is outside its array's throttle, so it goes last in line.
            return "singleton"
        return f"afterany:{self.slurm_id}"

    def _try_to_replace_self(self, excluded: str) -> bool:
        """Submit a new job in this job's place, and return whether that worked."""
        # If Slurm has taken the job despite an error, it waits for this job, and then finds nothing left to do.
        with log.on_error("No new job could be submitted, so this job is requeued.", ComputeAIError):
            self._replace_self(self._dependency_of_replacement, excluded)
            return True
        return False

    def submit_next_slice(self, history: TaskRecords) -> None:
        # A new job would be outside its array's throttle, and would be held again if the sbatch file says so.
        is_throttled = bool(self._plan.array and self._plan.array.max_parallel)
        is_held = "--hold" in self._plan.directives
        if self.next_slice is None or not self.may_submit or is_throttled or is_held:
            return
        if self.interruption in INTERRUPTIONS or self.is_requeued():
            return  # Slurm may bring this job back by itself.
        flags = self.next_slice.flags
        if find_value(self._plan.directives, "begin"):
            flags.append("--begin=now")  # The user's own --begin was meant for the first slice.
        with log.on_error("The next slice could not be submitted, so this job is requeued.", ComputeAIError):
            self._replace_self(self._dependency_of_replacement, self._read_excluded_after_faults(history), *flags)

    def _read_excluded_after_faults(self, history: TaskRecords) -> str:
        """Return the job's excluded nodes if it has met a bad one, which its sbatch file does not name."""
        if not any(attempt.ended and attempt.ended.fault for attempt in history.list_attempts(history.number)):
            return ""
        with _sigterm_blocked():
            return queue.excluded_nodes(self.slurm_id, os.environ, _QUERY_TIMEOUT)

    def resubmit(self, dependency: str, refusal: str = "", excluded: str = "") -> None:
        if not self.may_submit:
            self.hand_over(Handover(detail=f"{refusal}\nThis site allows no sbatch from inside a job.".strip()))
            return
        try:
            self._replace_self(dependency, excluded)
        except ComputeAIError as error:
            log.warning("No new job could be submitted.", error=error)
            self.hand_over(Handover(detail=f"{refusal}\n{error.detail or error.title}".strip()))

    def _replace_self(self, dependency: str, excluded: str, *other_flags: str) -> None:
        flags = [f"--dependency={dependency}", *other_flags]
        if excluded:
            flags.append(f"--exclude={excluded}")
        successor = self.submit_copy(*flags)
        self.hand_over(Handover(successor=successor))
        with log.on_error("The jobs that wait for this job could not be redirected.", ComputeAIError):
            self._redirect_dependents(successor)

    def _redirect_dependents(self, successor: str) -> None:
        """Make the jobs that wait for this job wait for its successor instead."""
        with _sigterm_blocked():
            for dependent, dependency in queue.dependents(self.slurm_id, os.environ).items():
                if dependent != successor.partition("_")[0]:
                    redirected = re.sub(rf"(?<=:){self.slurm_id}(?![\d_])", successor, dependency)
                    _run("scontrol", "update", f"JobId={dependent}", f"Dependency={redirected}")

    def submit_copy(self, *flags: str) -> str:
        all_flags = [*self._sbatch_call.flags, *flags]
        if self._plan.array:
            all_flags.append(f"--array={self.element}")
        options = {name: value for name, value in os.environ.items() if name.startswith("SBATCH_")}
        options.pop("SBATCH_WAIT", None)
        environ = commands.without_job_variables(os.environ) | options
        script = self._job.request(self._assignment.request, self._assignment.script)
        with _sigterm_blocked():
            new_id, _ = commands.sbatch(
                script, environ, *all_flags, cwd=self._sbatch_call.folder, part=self._assignment.part
            )
        return f"{new_id}_{self.element}" if self._plan.array else new_id

    def cancel_self(self) -> None:
        self.has_left = True
        self.cancel_job(self.slurm_id)

    def cancel_job(self, slurm_id: str) -> None:
        with log.on_error(f"Job {slurm_id} could not be cancelled.", ComputeAIError):
            _run("scancel", slurm_id)

    def cancel_waiting(self, slurm_ids: list[str]) -> None:
        if not slurm_ids:
            return
        with log.on_error("The waiting tasks could not be cancelled, so each will start and leave.", ComputeAIError):
            _run("scancel", "--state=PENDING", *join_elements(slurm_ids))
