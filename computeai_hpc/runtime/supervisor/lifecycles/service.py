"""Services: jobs that run until they are stopped.

A deployment outlives its time limit by a handover. Its job submits a successor, and serves until that is ready.
"""

import sys

from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.supervisor.allocations.base import Assignment
from computeai_hpc.runtime.supervisor.decision import DecisionRules, is_failure
from computeai_hpc.runtime.supervisor.lifecycles.base import RunningRanks
from computeai_hpc.runtime.supervisor.lifecycles.training import TrainingLifecycle
from computeai_hpc.runtime.supervisor.rank_attempt import RankAttempt
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Ended, Handover, Outcome

_MOST_SUCCESSORS = 3
_CHECKS_ON_SUCCESSOR = 4  # The successor is submitted at half time, and checked on so often in the second half.
_LEAST_PAUSE_BETWEEN_CHECKS = 10
_LOOK_FOR_UPDATE_EVERY = 2


class ServiceLifecycle(TrainingLifecycle):
    """A service's ranks are run as those of training are, but it has no checkpoints and no work to finish."""

    rules = DecisionRules(saves_checkpoints=False, is_done_when_time_is_up=True, counts_failures_in_a_row=True)
    reports_silence = False

    def __init__(self, assignment: Assignment, signals: Signals) -> None:
        super().__init__(assignment, signals)
        self._successor = self.allocation.earlier_successor  # This Slurm job is to take the service over.

    def _run_tasks(self) -> int:
        if self._successor:
            log.debug("Slurm has restarted this job, but job %s has the service now.", self._successor)
            return 0
        return super()._run_tasks()

    def requeue(self) -> None:
        if not self._successor:
            super().requeue()
            return
        # The successor carries on, so this job must not come back too.
        self.allocation.has_left = True
        if self.allocation.is_requeued():
            self.allocation.cancel_self()

    def may_still_run(self, history: TaskRecords, attempt: AttemptRecords) -> bool:
        # A job that has named a successor serves until that successor is ready.
        return attempt.started.slurm_id in history.records.handovers


class DeploymentLifecycle(ServiceLifecycle):
    """A service that submits its successor while it still serves."""

    _ranks: RunningRanks
    _successors_submitted = 0

    def start_watching(self, ranks: RunningRanks) -> None:
        self._ranks = ranks
        if self.allocation.slurm_id:
            ranks.timers.after(_LOOK_FOR_UPDATE_EVERY, self._look_for_update)

    def note_time_left(self, in_allocation: float | None, in_total: float | None) -> None:
        if not in_allocation:
            return
        if not in_total or in_total > in_allocation + self.plan.recovery.save_seconds:
            # Early costs nothing, since this job ends as soon as the next is ready, and the queue may be long.
            self._ranks.timers.after(in_allocation / 2, self._see_to_successor)

    def _look_for_update(self) -> None:
        """Submit a successor early, if the server asks for one because its next model does not fit beside its last."""
        if self._ranks.folder.successor_asked.exists():
            self._see_to_successor()
        else:
            self._ranks.timers.after(_LOOK_FOR_UPDATE_EVERY, self._look_for_update)

    def _see_to_successor(self) -> None:
        """Submit a successor unless one is queued, and come back later to check on it."""
        if self._ranks.stop_cause is not None:
            return
        self._forget_lost_successor()
        if self._successor:
            self._check_again_later()
        elif self.allocation.may_submit and self._successors_submitted < _MOST_SUCCESSORS:
            self._submit_successor()

    def _submit_successor(self) -> None:
        try:
            self._successor = self.allocation.submit_copy()
        except ComputeAIError as error:
            log.warning("No successor could be submitted.", error=error)
            print(f"computeai: no successor could be submitted: {error}", file=sys.stderr, flush=True)
            if isinstance(error, commands.NoAnswer):
                return  # The successor may exist, and two would be one too many.
        else:
            self.allocation.write_handover(Handover(successor=self._successor))
            self._successors_submitted += 1
        self._check_again_later()

    def _check_again_later(self) -> None:
        half_time = (self.plan.allocation.seconds or 0) / 2
        pause = half_time / _CHECKS_ON_SUCCESSOR
        self._ranks.timers.after(max(_LEAST_PAUSE_BETWEEN_CHECKS, pause), self._see_to_successor)

    def _forget_lost_successor(self) -> None:
        """Forget a successor that was cancelled, or that failed, before it took over."""
        if not self._successor or self.allocation.is_queued(self._successor):
            return
        last = TaskRecords(self.job, self.allocation.element).last
        if last is None or last.started.slurm_id == self.allocation.slurm_id:
            log.debug("The successor %s has ended without taking over.", self._successor)
            self._successor = None
            self.allocation.delete_handover()

    def has_running_predecessor(self, history: TaskRecords, attempt_number: int) -> bool:
        history = history.again()
        if history.cancelled:
            return False
        for attempt in history.list_attempts(history.number):
            slurm_id = attempt.started.slurm_id
            if attempt.number >= attempt_number or attempt.ended or not slurm_id:
                continue
            if slurm_id in history.records.handovers and self.allocation.is_queued(slurm_id):
                return True
        return False

    def has_handed_over(self, history: TaskRecords, attempt_number: int) -> bool:
        if not self._successor:
            return False
        last = history.again().last
        return last is not None and last.number > attempt_number

    def _follow_up(self, attempt: RankAttempt, ended: Ended) -> int | None:
        exit_status = super()._follow_up(attempt, ended)
        if exit_status is not None:
            return exit_status
        if ended.spare:
            # This job never took over. Its predecessor still serves, and submits another successor.
            if self.allocation.is_requeued():
                self.allocation.cancel_self()
            return 1
        if ended.cause is Cause.HANDED_OVER:
            return 0
        self._forget_lost_successor()
        return None

    def _must_leave(self, history: TaskRecords, ended: Ended) -> bool:
        if self.signals.terminated or not self._successor:
            return super()._must_leave(history, ended)
        last = history.again().last
        if last is not None and last.started.slurm_id != self.allocation.slurm_id:
            return True
        # Until the successor has begun, this job must still recover from a crash.
        is_retry = ended.outcome is Outcome.AGAIN and is_failure(ended.cause)
        return not is_retry

    def _leave(self, ended: Ended, has_more_tasks: bool) -> None:
        super()._leave(ended, has_more_tasks)
        if self._successor and ended.outcome in (Outcome.DONE, Outcome.CANCELLED):
            self.allocation.cancel_job(self._successor)
