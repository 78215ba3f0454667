"""The allocation of a job that runs without Slurm: this machine, for as long as the job needs."""

import os

from computeai_hpc.cluster.schedulers import local
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.own_command import make_own_command
from computeai_hpc.runtime.supervisor.allocations.base import Allocation, Assignment
from computeai_hpc.runtime.supervisor.allocations.scheduler_log import SchedulerLog
from computeai_hpc.runtime.supervisor.batch_shell import LauncherCommand
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import AttemptFolder


class LocalAllocation(Allocation):
    def __init__(self, assignment: Assignment) -> None:
        scheduler_log = SchedulerLog(assignment.job.scheduler_log(None))
        super().__init__(assignment, None, os.uname().nodename, scheduler_log)

    def make_launcher_commands(self, attempt: AttemptFolder) -> list[LauncherCommand]:
        argv = make_own_command("launch", str(attempt.path))
        environ = self._make_launcher_variables()
        ranks = range(self._plan.allocation.ranks)
        return [LauncherCommand(argv, environ | {"COMPUTEAI_LOCAL_RANK": str(rank)}) for rank in ranks]

    def find_unfinished(self, histories: list[TaskRecords]) -> list[str]:
        return [task.name for task in histories if local.is_alive(task.folder, task.number, task.part(task.number))]

    def submit_copy(self, *flags: str) -> str:
        raise ComputeAIError("this machine has no queue to submit a job to")
