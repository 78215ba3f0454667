"""--tasks-per-gpu: run several of the allocation's tasks at once, and requeue once for all that are unfinished."""

import signal
from collections import deque

from computeai_hpc.common import files, log
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.supervisor import slices, task_supervisors
from computeai_hpc.runtime.supervisor.allocations.base import Assignment
from computeai_hpc.runtime.supervisor.allocations.shared import Departure
from computeai_hpc.runtime.supervisor.attempt import close_unended_attempt
from computeai_hpc.runtime.supervisor.lifecycles.training import SHARE_FOR_A_FULL_RUN, TrainingLifecycle
from computeai_hpc.runtime.supervisor.task_supervisors import TaskSupervisor
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Stopping


class OneTaskLifecycle(TrainingLifecycle):
    """The supervisor of one task among several. It runs the task's attempts as if it had the allocation alone."""

    def __init__(self, assignment: Assignment, signals: Signals, task: int) -> None:
        task_supervisors.become_task_supervisor()
        super().__init__(assignment, signals)
        self.tasks = [task]

    def run(self) -> int:
        self._run_task(self.tasks[0])
        self.allocation.finish()
        return 0


class SideBySideLifecycle(TrainingLifecycle):
    """The supervisor of the Slurm job. It starts a supervisor for each task, and alone requeues or cancels the job."""

    def __init__(self, assignment: Assignment, signals: Signals) -> None:
        super().__init__(assignment, signals)
        self._assignment = assignment
        self._waiting = deque(self.tasks)
        self._running: list[TaskSupervisor] = []
        self._to_requeue: set[int] = set()  # These tasks have run here, and need another allocation.
        self._started = 0
        self._is_interrupted = False
        self._avoided: dict[str, None] = {}  # The dictionary is an ordered set.
        self._avoids_for_all_tasks = False
        self._has_asked_for_time = False

    def _run_each_task(self) -> int | None:
        self.allocation.begin_attempt()
        self._start_more()
        while self._running:
            task_supervisors.wait_for_news(self._running, self.signals.fd)
            self._pass_on_signals()
            self._take_news()
            # The requeue must come before Slurm's SIGKILL, so it does not wait for the tasks that are still saving.
            if self.signals.terminated and not self.allocation.has_left and self._list_unfinished():
                self._leave_allocation()
            self._start_more()
        if not self.allocation.has_left:
            self._leave_allocation()
        return None

    def _start_more(self) -> None:
        while self._waiting and len(self._running) < self.plan.tasks_per_gpu and self._may_start_another():
            task = self._waiting.popleft()
            if self._is_due(TaskRecords(self.job, task)):
                self._start(task)

    def _start(self, task: int) -> None:
        with log.on_error(f"The supervisor of task {task} could not be started.", OSError):
            self._running.append(TaskSupervisor(self._assignment, self.allocation.slurm_id, task))
            self._started += 1

    def _may_start_another(self) -> bool:
        """Return whether a task may begin now. A later one should rather have a fresh allocation than too little."""
        if self._is_leaving or self._is_interrupted:
            return False
        if self._started < self.plan.tasks_per_gpu or not self.plan.recovery.enabled:
            return True
        if not self._has_asked_for_time:
            # Backfill or an admin may have changed the time limit.
            self.allocation.seconds_left()
            self._has_asked_for_time = True
        return self.allocation.has_time_left(SHARE_FOR_A_FULL_RUN)

    def _pass_on_signals(self) -> None:
        """Signal each task's supervisor, since Slurm may signal only this process."""
        for number in self.signals.take().intersection(task_supervisors.PASSED_ON):
            for supervisor in self._running:
                supervisor.send_signal(number)

    def _take_news(self) -> None:
        for supervisor in list(self._running):
            if supervisor.departure:
                self._note_departure(supervisor.task, supervisor.departure)
            if supervisor.status is None:
                continue
            self._running.remove(supervisor)
            if supervisor.status and not supervisor.departure:
                self._close_for_dead_supervisor(supervisor.task, supervisor.status)

    def _note_departure(self, task: int, departure: Departure) -> None:
        if departure.needs_requeue:
            self._to_requeue.add(task)
        self._is_interrupted |= departure.is_interrupted
        self._avoided |= dict.fromkeys(departure.avoided)
        self._avoids_for_all_tasks |= departure.avoids_for_all_tasks
        self.allocation.needs_new_job |= departure.needs_new_job
        self.allocation.avoid(list(self._avoided), self._avoids_for_all_tasks)

    def _close_for_dead_supervisor(self, task: int, status: int) -> None:
        """End the attempt of a supervisor that has died, so that its task does not seem to run beside the others."""
        log.warning("The supervisor of task %d has exited with status %d.", task, status)
        with log.on_error(f"The attempt of task {task} could not be closed.", OSError):
            attempt = TaskRecords(self.job, task).last
            if attempt is None or attempt.ended:
                return
            self._to_requeue.add(task)
            if self.signals.terminated and status == -signal.SIGKILL:
                return  # Slurm has killed it, and the next supervisor finds the reason in Slurm's log.
            if not attempt.last(Stopping):
                # Otherwise the death would pass for a node's failure, which uses up no retry.
                files.append(attempt.folder.events, Stopping(cause=Cause.LOST))
            close_unended_attempt(TaskRecords(self.job, task), self)

    def _list_unfinished(self) -> list[TaskRecords]:
        """Return the tasks that have asked for another allocation, and the first of those that could not begin here."""
        records = JobRecords(self.job)
        asking = (TaskRecords(records, task) for task in sorted(self._to_requeue))
        unfinished = list(filter(self._is_due, asking))
        waiting = (TaskRecords(records, task) for task in self._waiting)
        if self.plan.recovery.enabled and (first := next(filter(self._is_due, waiting), None)):
            unfinished.append(first)
        return unfinished

    def _leave_allocation(self) -> None:
        """Have the job brought back if work remains, and otherwise see to it that the job does not come back."""
        allocation = self.allocation
        unfinished = self._list_unfinished()
        if not (unfinished or self._is_interrupted or self.signals.terminated):
            return
        allocation.refresh()
        if self._is_job_cancelled():
            log.debug("The job has been cancelled.")
        elif unfinished:
            log.debug("The supervisor leaves, and the job is to go on in another allocation.")
            self._come_back_for(unfinished)
        elif allocation.is_requeued():
            log.debug("The supervisor leaves, and the job is not to come back.")
            allocation.cancel_self()
        allocation.has_left = True

    def _is_job_cancelled(self) -> bool:
        allocation = self.allocation
        if allocation.interruption:
            return allocation.interruption is Cause.CANCELLED
        # Slurm has done nothing, so a SIGTERM was somebody's `scancel --signal` or `kill`.
        return self.signals.terminated and allocation.has_answered

    def _come_back_for(self, unfinished: list[TaskRecords]) -> None:
        if not self.plan.allocation.min_seconds:
            self.requeue()
            return
        # The next slice must be long enough for the task that needs the longest.
        neediest = max(unfinished, key=lambda history: slices.read_next(history).min_seconds)
        if self._is_interrupted:
            self._choose_next_slice(neediest)
            self.requeue()
        else:
            self._leave_for_more_time(neediest)
