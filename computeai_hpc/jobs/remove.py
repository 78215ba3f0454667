"""Delete a job's files. No link is ever followed."""

import os
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs import control, status, submit
from computeai_hpc.sites.site import Site
from computeai_hpc.workspace.history import DamagedJobError, History
from computeai_hpc.workspace.layout import JobFolder


class Removal(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    folders: list[str]
    files: int
    size: int
    deleted: bool


def remove(site: Site, job: JobFolder, dry_run: bool) -> Removal:
    (now,) = status.of_jobs(site, [job])
    if not now.is_over:
        (now,) = status.of_jobs(site, [job], fresh=True)
    if not now.is_over:
        raise InputError(f"{now.name} is still {now.state}", fix=f"computeai cancel {now.name}")
    folders = [folder for folder in (job.path, job.checkpoints) if os.path.lexists(folder)]
    if not dry_run:
        _wait_for_the_ranks(site, job)
    sizes = [size for folder in folders for size in _sizes(folder, unlock=not dry_run)]
    if not dry_run:
        if job.checkpoints.is_symlink():
            job.checkpoints.unlink()
        elif job.checkpoints.exists():
            shutil.rmtree(job.checkpoints)
        submit.discard(job, now.name) if job.path.exists() else submit.release_name(job, now.name)
    return Removal(
        name=now.name, folders=list(map(str, folders)), files=len(sizes), size=sum(sizes), deleted=not dry_run
    )


def _wait_for_the_ranks(site: Site, job: JobFolder) -> None:
    """Those of a job that has just been cancelled may still be writing."""
    with suppress(DamagedJobError):
        history = History(job)
        control.wait_until_still(history)
        last = history.attempts[-1] if history.attempts else None
        if history.plan.scheduler == "slurm" and last and not last.ended:
            deadline = time.monotonic() + (site.cluster().kill_wait + 5 if control.in_queue(site, job) else 0)
            while time.monotonic() < deadline and not History(job).attempts[-1].ended:
                time.sleep(0.2)
            if not History(job).attempts[-1].ended and control.in_queue(site, job):
                raise ComputeAIError(f"{history.job.name} is still ending", fix="again in a moment")


def _sizes(folder: Path, unlock: bool) -> list[int]:
    sizes = []
    for top, subfolders, names in os.walk(folder) if not folder.is_symlink() else ():
        for name in names + subfolders:
            with suppress(FileNotFoundError):
                found = os.lstat(f"{top}/{name}")
                if not stat.S_ISDIR(found.st_mode):
                    sizes.append(found.st_size)
                elif unlock and found.st_mode & 0o700 != 0o700:  # some caches make their folders read-only
                    os.chmod(f"{top}/{name}", 0o700)
    return sizes
