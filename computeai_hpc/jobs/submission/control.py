"""Cancel and requeue."""

import os
import signal
import time
from contextlib import suppress

import msgspec

from computeai_hpc.cluster.queue_cache import Queue, asked_now
from computeai_hpc.cluster.schedulers import local
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.schedulers.slurm.states import JobState, translate
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError, UnreachableError
from computeai_hpc.jobs.status import job_state, reports
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.reports import JobStatus
from computeai_hpc.jobs.submission import submit
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords, TaskRecords, read_requests
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Cancellation, Cause


def cluster_of(site: Site, job: JobFolder) -> str | None:
    try:
        return JobRecords(job).cluster
    except DamagedJobError:
        return site.cluster_name


def in_queue(site: Site, job: JobFolder, queue: Queue | None = None) -> list[str]:
    """The job's Slurm jobs and elements that have not ended."""
    queue = queue or asked_now(site, "slurm", cluster_of(site, job))
    ours = (entry for entry in queue.view.entries if entry.script.startswith(f"{job.path}/"))
    return [slurm_id for entry in ours if translate(entry.state)[1] is None for slurm_id in entry.ids]


def _record_cancellation(address: JobRef) -> None:
    tasks = None if address.task is None else [(address.task, address.task + 1, 1)]
    while True:
        with suppress(FileExistsError):  # another request took the number
            number = max(read_requests(address.job)) + 1
            return files.create(address.job.request(number), Cancellation(time=time.time(), tasks=tasks))


def cancel(site: Site, address: JobRef) -> JobStatus:
    # What only Slurm said of an ending is no bar: such a job can be requeued by hand.
    open_tasks = [history for history in address.histories() if not history.ending and not history.dead_end]
    failed_for_good = all(
        h.epitaph and translate(h.epitaph.slurm_state)[0] is not JobState.CANCELLED for h in open_tasks
    )
    if not open_tasks:
        return reports.report_job(site, address)
    # First, so that a job which Slurm is requeueing at this moment ends itself when it starts.
    unwritten = None
    if not failed_for_good and not all(history.cancelled for history in open_tasks):
        try:
            _record_cancellation(address)
        except OSError as error:  # A full disk must not keep a job running.
            unwritten = f"The cancellation could not be recorded: {error.strerror}."
    first = open_tasks[0]
    # The supervisor of a pack is only told to look at the requests, since it has other tasks to run.
    shares = address.task is not None and first.plan.array is not None and first.plan.array.pack > 1
    for number, part in {
        (h.number, h.part(h.number)) for h in open_tasks if not make_scheduler(h.plan.scheduler).has_queue
    }:
        local.send(first.records, number, part, signal.SIGUSR2 if shares else signal.SIGTERM)
    try:
        if any(make_scheduler(history.plan.scheduler).has_queue for history in open_tasks):
            _scancel(site, address, first, shares)
    except UnreachableError as error:
        recorded = "The cancellation is recorded: the job will end itself within a minute of running."
        detail = f"{error.detail}\n{unwritten or recorded}"
        raise UnreachableError(error.title, detail, f"computeai cancel {first.name} again later") from None
    now = reports.report_job(site, address, fresh=bool(unwritten))
    return msgspec.structs.replace(now, warnings=[*now.warnings, unwritten]) if unwritten else now


def _scancel(site: Site, address: JobRef, first: TaskRecords, shares: bool) -> None:
    live = in_queue(site, address.job)
    if address.task is None:
        words = list(dict.fromkeys(slurm_id.partition("_")[0] for slurm_id in live))
    else:
        words = [slurm_id for slurm_id in first.again().slurm_ids if slurm_id in live]
    if shares:  # scancel would wait for a job that has not started
        running = first.last and not first.last.ended
        words = ["--batch", "--signal=USR2", "--state=RUNNING", *words] if words and running else []
    if words:
        with suppress(commands.SlurmRefusal):  # it has ended meanwhile
            commands.run(["scancel", *words], site.on(first.records.cluster).environ)


def cancel_foreign(site: Site, slurm_id: str) -> None:
    """One of the user's other Slurm jobs."""
    commands.run(["scancel", f"--user={os.getuid()}", "--", slurm_id], site.environ)
    Queue(site, fresh=True).view  # noqa: B018  # so that every window sees it go


def abandon_if_unsubmitted(site: Site, job: JobFolder, dry_run: bool) -> bool:
    try:
        records = JobRecords(job)
    except DamagedJobError:
        return False
    if records.begun or len(records.requests) > 1 or records.slurm_ids or records.receipt(1).processes:
        return False
    queue = asked_now(site, records.submissions[1].plan.scheduler, records.cluster)
    never = all(now.cause is Cause.NOT_SUBMITTED for _, now in job_state.standings(JobRef(job), queue))
    if never and not dry_run:
        # Should its sbatch get through after all, the job finds no folder and never starts.
        with suppress(FileNotFoundError):
            submit.discard(job, records.job.name)
    return never


def requeue(site: Site, address: JobRef) -> JobStatus:
    plan = next(address.histories()).plan
    site = site.on(plan.cluster)
    on_slurm = make_scheduler(plan.scheduler).has_queue
    found = job_state.standings(address, asked_now(site, plan.scheduler, plan.cluster))
    name = found[0][0].name if address.task is not None else found[0][0].job.name
    if not any(now.state in (JobState.PENDING, JobState.RUNNING) for _, now in found):
        raise InputError(f"{name} has ended", fix=f"computeai resume {name}")
    running = [history for history, now in found if now.state is JobState.RUNNING]
    if any(not history.plan.recovery.enabled for history in running):
        fix = f"computeai cancel {name}, then computeai resume {name}"
        raise InputError(f"{name} was submitted with --no-requeue", fix=fix)
    if on_slurm and running:
        commands.run(["scontrol", "requeue", ",".join(history.slurm_ids[-1] for history in running)], site.environ)
    for history in () if on_slurm else running:
        local.send(history.records, history.number, history.part(history.number), signal.SIGUSR1)
    return reports.report_job(site, address, fresh=True)


def wait_until_still(histories: list[TaskRecords], patience: float = 40) -> None:
    """For local tasks that have been cancelled, and whose ranks have a while to save."""
    deadline = time.monotonic() + patience
    for history in histories:
        alone = len(history.records.tasks) == 1
        if make_scheduler(history.plan.scheduler).has_queue or not (alone or (history.last and not history.last.ended)):
            continue
        while local.is_alive(history.folder, history.number, history.part(history.number)):
            if not alone and history.again().attempts[-1].ended:
                break
            if time.monotonic() > deadline:
                raise ComputeAIError(f"{history.name} is still ending", fix="again in a moment")
            time.sleep(0.05)
