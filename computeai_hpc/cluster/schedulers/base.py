"""The interface of a scheduler, which runs the supervisors of jobs. factory.py chooses the scheduler."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

from computeai_hpc.storage.workspace.records import LocalProcess

if TYPE_CHECKING:
    from collections.abc import Mapping

    from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts
    from computeai_hpc.cluster.schedulers.slurm.queries import Queries
    from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
    from computeai_hpc.cluster.schedulers.snapshot import QueueSnapshot
    from computeai_hpc.spec.plan import SchedulerName
    from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
    from computeai_hpc.storage.workspace.layout import JobFolder
    from computeai_hpc.storage.workspace.records import Receipt

# A submit is over after this long, even if both sbatch and a look at the queue time out.
MAX_SUBMIT_SECONDS = 300


class ClusterAccess(Protocol):
    """The part of a Site that a scheduler uses to reach one cluster."""

    environ: dict[str, str]

    @property
    def queries(self) -> Queries: ...

    def cluster(self) -> ClusterFacts: ...


class SubmissionPart(NamedTuple):
    """What a scheduler takes in one call. Only a sweep has more than one part."""

    job: JobFolder
    name: str
    request: int  # The submission's number among the job's requests.
    number: int  # The part's number within the submission.
    supervisor: list[str]  # The command that starts the supervisor.
    flags: dict[str, str]  # These override the directives of the sbatch file, which are those of the first part.
    environ: Mapping[str, str]  # The job's variables.


class Presence(Enum):
    """What a scheduler knows of a task whose records show no ending."""

    NO_NEWS = auto()  # The scheduler has nothing to add to the records.
    WAITING = auto()
    RUNNING = auto()
    NOT_SUBMITTED = auto()
    GONE = auto()  # The task has left the scheduler, and its supervisor has recorded no ending.
    JUST_ENDED = auto()  # The supervisor has recorded an ending since the records were read.


class TaskObservation(NamedTuple):
    """A scheduler's answer about one task."""

    presence: Presence
    entry: QueueEntry | None = None  # The task's line in the queue, while it waits or runs.
    slurm_state: str = ""  # The final state of a task that is gone, if the scheduler still has it.
    is_final: bool = False  # A task that was not submitted can no longer turn up.


class Scheduler(ABC):
    """Code outside this package asks a scheduler to act, or what it can do, and never which scheduler it is.

    A `queue` is read only when it is first used, so a scheduler that has no queue causes no query.
    """

    name: ClassVar[SchedulerName]
    # Jobs wait in a shared queue, which knows their state and can hold arrays and dependencies.
    has_queue: ClassVar[bool]
    # Jobs run on compute nodes that other users share, with the CPUs, memory and GPUs that they have asked for.
    has_compute_nodes: ClassVar[bool]
    # Jobs are charged to accounts, which have limits.
    has_accounts: ClassVar[bool]

    @abstractmethod
    def submit(self, site: ClusterAccess, part: SubmissionPart, receipt: Receipt) -> str:
        """Submit one part, and add it to the receipt of the earlier parts. Return any message for the user."""

    @abstractmethod
    def cancel(self, site: ClusterAccess, queue: QueueSnapshot, tasks: list[TaskRecords], is_whole_job: bool) -> None:
        """Stop the open tasks of a whole job, or else the one task given. The caller records the cancellation first."""

    @abstractmethod
    def requeue(self, site: ClusterAccess, tasks: list[TaskRecords]) -> None:
        """Interrupt these running tasks, so that each starts a new attempt."""

    @abstractmethod
    def snapshot(self, queue: QueueSnapshot) -> None:
        """Fill in the queue now, and raise UnreachableError if only an earlier answer is to be had."""

    @abstractmethod
    def observe(self, task: TaskRecords, queue: QueueSnapshot) -> TaskObservation:
        """Return what the scheduler knows of a task whose records show no ending."""

    @abstractmethod
    def is_unconfirmed(self, records: JobRecords, request: int) -> bool:
        """Return whether the scheduler may have taken a part of this submission that its receipt lacks."""

    @abstractmethod
    def list_resume_conditions(self, tasks: list[TaskRecords], queue: QueueSnapshot) -> list[str]:
        """Return the dependencies that keep a new submission of these tasks from overlapping the earlier ones."""

    @abstractmethod
    def wait_before_resume(self, tasks: list[TaskRecords]) -> None:
        """Wait for whatever of these ended tasks the dependencies of a new submission cannot wait for."""

    @abstractmethod
    def wait_until_stopped(self, site: ClusterAccess, queue: QueueSnapshot, tasks: list[TaskRecords]) -> None:
        """Wait until the ranks of these ended tasks have stopped writing. Raise an error if that takes too long."""

    @abstractmethod
    def has_job(self, job: JobFolder, queue: QueueSnapshot) -> bool:
        """Return whether any part of the job waits or runs, without relying on the job's records."""

    @abstractmethod
    def suggest_stopping(self, site: ClusterAccess, queue: QueueSnapshot, job: JobFolder) -> str:
        """Return what to try for a job that `has_job` has found, though its records say that it has ended."""


def this_process() -> LocalProcess:
    """Return the host name and id of this process."""
    return LocalProcess(os.uname().nodename, os.getpid())


def is_being_submitted(records: JobRecords, request: int) -> bool:
    """Return whether another process may still be handing this submission to the scheduler."""
    submission = records.submissions[request]
    if time.time() - submission.time > MAX_SUBMIT_SECONDS or records.receipt(request).given_up:
        return False
    if submission.submitter == this_process():
        return False
    if submission.submitter.host != os.uname().nodename:
        return True
    try:
        os.kill(submission.submitter.pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True
