"""Cancel, requeue and resume."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.errors import ComputeAIError, InputError, UnreachableError
from computeai_hpc.jobs import plan, queue_cache, status, submit
from computeai_hpc.jobs.status import JobStatus
from computeai_hpc.schedulers import local
from computeai_hpc.schedulers.slurm import commands
from computeai_hpc.schedulers.slurm.states import State, translate
from computeai_hpc.sites.site import Site
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.workspace import files, snapshots
from computeai_hpc.workspace.history import DamagedJobError, History, read_requests
from computeai_hpc.workspace.layout import JobFolder
from computeai_hpc.workspace.records import Cancellation, Cause


def _status(site: Site, job: JobFolder, fresh: bool = False) -> JobStatus:
    return status.of_jobs(site, [job], fresh)[0]


def _unreachable(said: str) -> UnreachableError:
    return UnreachableError("Slurm cannot be reached", said, "again in a few minutes")


def in_queue(site: Site, job: JobFolder) -> list[str]:
    """The job's Slurm jobs that have not ended, asked of Slurm now."""
    view = queue_cache.view(site, fresh=True)
    if view.error:
        raise _unreachable(view.error)
    ours = (entry for entry in view.entries if entry.script.startswith(f"{job.path}/"))
    return [entry.id for entry in ours if translate(entry.state)[1] is None]


def _record_cancellation(job: JobFolder) -> None:
    with suppress(FileExistsError):  # another cancel, or a resume that came after the end
        files.create(job.request(max(read_requests(job)) + 1), Cancellation(time=time.time()))


def cancel(site: Site, job: JobFolder) -> JobStatus:
    history = History(job)
    before = _status(site, job)
    if (
        before.is_over
        and not history.cancelled
        and before.state is not State.UNKNOWN
        and before.cause is not Cause.NOT_SUBMITTED
    ):
        return before
    # First, so that a job which Slurm is requeueing at this moment ends itself when it starts.
    if not history.cancelled:
        with suppress(OSError):  # a full disk must not keep a job running
            _record_cancellation(job)
    if history.plan.scheduler == "local":
        if (receipt := history.receipt(history.number)) and receipt.process:
            local.send(job, history.number, receipt.process, signal.SIGTERM)
        return _status(site, job)
    try:
        if ids := in_queue(site, job):
            with suppress(commands.SlurmRefusal):  # it has ended meanwhile
                commands.run(["scancel", *ids], site.environ)
    except UnreachableError as error:
        detail = f"{error.detail}\nThe cancellation is recorded: the job will end itself within a minute of running."
        raise UnreachableError(error.title, detail, f"computeai cancel {before.name} again later") from None
    return _status(site, job)


def abandon_if_unsubmitted(site: Site, job: JobFolder, dry_run: bool) -> bool:
    try:
        history = History(job)
    except DamagedJobError:
        return False
    if history.attempts or history.number > 1 or history.receipt(1):
        return False
    now = _status(site, job, fresh=True)
    if now.query_error:
        raise _unreachable(now.query_error)
    if now.cause is Cause.NOT_SUBMITTED and not dry_run:
        # Should its sbatch get through after all, the job finds no folder and never starts.
        with suppress(FileNotFoundError):
            submit.discard(job, now.name)
    return now.cause is Cause.NOT_SUBMITTED


def requeue(site: Site, job: JobFolder) -> JobStatus:
    now, history = _status(site, job, fresh=True), History(job)
    if now.query_error:
        raise _unreachable(now.query_error)
    if now.is_over:
        raise InputError(f"{now.name} has ended, as {now.state}", fix=f"computeai resume {now.name}")
    if not history.plan.recovery.enabled:
        fix = f"computeai cancel {now.name}, then computeai resume {now.name}"
        raise InputError(f"{now.name} was submitted with --no-requeue", fix=fix)
    if now.state is State.RUNNING and history.plan.scheduler == "slurm":
        commands.run(["scontrol", "requeue", now.slurm_ids[-1]], site.environ)
    elif now.state is State.RUNNING and (receipt := history.receipt(history.number)) and receipt.process:
        local.send(job, history.number, receipt.process, signal.SIGUSR1)
    return _status(site, job, fresh=True)


def is_running_locally(history: History) -> bool:
    return any(local.is_alive(history.folder, number) for number in history.submissions)


def resume(site: Site, job: JobFolder, changes: JobSpec, fresh_code: bool, dry_run: bool) -> submit.Submitted:
    """`changes.command` holds arguments to add."""
    history = History(job)
    ending = in_queue(site, job) if history.plan.scheduler == "slurm" else []
    now = _status(site, job)
    if not now.is_over:
        raise InputError(
            f"{now.name} is still {now.state}",
            "Only an ended job can be resumed.",
            f"computeai wait {now.name}",
        )
    if (changes.link or changes.in_place is not None) and not fresh_code:
        raise InputError("--link and --in-place change how the code is frozen", fix="add --fresh-code")
    code = history.plan.code
    if not fresh_code and code.snapshot and not snapshots.archive(job, code.snapshot).exists():
        raise ComputeAIError(f"the frozen code of {now.name} is gone", "Scratch may have been purged.", "--fresh-code")
    folder = Path(history.job.folder)
    if (fresh_code or not code.snapshot) and not folder.is_dir():
        raise InputError(f"{folder}, from which {now.name} was submitted, is gone", fix="put it back")
    words = [*map(os.fsdecode, history.submission.words), *(changes.command or [])]
    spec = msgspec.structs.replace(overlay(history.submission.spec, changes), command=words, name=now.name)
    environ = submit.job_environment(site.environ) | history.job.environ
    number = max(history.requests) + 1
    planned = plan.make(site, spec, folder, job, number, environ, kept=None if fresh_code else code)
    if dry_run:
        return submit.Submitted(name=now.name, id=job.id, plan=planned.plan, script=planned.script)
    site.settle()
    wait_until_still(history)
    try:
        submit.write_request(job, number, spec, planned)
    except FileExistsError:
        raise InputError(
            f"{now.name} has just been resumed by another command", fix=f"computeai status {now.name}"
        ) from None
    try:
        # The ranks of a cancelled job may still be saving.
        after = [f"--dependency=afterany:{':'.join(ending)}"] if ending else []
        done = submit.hand_over(site, job, number, planned, environ, *after)
    except commands.NoAnswer:
        raise
    except (ComputeAIError, OSError):
        for path in (job.marker(number), *job.requests.glob(f"{number}.*")):
            path.unlink(missing_ok=True)
        raise
    return msgspec.structs.replace(done, slurm_ids=[*now.slurm_ids, *done.slurm_ids], attempts=list(now.attempts))


def wait_until_still(history: History, patience: float = 40) -> None:
    """For a local job that has been cancelled, and whose ranks have a while to save."""
    deadline = time.monotonic() + patience
    while is_running_locally(history):
        if time.monotonic() > deadline:
            raise ComputeAIError(f"{history.job.name} is still ending", fix="again in a moment")
        time.sleep(0.05)
