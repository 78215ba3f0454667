"""Which revisions are this job's to serve, and when another job has taken over from it."""

import os
from itertools import takewhile
from pathlib import Path

from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Server, ServiceJob
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import AttemptFolder


class Succession:
    """One job's view of a deployment's revisions, each of which belongs to one job."""

    def __init__(self, folder: DeploymentFolder, job_id: str) -> None:
        self._folder = folder
        self._job_id = job_id
        self._jobs: dict[int, ServiceJob] = {}
        self.usable: list[int] = []  # These are this job's own revisions, newest first.

    def refresh(self, is_changing: bool) -> None:
        """Read what is new. Verdicts change only with a new revision, or while the servers are changing."""
        numbers = self._folder.revision_numbers()
        if not is_changing and numbers == list(self._jobs):
            return
        self._jobs = {number: self._find_job(number) for number in numbers}
        self.usable = [number for number in self._folder.usable_revisions() if self._is_own(number)]

    def _find_job(self, number: int) -> ServiceJob:
        return self._jobs.get(number) or self._folder.get_job(self._folder.revision(number))

    def _is_own(self, number: int) -> bool:
        return number in self._jobs and self._jobs[number].id == self._job_id

    @property
    def job(self) -> ServiceJob:
        return next(job for job in self._jobs.values() if job.id == self._job_id)

    def _list_later_revisions(self) -> list[int]:
        return list(takewhile(lambda number: not self._is_own(number), self._jobs))

    def is_outdated(self) -> bool:
        """Return whether a later job has served already, so that this one need not start."""
        verdicts = map(self._folder.verdict, self._list_later_revisions())
        return any(verdict and not verdict.problem for verdict in verdicts)

    def is_relieved(self, own: Server, others: list[Server]) -> bool:
        """Return whether a later attempt of this replica, or a later job, has taken over."""
        ready = [other for other in others if other.is_ready]
        for other in ready:
            if (other.job, other.replica) == (own.job, own.replica) and other.attempt > own.attempt:
                return True
        return any(self._is_fully_served(number, ready) for number in self._list_later_revisions())

    def _is_fully_served(self, number: int, ready: list[Server]) -> bool:
        """Return whether all replicas serve a revision. Until they do, one of them may fail and undo the update."""
        replicas = {server.replica for server in ready if server.revision == number}
        return len(replicas) >= self._jobs[number].replicas and not self._folder.is_rejected(number)

    def has_predecessor(self, own: Server, others: list[Server]) -> bool:
        """Return whether an earlier job still serves."""
        later = self._list_later_revisions()
        return any(other.is_ready and other.job != own.job and other.revision not in later for other in others)

    def ask_for_successor(self, own: Server) -> bool:
        """Have the supervisor submit the next job now. Return False where a job cannot submit one."""
        if own.slurm_id is None:
            return False
        if not TaskRecords(self._folder.workspace.job(self._job_id), own.replica).plan.recovery.may_resubmit:
            return False
        AttemptFolder(Path(os.environ["COMPUTEAI_ATTEMPT_DIR"])).successor_asked.touch()
        return True
