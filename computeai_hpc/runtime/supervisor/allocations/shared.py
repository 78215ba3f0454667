"""One task's view of a Slurm job that it shares with other tasks, under --tasks-per-gpu."""

import os
from pathlib import Path

import msgspec

from computeai_hpc.common import log
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.supervisor.allocations.base import Assignment, SbatchCall
from computeai_hpc.runtime.supervisor.allocations.scheduler_log import SchedulerLog
from computeai_hpc.runtime.supervisor.allocations.slurm import SlurmAllocation
from computeai_hpc.runtime.supervisor.decision import INTERRUPTIONS
from computeai_hpc.storage.workspace.history import TaskRecords


class Departure(msgspec.Struct, frozen=True, kw_only=True):
    """What a task's supervisor tells the Slurm job's supervisor, once the task has had its last attempt here."""

    needs_requeue: bool = False
    is_interrupted: bool = False  # Slurm is taking the allocation away, or its node is bad.
    needs_new_job: bool = False
    avoided: list[str] = []
    avoids_for_all_tasks: bool = False


class TaskAndJobLog(SchedulerLog):
    """What srun says of this task's steps, and what Slurm says of the whole job.

    Each task has a file for its steps, so that it never takes the end of a neighbour's step for its own.
    """

    def __init__(self, job_log: Path, task_log: Path) -> None:
        super().__init__(job_log)
        self._of_task = SchedulerLog(task_log)

    def begin_attempt(self) -> None:
        super().begin_attempt()
        self._of_task.begin_attempt()

    def read(self) -> str:
        return self._of_task.read() + super().read()


class SharedAllocation(SlurmAllocation):
    """Asks Slurm about the job as usual, but leaves its requeue and its cancellation to the job's supervisor."""

    def __init__(self, assignment: Assignment, sbatch_call: SbatchCall, task: int) -> None:
        super().__init__(assignment, sbatch_call)
        self.scheduler_log = TaskAndJobLog(self.scheduler_log.path, assignment.job.steps_log(self.slurm_id, task))
        self._has_reported = False

    def _review_earlier_handover(self) -> None:
        """Do nothing, since the job's supervisor has done this."""

    def requeue_self(self, signals: Signals) -> None:
        self.has_left = True
        self._report(needs_requeue=True)

    def submit_next_slice(self, history: TaskRecords) -> None:
        """Do nothing, so that the task asks for a requeue. The job's supervisor then chooses the next slice."""

    def cancel_self(self) -> None:
        self.has_left = True

    def finish(self) -> None:
        self._report(needs_requeue=False)

    def _report(self, needs_requeue: bool) -> None:
        if self._has_reported:
            return
        self._has_reported = True
        departure = Departure(
            needs_requeue=needs_requeue,
            is_interrupted=self.interruption in INTERRUPTIONS or bool(self._avoided) or self.needs_new_job,
            needs_new_job=self.needs_new_job,
            avoided=self._avoided,
            avoids_for_all_tasks=self._avoids_for_all_tasks,
        )
        log.debug("Telling the Slurm job's supervisor: %s.", departure)
        with log.on_error("The Slurm job's supervisor could not be told.", OSError):
            os.write(1, msgspec.json.encode(departure) + b"\n")
