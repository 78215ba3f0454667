"""Cancel and requeue."""

import os
import time
from contextlib import suppress

import msgspec

from computeai_hpc.cluster.queue_cache import Queue, snapshot_queue
from computeai_hpc.cluster.schedulers.factory import group_by_scheduler
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.schedulers.slurm.states import JobState, translate
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import InputError, UnreachableError
from computeai_hpc.jobs.status import job_state, reports
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.reports import JobStatus
from computeai_hpc.storage.workspace.history import TaskRecords, read_requests
from computeai_hpc.storage.workspace.records import Cancellation


def cancel(site: Site, ref: JobRef) -> JobStatus:
    """Cancel a job or one task of a sweep, and return its status."""
    # A task whose ending only Slurm has reported counts as open, because it can be requeued by hand.
    open_tasks = [task for task in ref.task_records() if not task.ending and not task.dead_end]
    if not open_tasks:
        return reports.report_job(site, ref)
    # The record comes first, so that a job which Slurm is requeueing at this moment ends itself when it starts.
    warning = _record_cancellation(ref, open_tasks)
    try:
        _stop_tasks(site, open_tasks, is_whole_job=ref.task is None)
    except UnreachableError as error:
        outlook = warning or "The cancellation is recorded: the job will end itself within a minute of running."
        fix = f"computeai cancel {open_tasks[0].name} again later"
        raise UnreachableError(error.title, f"{error.detail}\n{outlook}", fix) from None
    if warning is None:
        return reports.report_job(site, ref)
    status = reports.report_job(site, ref, fresh=True)
    return msgspec.structs.replace(status, warnings=[*status.warnings, warning])


def cancel_foreign(site: Site, slurm_id: str) -> None:
    """Cancel one of the user's Slurm jobs that computeai has not submitted."""
    commands.run(["scancel", f"--user={os.getuid()}", "--", slurm_id], site.environ)
    # The shared answer is renewed, so that every window sees the job go.
    Queue(site, fresh=True).load()


def requeue(site: Site, ref: JobRef) -> JobStatus:
    """Interrupt the running tasks of a job, so that each starts a new attempt. Return the job's status."""
    plan = next(ref.task_records()).plan
    site = site.on(plan.cluster)
    found = job_state.read_task_states(ref, snapshot_queue(site, plan.scheduler, plan.cluster))
    first_task, _ = found[0]
    name = first_task.job.name if ref.task is None else first_task.name
    if not any(now.is_live for _, now in found):
        raise InputError(f"{name} has ended", fix=f"computeai resume {name}")
    running = [task for task, now in found if now.state is JobState.RUNNING]
    if not all(task.plan.recovery.enabled for task in running):
        fix = f"computeai cancel {name}, then computeai resume {name}"
        raise InputError(f"{name} was submitted with --no-requeue", fix=fix)
    for scheduler, tasks in group_by_scheduler(running):
        scheduler.requeue(site, tasks)
    return reports.report_job(site, ref, fresh=True)


def _record_cancellation(ref: JobRef, open_tasks: list[TaskRecords]) -> str | None:
    """Add a cancellation to the job's requests, unless it would change nothing. Return a warning if that fails."""
    if all(map(_has_ended_by_itself, open_tasks)) or all(task.cancelled for task in open_tasks):
        return None
    tasks = None if ref.task is None else [(ref.task, ref.task + 1, 1)]
    try:
        while True:
            with suppress(FileExistsError):  # Another request has taken the number.
                number = max(read_requests(ref.job)) + 1
                files.create(ref.job.request(number), Cancellation(time=time.time(), tasks=tasks))
                return None
    except OSError as error:  # A full disk must not keep a job running.
        return f"The cancellation could not be recorded: {error.strerror}."


def _has_ended_by_itself(task: TaskRecords) -> bool:
    """Return whether the task has an ending other than a cancellation, which a cancel must not hide."""
    if task.is_out_of_budget:
        return True
    final_state = task.final_state
    return final_state is not None and translate(final_state.slurm_state)[0] is not JobState.CANCELLED


def _stop_tasks(site: Site, open_tasks: list[TaskRecords], is_whole_job: bool) -> None:
    site = site.on(open_tasks[0].records.cluster)
    for scheduler, tasks in group_by_scheduler(open_tasks):
        scheduler.cancel(site, Queue(site, fresh=True), tasks, is_whole_job)
