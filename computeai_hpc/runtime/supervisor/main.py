"""One per allocation: runs its tasks in turn, each for as many attempts as fit, and sees to the way back."""

import os
import signal
from contextlib import suppress

from computeai_hpc.common import files
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.rank import local_copy
from computeai_hpc.runtime.registration import pending
from computeai_hpc.runtime.supervisor import attempt, clock, fault_reports, prerequisites
from computeai_hpc.runtime.supervisor.allocations import Allocation, LocalAllocation
from computeai_hpc.runtime.supervisor.decision import INTERRUPTIONS, is_failure
from computeai_hpc.runtime.supervisor.slurm_allocation import SlurmAllocation
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace import overview
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Cause, Ended, Outcome

_HANDLED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGCHLD)


def supervise(job: JobFolder, request: int, part: int = 0) -> int:
    """The exit status: 0 only on completion, so that `afterok` means what it says."""
    signals = Signals(*_HANDLED)
    plan = JobRecords(job).submissions[request].plan
    clock.start()
    host: Allocation = (SlurmAllocation if plan.scheduler == "slurm" else LocalAllocation)(plan, job, request, part)
    try:
        with local_copy.held(plan.inputs):  # from one attempt or task to the next
            status = _run(job, request, plan, host, signals)
    except OSError as error:
        if error.errno not in files.BROKEN_MOUNT or not host.slurm_id:
            raise
        _leave_broken_mount(error, job, plan, host, signals)
        return 1
    if not signals.terminated:
        if plan.array:
            overview.keep_if_last(job)
        pending.in_job(job)
    return status


def _leave_broken_mount(error: OSError, job: JobFolder, plan: Plan, host: Allocation, signals: Signals) -> None:
    """Go to another node, where this one cannot reach the job's records. The next supervisor closes the attempt."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"computeai: {os.uname().nodename} cannot reach the job's files: {error}\n"))
    node = os.environ["SLURMD_NODENAME"]
    if not fault_reports.report_unreadable_records(job, plan, host, node, str(error)):
        return
    if plan.recovery.enabled and not host.left and host.restarts < plan.recovery.max_attempts:
        host.avoid([node], for_all_tasks=False)
        host.requeue_self(signals)


def _run(job: JobFolder, request: int, plan: Plan, host: Allocation, signals: Signals) -> int:
    tasks = plan.array.tasks_at(host.part, host.element) if plan.array else [0]
    if plan.wrapped:
        from computeai_hpc.runtime.supervisor import user_script

        return user_script.run(attempt.close_last(TaskRecords(job, tasks[0])), request, host, signals)
    if plan.after and not prerequisites.are_met(TaskRecords(job, tasks[0]), host, signals):
        return 1
    if host.successor:  # Slurm has requeued a service that needs no way back
        return 0
    fresh = True
    for position, index in enumerate(tasks):
        while _is_due(history := TaskRecords(job, index), request):
            if not _is_due(history := attempt.close_last(history), request):
                break
            if not fresh and not history.last and plan.recovery.enabled and not host.has_room(0.9):
                host.requeue_self(signals)
                return 1
            fresh = False
            running = attempt.RankAttempt(history, host, signals)
            with running as ended:
                if running.unrecorded:  # By its records the task is still due, and must not be run twice here.
                    _leave(ended, False, host, signals)
                    return int(ended.outcome is not Outcome.DONE or position + 1 < len(tasks))
                if ended.spare and host.is_requeued():
                    host.cancel_self()
                if ended.cause is Cause.HANDED_OVER or ended.spare:
                    return int(ended.spare)
                host.check_on_successor()
                if _must_leave(history, ended, host, signals):
                    _leave(ended, plan.recovery.enabled and position + 1 < len(tasks), host, signals)
                    break
        if host.left or signals.terminated:
            break
    records = JobRecords(job)
    histories = [TaskRecords(records, index) for index in tasks]
    if all(history.cancelled for history in histories) and not host.left and not signals.terminated:
        host.cancel_self()
    return int(not all(history.ending and history.ending.outcome is Outcome.DONE for history in histories))


def _is_due(history: TaskRecords, request: int) -> bool:
    """Slurm, the user or our own earlier self may have requeued a task that is over."""
    return history.number == request and not history.cancelled and not history.ending


def _must_leave(history: TaskRecords, ended: Ended, host: Allocation, signals: Signals) -> bool:
    if signals.terminated:
        return True
    if host.successor:  # until that has begun, a crash is still ours to recover from
        begun = (last := history.again().last) is not None and last.started.slurm_id != host.slurm_id
        return begun or ended.outcome is not Outcome.AGAIN or not is_failure(ended.cause)
    if ended.cause is Cause.CANCELLED:  # by Slurm, unless it was this task alone that was asked to stop
        return not history.again().cancelled
    if ended.cause is Cause.DRILL:
        return False
    if host.slurm_id and ended.cause in INTERRUPTIONS:
        return True
    # After a failure, keeping the nodes beats queueing again while most of their time is left.
    room = 0.9 if ended.cause is Cause.TIME_LIMIT else 0.5
    needs_new_nodes = host.slurm_id and ended.cause in (Cause.LOST, Cause.OUT_OF_MEMORY)
    return ended.outcome is Outcome.AGAIN and bool(needs_new_nodes or not host.has_room(room))


def _leave(ended: Ended, more_tasks: bool, host: Allocation, signals: Signals) -> None:
    if ended.outcome is Outcome.AGAIN or (more_tasks and ended.outcome is not Outcome.CANCELLED):
        host.requeue_self(signals)
    elif host.is_requeued() or (ended.outcome is Outcome.CANCELLED and not signals.terminated):
        host.cancel_self()
    if ended.outcome in (Outcome.DONE, Outcome.CANCELLED):
        host.dismiss_successor()
    host.left = True
