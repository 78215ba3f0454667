"""Delete a job's files. No link is ever followed."""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs import advice, control, status, submit
from computeai_hpc.jobs.addresses import Address
from computeai_hpc.runtime.harvest import duty
from computeai_hpc.sites.site import Site
from computeai_hpc.workspace import files
from computeai_hpc.workspace.history import DamagedJobError, JobRecords
from computeai_hpc.workspace.layout import JobFolder


class Removal(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    folders: list[str]
    files: int
    size: int
    deleted: bool
    warnings: list[str] = []


def remove(site: Site, address: Address, dry_run: bool) -> Removal:
    now, job = status.of(site, address), address.job
    if address.task is not None:
        raise InputError("a task cannot be removed alone", fix=f"computeai rm {now.name.partition('/')[0]}")
    if not now.is_over:
        now = status.of(site, address, fresh=True)
    if not now.is_over:
        raise InputError(f"{now.name} is still {now.state}", fix=f"computeai cancel {now.name}")
    if job.uncatalogued.exists():
        with suppress(DamagedJobError):
            duty.carry_out(JobRecords(job))
    warnings = advice.on_model(job, now.name)[1]
    folders = [folder for folder in (job.path, job.checkpoints, job.recipe) if os.path.lexists(folder)]
    if not dry_run:
        _wait_for_the_ranks(site, job)
    sizes = [size for folder in folders for size in _sizes(folder)]
    if not dry_run:
        files.delete_tree(job.checkpoints)
        files.delete_tree(job.recipe)
        submit.discard(job, now.name) if job.path.exists() else submit.release_name(job, now.name)
    return Removal(
        name=now.name,
        folders=list(map(str, folders)),
        files=len(sizes),
        size=sum(sizes),
        deleted=not dry_run,
        warnings=warnings,
    )


def _wait_for_the_ranks(site: Site, job: JobFolder) -> None:
    """Those of a job that has just been cancelled may still be writing."""
    with suppress(DamagedJobError):
        records = JobRecords(job)
        control.wait_until_still(list(records.histories()))
        unended = [h for h in records.histories() if h.plan.scheduler == "slurm" and h.last and not h.last.ended]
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
