"""The supervisor's entry point. Each allocation has one supervisor, and the job's lifecycle says what it does."""

import os
import signal
import time
from contextlib import suppress

from computeai_hpc.common import log
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.rank import local_copy
from computeai_hpc.runtime.registration import pending
from computeai_hpc.runtime.supervisor import clock, fault_reports
from computeai_hpc.runtime.supervisor.allocations.base import Assignment
from computeai_hpc.runtime.supervisor.lifecycles.base import Lifecycle
from computeai_hpc.runtime.supervisor.lifecycles.factory import make_lifecycle
from computeai_hpc.storage.workspace import overview
from computeai_hpc.storage.workspace.history import JobRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.updates import find_kept, is_under_way

_HANDLED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGCHLD)
_UPDATE_POLL_SECONDS = 0.2


def supervise(job: JobFolder, request: int, part: int = 0, task: int | None = None) -> int:
    """Run one part of a submission, or one of the tasks that the part's supervisor runs side by side.

    A part's exit status is 0 only on completion, so that `afterok` means what it says.
    """
    signals = Signals(*_HANDLED)
    # Each attempt has a log of its own. This one is created only if something happens before the first attempt.
    slurm_job_id = os.environ.get("SLURM_JOB_ID", "local")
    own_task = "" if task is None else f"-{task}"
    log.start(job.supervisor_log(f"{slurm_job_id}-{request}-{part}{own_task}"))
    assignment = _read_assignment(job, request, part)._replace(task=task)
    plan = assignment.plan
    clock.start()
    lifecycle = make_lifecycle(assignment, signals)
    try:
        # The node's copy of the datasets is kept from one attempt or task to the next.
        with local_copy.held(plan.inputs):
            exit_status = lifecycle.run()
    except Exception as error:
        log.warning("The supervisor cannot go on.", error=error)
        if not fault_reports.is_broken_mount(error, lifecycle.allocation):
            raise
        _leave_broken_mount(error, lifecycle)
        return 1
    if task is None and not signals.terminated:
        if plan.array:
            overview.keep_if_last(job)
        pending.register_if_job_has_ended(job)
    return exit_status


def _read_assignment(job: JobFolder, request: int, part: int) -> Assignment:
    """Return the plan that Slurm has for this job. An element that ran during an update of its sweep keeps its own."""
    submission = JobRecords(job).submissions[request]
    # If this job has started in the middle of an update, only Slurm's answer to that tells which plan it has.
    while is_under_way(submission.replaced, time.time()):
        log.warning_once("Waiting for an update of the job to end.")
        time.sleep(_UPDATE_POLL_SECONDS)
        submission = JobRecords(job).submissions[request]
    array = submission.plan.array
    if array and submission.replaced:
        first_task = array.tasks_at(part, int(os.environ["SLURM_ARRAY_TASK_ID"]))[0]
        if kept := find_kept(submission.replaced, first_task):
            return Assignment(job, request, part, kept.plan, kept.script)
    return Assignment(job, request, part, submission.plan)


def _leave_broken_mount(error: Exception, lifecycle: Lifecycle) -> None:
    """Move to another node, since this one cannot reach the job's records. The next supervisor closes the attempt."""
    allocation = lifecycle.allocation
    recovery = lifecycle.plan.recovery
    with suppress(OSError):  # The job's log is often on the same mount.
        os.write(2, os.fsencode(f"computeai: {os.uname().nodename} cannot reach the job's files: {error}\n"))
    node = os.environ["SLURMD_NODENAME"]
    if not fault_reports.report_unreadable_records(lifecycle.job, lifecycle.plan, allocation, node, str(error)):
        return
    if recovery.enabled and not allocation.has_left and allocation.restarts < recovery.max_attempts:
        allocation.avoid([node], for_all_tasks=False)
        lifecycle.requeue()
