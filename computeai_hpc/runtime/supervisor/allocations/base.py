"""What a supervisor needs from the place where it runs."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.common import files, log
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.supervisor import clock
from computeai_hpc.runtime.supervisor.allocations.scheduler_log import SchedulerLog
from computeai_hpc.runtime.supervisor.batch_shell import LauncherCommand
from computeai_hpc.runtime.supervisor.slices import NextSlice
from computeai_hpc.spec.plan import Plan, PlannedRole
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import AttemptFolder, JobFolder
from computeai_hpc.storage.workspace.records import Cause, Handover


class Assignment(NamedTuple):
    """What a supervisor was started for: one part of one submission of a job."""

    job: JobFolder
    request: int
    part: int
    plan: Plan
    script: str = "sbatch"  # This is the suffix of the plan's sbatch file, among the request's files.
    task: int | None = None  # Under --tasks-per-gpu, the job's supervisor has started this one for a single task.


class SbatchCall(NamedTuple):
    """How the job was given to sbatch, beyond what its sbatch file says. A new job in its place is given the same."""

    flags: tuple[str, ...] = ()
    folder: str | None = None
    has_user_logs: bool = False  # The user's own options say where the job's output goes.


class Allocation(ABC):
    """The resources that a supervisor holds, and its dealings with the scheduler that granted them.

    The methods that have a body here do what is right where there is no queue.
    """

    element = 0  # This is the allocation's index in a Slurm array.
    restarts = 0
    earlier_successor: str | None = None  # Before Slurm restarted this job, that one was submitted in its place.
    may_submit = False  # Other jobs can be submitted from here.
    needs_new_job = False  # A requeue would not bring the job back.
    has_left = False  # Nothing more is to run in this allocation.
    next_slice: NextSlice | None = None  # A job with --time-min asks for this time when it comes back.

    # `refresh` sets these two.
    interruption: Cause | None = None  # What the scheduler has done to the job, if anything.
    has_answered = True

    def __init__(self, assignment: Assignment, slurm_id: str | None, nodes: str, scheduler_log: SchedulerLog) -> None:
        self.slurm_id = slurm_id
        self.nodes = nodes
        self.scheduler_log = scheduler_log
        self._assignment = assignment
        self._job = assignment.job
        self._plan = assignment.plan
        self._attempt_began = clock.now()

    @abstractmethod
    def make_launcher_commands(self, attempt: AttemptFolder) -> list[LauncherCommand]:
        """Return the commands that together start a launcher for each rank."""

    @abstractmethod
    def find_unfinished(self, histories: list[TaskRecords]) -> list[str]:
        """Return the scheduler's names for those of these tasks that it still has waiting or running."""

    @abstractmethod
    def submit_copy(self, *flags: str) -> str:
        """Submit this job again, and return the id of the new job. Raise ComputeAIError if that fails."""

    def begin_attempt(self) -> None:
        """Count the time limit, and read the scheduler's log, from now."""
        self._attempt_began = clock.now()
        self.scheduler_log.begin_attempt()

    def seconds_left(self) -> float | None:
        """Return how long the present attempt may still run, or None if it has no limit."""
        limit = self._plan.allocation.seconds
        if limit is None:
            return None
        return limit - (clock.now() - self._attempt_began)

    def has_time_left(self, share: float) -> bool:
        """Return whether the allocation has this share of one attempt's time limit, or of its shortest slice, left."""
        return True

    def refresh(self) -> None:
        """Ask the scheduler about the job, and update `interruption` and `has_answered`."""
        return

    def is_requeued(self) -> bool:
        """Return whether the job is already on its way back to the queue, as of the last `refresh`."""
        return False

    def is_queued(self, slurm_id: str) -> bool:
        """Return whether another job is waiting or running."""
        return False

    def list_nodes(self) -> list[str]:
        return [self.nodes]

    def resolve_addresses(self, hosts: dict[str, str]) -> dict[str, str]:
        """Return the address of each node, given the name of each node's host."""
        return hosts

    def avoid(self, nodes: list[str], for_all_tasks: bool) -> None:
        """Keep the job off these nodes when it comes back."""
        return

    def readmit(self, nodes: list[str]) -> None:
        """Let the array's waiting tasks have these nodes again."""
        return

    def requeue_self(self, signals: Signals) -> None:
        """Leave, and have the job started again: by a requeue, or else as a new job."""
        self.has_left = True

    def submit_next_slice(self, history: TaskRecords) -> None:
        """Leave, and submit a new job for `next_slice`. Do neither if a requeue must do instead."""
        return

    def resubmit(self, dependency: str, refusal: str = "", excluded: str = "") -> None:
        """Leave, and submit a new job in this job's place. `refusal` is why Slurm would not requeue this one."""
        self.has_left = True

    def cancel_self(self) -> None:
        """Leave, and have the scheduler end the job as cancelled, even if it has been requeued."""
        self.has_left = True

    def finish(self) -> None:
        """Tell the supervisor that shares out this allocation, if there is one, that the task is through with it."""
        return

    def cancel_job(self, slurm_id: str) -> None:
        return

    def cancel_waiting(self, slurm_ids: list[str]) -> None:
        """Take these elements of arrays out of the queue, unless they have started."""
        return

    def hand_over(self, handover: Handover) -> None:
        """Leave, and record which job takes this job's place, or why none does."""
        self.has_left = True
        self.write_handover(handover)

    def write_handover(self, handover: Handover) -> None:
        log.debug("Recording %s.", handover)
        try:
            self._job.handovers.mkdir(exist_ok=True)
            files.replace(self._handover_file, handover)
        except OSError as error:
            log.warning("The handover could not be recorded.", error=error)
            files.report_unwritten(self._handover_file, error)

    def delete_handover(self) -> None:
        self._handover_file.unlink(missing_ok=True)

    @property
    def _handover_file(self) -> Path:
        return self._job.handover(self.slurm_id or f"local-{self._assignment.request}")

    def _make_launcher_variables(self) -> dict[str, str]:
        """Return the supervisor's variables, with the number of ports that each launcher is to reserve."""
        roles: list[PlannedRole | None] = [*self._plan.roles] or [None]
        most_ports = max(sum(self._plan.count_ports(role).values()) for role in roles)
        return os.environ | {"COMPUTEAI_PORTS": str(most_ports)}
