"""Which revisions are this job's to serve, and when another job has taken over from it."""

import os
from itertools import takewhile
from pathlib import Path

from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Server, ServiceJob
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import AttemptFolder


class Succession:
    def __init__(self, folder: DeploymentFolder, job_id: str) -> None:
        self._folder = folder
        self._job_id = job_id
        self._jobs: dict[int, ServiceJob] = {}
        self.usable: list[int] = []  # These are this job's own revisions, newest first.

    def look(self, is_changing: bool) -> None:
        """Read what is new. Verdicts change only with a new revision, or while servers are `is_changing`."""
        numbers = self._folder.revision_numbers()
        if is_changing or numbers != list(self._jobs):
            known = self._jobs
            self._jobs = {n: known.get(n) or self._folder.job_of(self._folder.revision(n)) for n in numbers}
            self.usable = [n for n in self._folder.usable_revisions() if self._is_own(n)]

    def _is_own(self, number: int) -> bool:
        return number in self._jobs and self._jobs[number].id == self._job_id

    @property
    def job(self) -> ServiceJob:
        return next(job for job in self._jobs.values() if job.id == self._job_id)

    def _later(self) -> list[int]:
        return list(takewhile(lambda number: not self._is_own(number), self._jobs))

    def is_outdated(self) -> bool:
        """Say whether a later job has served already, so that this one need not start."""
        verdicts = map(self._folder.verdict, self._later())
        return any(verdict and not verdict.problem for verdict in verdicts)

    def is_relieved(self, own: Server, others: list[Server]) -> bool:
        ready = [other for other in others if other.is_ready]
        if any((other.job, other.replica) == (own.job, own.replica) and other.attempt > own.attempt for other in ready):
            return True
        # Until all replicas of a later job serve, one of them may still fail and undo the update.
        for number in self._later():
            arrived = {other.replica for other in ready if other.revision == number}
            if len(arrived) >= self._jobs[number].replicas and not self.is_rejected(number):
                return True
        return False

    def is_rejected(self, number: int) -> bool:
        verdict = self._folder.verdict(number)
        return bool(verdict and verdict.problem)

    def has_predecessor(self, own: Server, others: list[Server]) -> bool:
        """Say whether an earlier job still serves."""
        later = self._later()
        return any(other.is_ready and other.job != own.job and other.revision not in later for other in others)

    def ask_for_successor(self, own: Server) -> bool:
        """Have the supervisor submit the next job now. Return False where a job cannot submit one."""
        if own.slurm_id is None:
            return False
        if not TaskRecords(self._folder.workspace.job(self._job_id), own.replica).plan.recovery.may_resubmit:
            return False
        AttemptFolder(Path(os.environ["COMPUTEAI_ATTEMPT_DIR"])).successor_asked.touch()
        return True
