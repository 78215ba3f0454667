"""Find out how much of an interrupted run was not lost, because a later attempt built on it."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

from computeai_hpc.cluster.schedulers.slurm.accounting import AccountingRun
from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.workspace.attempts import AttemptRecords, read_attempts
from computeai_hpc.storage.workspace.history import JobRecords
from computeai_hpc.storage.workspace.layout import Workspace
from computeai_hpc.storage.workspace.records import Outcome


class _KeptAttempt(NamedTuple):
    started: float
    kept_seconds: float  # It is infinite if none of the attempt was lost.
    task: int
    is_side_by_side: bool
    was_cut_short: bool


class KeptWork:
    """Reads the attempts of each of the user's jobs once. Nothing is known of other users' jobs."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._attempts = cache(self._read_attempts)

    def count_seconds(self, run: AccountingRun) -> float:
        """Return the seconds, from the start of a run, whose work was kept."""
        parent, job_id = os.path.split(run.folder)
        if parent != str(self._workspace.jobs):
            return 0
        of_slurm_job = self._attempts(job_id).get(run.job.partition("+")[0], [])
        end = run.end or run.start
        attempts = [attempt for attempt in of_slurm_job if run.start - 1 <= attempt.started <= end]
        if not attempts:
            return 0
        if attempts[0].is_side_by_side:
            return _average_side_by_side(attempts, end - run.start, run.start)
        # Packed tasks run in turn, so all before the last have ended, and none of their work was lost.
        last = max(attempts, key=lambda attempt: attempt.started)
        if len(attempts) == 1 and not last.kept_seconds:
            return 0
        return last.started - run.start + last.kept_seconds

    def _read_attempts(self, job_id: str) -> dict[str, list[_KeptAttempt]]:
        """Return the attempts of all of a job's tasks, by Slurm id."""
        by_slurm_id = defaultdict(list)
        try:
            for slurm_id, attempt in _measure_attempts(JobRecords(self._workspace.job(job_id))):
                by_slurm_id[slurm_id].append(attempt)
        except (ComputeAIError, OSError) as error:
            log.debug("the job %s is removed or damaged, so its interrupted runs count as lost: %s", job_id, error)
        return by_slurm_id


def _average_side_by_side(attempts: list[_KeptAttempt], seconds: float, start: float) -> float:
    """Return the mean of the kept seconds of those tasks that shared the GPU when the run was interrupted."""
    last_of_task = {attempt.task: attempt for attempt in attempts}
    cut_short = [attempt for attempt in last_of_task.values() if attempt.was_cut_short]
    kept = [min(attempt.started - start + attempt.kept_seconds, seconds) for attempt in cut_short]
    return sum(kept) / len(kept) if kept else seconds


def _measure_attempts(records: JobRecords) -> Iterator[tuple[str, _KeptAttempt]]:
    is_service = records.submissions[min(records.submissions)].plan.kind.is_service
    for index in filter(str.isdecimal, records.begun):
        attempts = read_attempts(records.folder.task(int(index)), records.damaged)
        for attempt, following in zip_longest(attempts, attempts[1:]):
            kept_seconds = math.inf if is_service else _count_kept_seconds(attempt, following)
            started = attempt.started
            submission = records.submissions.get(started.request)
            kept = _KeptAttempt(
                started=started.time,
                kept_seconds=kept_seconds,
                task=int(index),
                is_side_by_side=submission is not None and submission.plan.tasks_per_gpu > 1,
                was_cut_short=attempt.ended is None or attempt.ended.outcome is Outcome.AGAIN,
            )
            yield started.slurm_id or "", kept


def _count_kept_seconds(attempt: AttemptRecords, following: AttemptRecords | None) -> float:
    if attempt.ended and attempt.ended.outcome in (Outcome.DONE, Outcome.STOPPED):
        return math.inf
    if following is None:
        return 0
    return max(0, following.went_on_from - attempt.started.file_time)
