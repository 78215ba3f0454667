"""What a supervisor needs from the place where it runs: Slurm, or this machine."""

import os
import sys
from abc import ABC, abstractmethod
from pathlib import Path

from computeai_hpc.cluster.schedulers import local
from computeai_hpc.common import files
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.supervisor import clock
from computeai_hpc.runtime.supervisor.batch_shell import Command
from computeai_hpc.spec.plan import Plan, PlannedRole
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import AttemptFolder, JobFolder
from computeai_hpc.storage.workspace.records import Cause, Handover


def launcher_command(attempt: AttemptFolder) -> list[str]:
    return [sys.executable, "-I", "-S", sys.argv[0], "launch", str(attempt.path)]


class Allocation(ABC):
    slurm_id: str | None = None
    element = 0  # its index in an array
    restarts = 0
    answered = True  # Whether the last call of `interruption` got an answer.
    successor: str | None = None  # of a service, submitted while it still runs
    needs_new_job = False  # A requeue would not do for the way back.
    left = False  # nothing more is to run in this allocation

    def __init__(self, plan: Plan, job: JobFolder, request: int, part: int) -> None:
        self.nodes, self.part = os.uname().nodename, part
        self._plan, self._job, self._request = plan, job, request
        self._began = clock.now()
        self._log, self._log_start = job.scheduler_log(self.slurm_id), 0

    def begin_attempt(self) -> tuple[Path, int]:
        """The scheduler's log, and where this attempt's part of it begins."""
        self._began, self._log_start = clock.now(), files.size(self._log)
        return self._log, self._log_start

    def seconds_left(self) -> float | None:
        limit = self._plan.allocation.seconds
        return limit and limit - (clock.now() - self._began)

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
    def alive(self, histories: list[TaskRecords]) -> list[str]:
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

    def is_requeued(self) -> bool:
        """Say whether the job is already on its way back, as of the last call of `interruption`."""
        return False

    def node_names(self) -> list[str]:
        return [self.nodes]

    def avoid(self, nodes: list[str], for_all_tasks: bool) -> None:
        """Keep the job off these nodes when it comes back."""
        return

    def readmit(self, nodes: list[str]) -> None:
        """Let the array's waiting tasks have these nodes again."""
        return

    def has_room(self, share: float) -> bool:
        """Whether the allocation has this share of one attempt's time limit left."""
        return True

    def requeue_self(self, signals: Signals) -> None:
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

    def resubmit(self, dependency: str, refusal: str = "", excluded: str = "") -> None:
        self.left = True

    def cancel_self(self) -> None:
        self.left = True


class LocalAllocation(Allocation):
    def launchers(self, attempt: AttemptFolder) -> list[Command]:
        ranks = range(self._plan.allocation.ranks)
        return [
            (launcher_command(attempt), os.environ | self._ports | {"COMPUTEAI_LOCAL_RANK": str(rank)})
            for rank in ranks
        ]

    def alive(self, histories: list[TaskRecords]) -> list[str]:
        return [
            other.name for other in histories if local.is_alive(other.folder, other.number, other.part(other.number))
        ]
