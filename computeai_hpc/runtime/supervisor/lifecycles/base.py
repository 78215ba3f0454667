"""The interface of a lifecycle: all that the supervisor does differently for one kind of job."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, Protocol

from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.supervisor.allocations.base import Assignment, SbatchCall
from computeai_hpc.runtime.supervisor.allocations.factory import make_allocation
from computeai_hpc.runtime.supervisor.decision import DecisionRules
from computeai_hpc.runtime.supervisor.timers import Timers
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import AttemptFolder
from computeai_hpc.storage.workspace.records import Cause


class RunningRanks(Protocol):
    """What a lifecycle may know of an attempt while its ranks run."""

    folder: AttemptFolder
    timers: Timers
    stop_cause: Cause | None  # This is set once the ranks are being stopped.


class Lifecycle(ABC):
    """Runs one kind of job in its allocation. A subclass writes `run`, and overrides what else differs for it."""

    rules: ClassVar[DecisionRules] = DecisionRules()
    reports_silence: ClassVar[bool] = True  # A long silence of the ranks is recorded as a possible hang.

    def __init__(self, assignment: Assignment, signals: Signals) -> None:
        self.job = assignment.job
        self.request = assignment.request
        self.plan = assignment.plan
        self.signals = signals
        self.allocation = make_allocation(assignment, self.describe_sbatch_call())
        self.tasks = [0]
        if self.plan.array:
            self.tasks = self.plan.array.tasks_at(assignment.part, self.allocation.element)

    @abstractmethod
    def run(self) -> int:
        """Run the allocation's tasks, have the job brought back if it must go on, and return the exit status."""

    def describe_sbatch_call(self) -> SbatchCall:
        """Return how the job was given to sbatch."""
        return SbatchCall()

    def locate_stdout(self) -> Path | None:
        """Return the file that takes the job's output, or None if each rank has a log of its own."""
        return None

    def requeue(self) -> None:
        """Leave the allocation, and see to it that the job goes on in another."""
        self.allocation.requeue_self(self.signals)

    def start_watching(self, ranks: RunningRanks) -> None:
        """Set the timers that this kind of job needs while an attempt runs."""
        return

    def note_time_left(self, in_allocation: float | None, in_total: float | None) -> None:
        """Learn how many seconds are left of the allocation, and of the job's total time. None means no limit."""
        return

    def may_still_run(self, history: TaskRecords, attempt: AttemptRecords) -> bool:
        """Return whether an earlier attempt that has recorded no ending may be running in another Slurm job."""
        return False

    def has_running_predecessor(self, history: TaskRecords, attempt_number: int) -> bool:
        """Return whether an earlier Slurm job, which this attempt was to relieve, is still running."""
        return False

    def has_handed_over(self, history: TaskRecords, attempt_number: int) -> bool:
        """Return whether a later Slurm job has relieved this attempt."""
        return False
