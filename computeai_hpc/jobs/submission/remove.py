"""Delete a job's files. No link is ever followed."""

import errno
import os
import stat
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.cluster.schedulers import local
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.planning import after
from computeai_hpc.jobs.status import reports, warnings
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.submission import control, submit
from computeai_hpc.runtime.registration import pending
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords
from computeai_hpc.storage.workspace.layout import JobFolder

_PAUSES = (0, 1, 3)  # A job that has just ended takes a moment to leave the queue.


class Removal(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    folders: list[str]
    files: int
    size: int
    deleted: bool
    warnings: list[str] = []
    left: str | None = None  # NFS keeps a file that is open, and the folder that holds it.


def remove(site: Site, address: JobRef, dry_run: bool) -> Removal:
    job = address.job
    (now,) = reports.report_jobs(site, [job], brief=True) or [reports.report_job(site, JobRef(job))]
    if address.task is not None:
        raise InputError("a task cannot be removed alone", fix=f"computeai rm {now.name}")
    if not now.is_over:
        now = reports.report_job(site, address, fresh=True, brief=True)
    if not now.is_over:
        raise InputError(f"{now.name} is still {now.state}", fix=f"computeai cancel {now.name}")
    if files.exists(job.uncatalogued):
        with suppress(DamagedJobError):
            pending.carry_out(JobRecords(job))
    on_model = warnings.on_model(job, now.name)[1]
    folders = [folder for folder in (job.path, job.checkpoints, job.recipe) if files.exists(folder)]
    if not dry_run:
        _refuse_if_alive(site, job, now.name)
        _wait_for_the_ranks(site, job)
    sizes = [size for folder in folders for size in _sizes(folder)]
    return Removal(
        name=now.name,
        folders=list(map(str, folders)),
        files=len(sizes),
        size=sum(sizes),
        deleted=not dry_run,
        warnings=on_model,
        left=None if dry_run else _delete(job, now.name),
    )


def _delete(job: JobFolder, name: str) -> str | None:
    """Return a folder that could not be deleted yet."""
    after.release_followers(job)
    left = None
    hidden = job.path.with_name(f".tmp-{job.id}")
    for folder in (job.checkpoints, job.recipe, job.path):
        try:
            if folder != job.path:
                files.delete_tree(folder)
            elif job.path.exists():
                submit.discard(job, name)
            else:
                submit.release_name(job, name)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EBUSY):
                raise
            left = (
                hidden if folder == job.path else folder.rename(hidden.with_name(f"{hidden.name}-{folder.parent.name}"))
            )
    return str(left) if left else None


def _refuse_if_alive(site: Site, job: JobFolder, name: str) -> None:
    """Ask the scheduler itself, unless each task has recorded that it has ended or is to end."""
    with suppress(DamagedJobError):
        if all(history.ending or history.cancelled for history in JobRecords(job).histories()):
            return
    for pause in _PAUSES:
        time.sleep(pause)
        live = control.in_queue(site, job) if site.scheduler.has_queue else []
        if not live and not local.has_supervisor(job):
            return
    on_its_cluster = commands.cluster_flags(site.on(control.cluster_of(site, job)).environ)
    fix = " ".join(["scancel", *on_its_cluster, *live[:10]]) if live else "again once it has ended"
    raise InputError(f"{name} is still with the scheduler, whatever its records say", fix=fix)


def _wait_for_the_ranks(site: Site, job: JobFolder) -> None:
    """Those of a job that has just been cancelled may still be writing."""
    with suppress(DamagedJobError):
        records = JobRecords(job)
        control.wait_until_still(list(records.histories()))
        unended = [
            h for h in records.histories() if make_scheduler(h.plan.scheduler).has_queue and h.last and not h.last.ended
        ]
        if unended and control.in_queue(site, job):
            deadline = time.monotonic() + site.cluster().kill_wait + 5
            while unended and time.monotonic() < deadline:
                time.sleep(0.2)
                unended = [history for history in unended if not history.again().attempts[-1].ended]
            if unended and control.in_queue(site, job):
                raise ComputeAIError(f"{records.job.name} is still ending", fix="again in a moment")


def _sizes(folder: Path) -> list[int]:
    sizes = []
    for top, subfolders, names in os.walk(folder) if not folder.is_symlink() else ():
        for name in names + subfolders:
            with suppress(FileNotFoundError):
                found = os.lstat(f"{top}/{name}")
                if not stat.S_ISDIR(found.st_mode):
                    sizes.append(found.st_size)
    return sizes
