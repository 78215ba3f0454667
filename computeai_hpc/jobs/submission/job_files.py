"""Write and delete the files of a job and its requests, such that no reader ever meets half of them."""

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.cluster.schedulers.base import this_process
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.planning import environment
from computeai_hpc.jobs.planning.plan import FileCopy, Planned
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.storage.snapshots import frozen_code
from computeai_hpc.storage.workspace import runtime_bundle
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import FORMAT, JobRecord, Receipt, Submission


class NameInUseError(InputError):
    """Another job of the workspace has this name."""

    def __init__(self, name: str) -> None:
        fix = f"another --name, computeai resume {name} to continue that job, or computeai rm {name}"
        super().__init__(f'the name "{name}" is in use', "A name is unique in your workspace.", fix)


def create_job(
    site: Site,
    job: JobFolder,
    spec: JobSpec,
    planned: Planned,
    folder: Path,
    environ: Mapping[str, str],
    user_script: bytes = b"",
) -> None:
    """Make the job's folder, whole or not at all, and then claim its name. `folder` is where it is submitted from."""
    name = planned.plan.name
    draft = site.create_workspace().job(files.DRAFT_PREFIX + job.id)
    try:
        # These are made now, so that no NFS client ever learns that they are missing.
        for subfolder in (draft.requests, draft.tasks, draft.handovers):
            subfolder.mkdir(parents=True)
        stored, secrets = environment.to_store(environ)
        record = JobRecord(
            format=FORMAT,
            name=name,
            time=time.time(),
            folder=str(folder),
            environ=stored,
            secrets=secrets,
            labels=list(planned.labels),
        )
        files.create(draft.spec, record)
        if planned.rows:
            draft.rows.write_bytes(planned.rows)
        if user_script:
            draft.script.write_bytes(user_script)
        for copy in planned.copies:
            _copy_file(copy, draft)
        if planned.start_record:
            draft.start_record.write_bytes(planned.start_record)
        _write_request(draft, 1, spec, planned)
        draft.path.rename(job.path)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    try:
        (job.workspace.names / name).symlink_to(f"../jobs/{job.id}")
    except FileExistsError:
        discard_job(job, name)
        raise NameInUseError(name) from None


def _copy_file(copy: FileCopy, job: JobFolder) -> None:
    """Copy a file of another job, which may be running. A link would change when that job saves over the file."""
    target = job.path / copy.target
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        shutil.copyfile(copy.source, target)
        now = files.stat_afresh(copy.source)
        if copy.stamp in (None, (now.st_size, now.st_mtime_ns)):
            return
    title = f"{copy.source} was changed or removed while it was being copied"
    raise ComputeAIError(title, "Nothing was submitted.", "the same command again")


def discard_job(job: JobFolder, name: str) -> None:
    """Delete the job's folder, and its name, markers and claim on frozen code."""
    release_name(job, name)
    frozen_code.release(job)
    for marker in (*job.workspace.unfinished.glob(f"{job.id}@*"), job.uncatalogued, job.overview):
        marker.unlink(missing_ok=True)
    # The folder is renamed first, so that no reader meets half a job.
    hidden = job.path.rename(job.path.with_name(files.DRAFT_PREFIX + job.id))
    files.delete_tree(hidden)


def release_name(job: JobFolder, name: str) -> None:
    """Free the name, unless it is another job's by now."""
    holder = job.workspace.named(name)
    if holder and holder.id == job.id:
        (job.workspace.names / name).unlink(missing_ok=True)


def add_request(job: JobFolder, number: int, spec: JobSpec, planned: Planned) -> None:
    """Record a new submission of an existing job."""
    try:
        _write_request(job, number, spec, planned)
    except FileExistsError:
        name = planned.plan.name
        raise InputError(f"another command has just changed {name}", fix=f"computeai status {name}") from None


def withdraw_request(job: JobFolder, number: int) -> None:
    """Delete a request that the scheduler has refused."""
    for path in (job.marker(number), *job.requests.glob(f"{number}.*")):
        path.unlink(missing_ok=True)


def write_receipt(job: JobFolder, number: int, receipt: Receipt) -> str:
    """Record what the scheduler has taken, and return a note for the user if that fails.

    A failure is no error, since the job exists now, and can be found in the queue by its sbatch file.
    """
    try:
        files.replace(job.request(number, "receipt.json"), receipt)
    except OSError as error:
        return f"The job was submitted, but that could not be recorded in {job.path}: {error.strerror}."
    return ""


def _write_request(job: JobFolder, number: int, spec: JobSpec, planned: Planned) -> None:
    """Write a submission and all that it needs. Raise FileExistsError if another process has taken its number."""
    runtime_bundle.install(planned.runtime_bundle)
    code, entries, diff = planned.frozen
    if code.snapshot and entries is not None:
        frozen_code.store(job, Path(code.project), entries, code.snapshot)
    submission = Submission(
        time=time.time(),
        spec=msgspec.structs.replace(spec, command=None),
        words=[os.fsencode(word) for word in spec.command or []],
        plan=planned.plan,
        submitter=this_process(),
        toolkit=planned.runtime_bundle.name,
    )
    files.create(job.request(number), submission)
    if diff:
        job.request(number, "diff").write_bytes(diff)
    if planned.packages:
        job.request(number, "packages.json").write_bytes(msgspec.json.encode(planned.packages))
    if planned.script:
        job.request(number, "sbatch").write_bytes(os.fsencode(planned.script))
