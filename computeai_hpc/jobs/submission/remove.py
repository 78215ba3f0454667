"""Delete a job's files. No link is ever followed."""

import errno
import os
import stat
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.schedulers.factory import group_by_scheduler, list_possible_schedulers
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import after
from computeai_hpc.jobs.status import reports, warnings
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.submission import job_files
from computeai_hpc.runtime.registration import pending
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords
from computeai_hpc.storage.workspace.layout import JobFolder

_PAUSES = (0, 1, 3)  # A job that has just ended takes a few seconds to leave the queue.
# NFS keeps a deleted file while it is open, and then the folder that holds it cannot be deleted.
_STILL_OPEN = (errno.ENOTEMPTY, errno.EBUSY)


class Removal(msgspec.Struct, frozen=True, kw_only=True):
    """What `rm` has deleted, or in a dry run would delete."""

    name: str
    folders: list[str]
    files: int
    size: int
    deleted: bool
    warnings: list[str] = []
    left: str | None = None  # A folder that could not be deleted, because a file in it is still open.


def remove(site: Site, ref: JobRef, dry_run: bool) -> Removal:
    """Delete the files of a job that has ended. A damaged job can be removed too, so its records are optional."""
    job = ref.job
    name = _require_ended(site, ref)
    if files.exists(job.uncatalogued):
        with suppress(DamagedJobError):
            pending.register_model(JobRecords(job))
    model_warnings = warnings.on_model(job, name)[1]
    folders = [folder for folder in (job.path, job.checkpoints, job.recipe) if files.exists(folder)]
    if not dry_run:
        _refuse_if_alive(site, job, name)
        _wait_for_the_ranks(site, job)
    sizes = [size for folder in folders for size in _list_file_sizes(folder)]
    left = None if dry_run else _delete(job, name)
    return Removal(
        name=name,
        folders=list(map(str, folders)),
        files=len(sizes),
        size=sum(sizes),
        deleted=not dry_run,
        warnings=model_warnings,
        left=left,
    )


def _require_ended(site: Site, ref: JobRef) -> str:
    """Refuse anything but a whole job that has ended, and return its name."""
    listed = reports.report_jobs(site, [ref.job], brief=True)
    status = listed[0] if listed else reports.report_job(site, JobRef(ref.job))
    if ref.task is not None:
        raise InputError("a task cannot be removed alone", fix=f"computeai rm {status.name}")
    if not status.is_over:
        status = reports.report_job(site, ref, fresh=True, brief=True)
    if not status.is_over:
        raise InputError(f"{status.name} is still {status.state}", fix=f"computeai cancel {status.name}")
    return status.name


def _refuse_if_alive(site: Site, job: JobFolder, name: str) -> None:
    """Ask the scheduler itself, unless each task has recorded that it has ended or is to end."""
    with suppress(DamagedJobError):
        records = JobRecords(job)
        site = site.on(records.cluster)
        if all(task.ending or task.cancelled for task in records.task_records()):
            return
    schedulers = list_possible_schedulers(site.scheduler)
    for pause in _PAUSES:
        time.sleep(pause)
        queue = Queue(site, fresh=True)
        holder = next((scheduler for scheduler in schedulers if scheduler.has_job(job, queue)), None)
        if holder is None:
            return
        fix = holder.suggest_stopping(site, queue, job)
    raise InputError(f"{name} is still with the scheduler, whatever its records say", fix=fix)


def _wait_for_the_ranks(site: Site, job: JobFolder) -> None:
    """Wait for the ranks of a job that has just been cancelled, since they may still be writing."""
    with suppress(DamagedJobError):
        records = JobRecords(job)
        site = site.on(records.cluster)
        for scheduler, tasks in group_by_scheduler(records.task_records()):
            scheduler.wait_until_stopped(site, Queue(site, fresh=True), tasks)


def _list_file_sizes(folder: Path) -> list[int]:
    if folder.is_symlink():
        return []
    sizes = []
    for top, subfolders, names in os.walk(folder):
        # os.walk counts a link to a folder among the subfolders.
        for name in names + subfolders:
            with suppress(FileNotFoundError):
                status = os.lstat(f"{top}/{name}")
                if not stat.S_ISDIR(status.st_mode):
                    sizes.append(status.st_size)
    return sizes


def _delete(job: JobFolder, name: str) -> str | None:
    """Delete the job's folders. Return the hidden name of a folder that could not be deleted yet."""
    after.release_followers(job)
    hidden = job.path.with_name(files.DRAFT_PREFIX + job.id)
    left = None
    for folder in (job.checkpoints, job.recipe):
        try:
            files.delete_tree(folder)
        except OSError as error:
            if error.errno not in _STILL_OPEN:
                raise
            left = folder.rename(f"{hidden}-{folder.parent.name}")
    try:
        if job.path.exists():
            job_files.discard_job(job, name)
        else:
            job_files.release_name(job, name)
    except OSError as error:
        if error.errno not in _STILL_OPEN:
            raise
        left = hidden  # discard_job has renamed the folder.
    return str(left) if left else None
