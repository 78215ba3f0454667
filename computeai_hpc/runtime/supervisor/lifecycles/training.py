"""Training: run the allocation's tasks in turn, each for as many attempts as fit, and requeue for the rest."""

from computeai_hpc.common import log
from computeai_hpc.runtime.supervisor import prerequisites, slices
from computeai_hpc.runtime.supervisor.attempt import close_unended_attempt
from computeai_hpc.runtime.supervisor.decision import INTERRUPTIONS
from computeai_hpc.runtime.supervisor.lifecycles.base import Lifecycle
from computeai_hpc.runtime.supervisor.rank_attempt import RankAttempt
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Ended, Outcome

# An attempt is started in this allocation only while so much of one time limit is left.
SHARE_FOR_A_FULL_RUN = 0.9
_SHARE_FOR_A_RETRY = 0.5  # After a failure, keeping the nodes beats queueing again while most of their time is left.


class TrainingLifecycle(Lifecycle):
    """The supervisor starts the ranks, and starts them again from a checkpoint until each task is done."""

    _has_run_an_attempt = False

    def run(self) -> int:
        if self.plan.after:
            first_task = TaskRecords(self.job, self.tasks[0])
            if not prerequisites.wait_until_met(first_task, self.allocation, self.signals):
                return 1
        return self._run_tasks()

    def _has_been_replaced(self) -> bool:
        """Return whether a later Slurm job waits or runs in this job's place."""
        if not self.allocation.earlier_successor:
            return False
        latest = TaskRecords(self.job, self.tasks[-1]).list_slurm_ids(self.request)[-1]
        return latest != self.allocation.slurm_id and self.allocation.is_queued(latest)

    def _run_tasks(self) -> int:
        if self._has_been_replaced():
            log.debug("This job has been restarted after it had handed over, and leaves the work to its successor.")
            return 1
        exit_status = self._run_each_task()
        if exit_status is not None:
            return exit_status
        records = JobRecords(self.job)
        histories = [TaskRecords(records, task) for task in self.tasks]
        if all(history.cancelled for history in histories) and not self._is_leaving:
            self.allocation.cancel_self()
        return 0 if all(history.has_ended_well for history in histories) else 1

    def _run_each_task(self) -> int | None:
        """Run the tasks in turn. Return an exit status if the supervisor must exit without reading the records."""
        for task in self.tasks:
            exit_status = self._run_task(task)
            if exit_status is not None or self._is_leaving:
                return exit_status
        return None

    @property
    def _is_leaving(self) -> bool:
        return self.allocation.has_left or self.signals.terminated

    def _run_task(self, task: int) -> int | None:
        """Run attempts at one task. Return an exit status if the supervisor must exit without reading the records."""
        while history := self._read_if_due(task):
            if self._lacks_time_to_begin(history):
                log.debug("Too little time is left here to begin task %d.", task)
                self._leave_for_more_time(history)
                return 1
            self._has_run_an_attempt = True
            attempt = RankAttempt(history, self)
            ended = attempt.run()
            # The requeue comes before the wait for ranks that are still saving, since Slurm may cut that wait short.
            try:
                exit_status = self._follow_up(attempt, ended)
                if exit_status is not None:
                    return exit_status
                if self._has_finished_slice(ended):
                    self._leave_for_more_time(history)
                    return None
                if self._must_leave(history, ended):
                    if ended.outcome is Outcome.AGAIN:
                        self._choose_next_slice(history)
                    self._leave(ended, has_more_tasks=self.plan.recovery.enabled and task != self.tasks[-1])
                    return None
            finally:
                attempt.close()
        return None

    def _read_if_due(self, task: int) -> TaskRecords | None:
        """Return the task's records if it needs another attempt, after closing an attempt that was left open."""
        history = TaskRecords(self.job, task)
        if not self._is_due(history):
            return None
        history = close_unended_attempt(history, self)
        return history if self._is_due(history) else None

    def _is_due(self, history: TaskRecords) -> bool:
        # Slurm, the user or an earlier supervisor may have requeued a task that is over.
        is_over = history.cancelled or history.ending or history.is_out_of_budget
        return history.number == self.request and not is_over

    def _lacks_time_to_begin(self, history: TaskRecords) -> bool:
        """Return whether a later task of a pack should rather begin in a fresh allocation."""
        if not self._has_run_an_attempt or history.last or not self.plan.recovery.enabled:
            return False
        return not self.allocation.has_time_left(SHARE_FOR_A_FULL_RUN)

    def _follow_up(self, attempt: RankAttempt, ended: Ended) -> int | None:
        """Deal with an ending after which the supervisor exits at once, and return its status. Else return None."""
        if not attempt.unrecorded:
            return None
        # By its records the task is still due, and it must not be run twice here.
        log.warning("The supervisor leaves, because the attempt's ending could not be recorded.")
        self._leave(ended, has_more_tasks=False)
        is_all_done = ended.outcome is Outcome.DONE and attempt.history.index == self.tasks[-1]
        return 0 if is_all_done else 1

    def _must_leave(self, history: TaskRecords, ended: Ended) -> bool:
        """Return whether nothing more can run in this allocation after such an ending."""
        if self.signals.terminated:
            return True
        if ended.cause is Cause.CANCELLED:
            # Slurm has cancelled the whole job, unless the records ask only this task to stop.
            return not history.again().cancelled
        if ended.cause is Cause.DRILL:
            return False
        if self.allocation.slurm_id and ended.cause in INTERRUPTIONS:
            return True
        return ended.outcome is Outcome.AGAIN and not self._can_retry_here(ended.cause)

    def _has_finished_slice(self, ended: Ended) -> bool:
        """Return whether a job with --time-min has used up this allocation, and has time left for another."""
        is_sliced = self.plan.allocation.min_seconds is not None
        return is_sliced and ended.cause is Cause.TIME_LIMIT and ended.outcome is Outcome.AGAIN

    def _choose_next_slice(self, history: TaskRecords) -> None:
        if self.plan.allocation.min_seconds:
            self.allocation.next_slice = slices.read_next(history.again())

    def _leave_for_more_time(self, history: TaskRecords) -> None:
        """Leave an allocation whose time is up. A new job for the next slice is not held as a requeued one is."""
        self._choose_next_slice(history)
        self.allocation.submit_next_slice(history)
        if not self.allocation.has_left:
            self.requeue()
        elif self.signals.wait_for_termination(0):
            # Slurm may have requeued the job just now, and the next slice would then wait for it.
            self.allocation.cancel_self()

    def _can_retry_here(self, cause: Cause) -> bool:
        if self.allocation.slurm_id and cause in (Cause.LOST, Cause.OUT_OF_MEMORY):
            return False
        share = SHARE_FOR_A_FULL_RUN if cause is Cause.TIME_LIMIT else _SHARE_FOR_A_RETRY
        return self.allocation.has_time_left(share)

    def _leave(self, ended: Ended, has_more_tasks: bool) -> None:
        """Leave the allocation: by a requeue if work remains, and otherwise so that the job does not come back."""
        is_cancelled = ended.outcome is Outcome.CANCELLED
        if ended.outcome is Outcome.AGAIN or (has_more_tasks and not is_cancelled):
            log.debug("The supervisor leaves, and the job is to go on in another allocation.")
            self.requeue()
        elif self.allocation.is_requeued() or (is_cancelled and not self.signals.terminated):
            log.debug("The supervisor leaves, and the job is not to come back.")
            self.allocation.cancel_self()
        self.allocation.has_left = True
