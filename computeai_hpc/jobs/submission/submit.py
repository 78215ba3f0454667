"""Hand a job to the scheduler, such that it exists once or not at all, wherever we are killed."""

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from computeai_hpc.cluster.schedulers import local
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError, UnreachableError
from computeai_hpc.jobs.planning import environment, plan, sweeps
from computeai_hpc.jobs.planning.plan import Planned
from computeai_hpc.jobs.submission import naming
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Array, Plan
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.snapshots import frozen_code
from computeai_hpc.storage.workspace import runtime_bundle
from computeai_hpc.storage.workspace.history import JobRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import FORMAT, Cause, JobRecord, Receipt, Submission


class Submitted(msgspec.Struct, frozen=True, kw_only=True):
    """With the fields that every report of a job has."""

    name: str
    id: str
    state: str = "PENDING"
    slurm_ids: list[str] = []
    attempts: list[object] = []
    plan: Plan
    script: str | None
    said: str = ""  # by sbatch

    @property
    def has_queue(self) -> bool:
        """Return whether the job goes to a scheduler with a queue."""
        return make_scheduler(self.plan.scheduler).has_queue


def submit(
    site: Site,
    spec: JobSpec,
    folder: Path,
    job_id: str,
    dry_run: bool,
    service: plan.Service | None = None,
    kept_environ: Mapping[str, str] | None = None,
) -> Submitted:
    """Submit a job. `kept_environ` has the variables of an earlier job whose place it takes."""
    workspace = site.workspace
    environ = environment.for_job(site.environ) | dict(kept_environ or {})
    job = workspace.job(job_id)
    if job.path.exists():
        return _again(site, job, service)
    if spec.name is None:
        spec = msgspec.structs.replace(spec, name=naming.made_up(spec.command or [], workspace))
    planned = plan.make(site, spec, folder, job, 1, environ, service=service, dry_run=dry_run)
    name = planned.plan.name
    if holder := workspace.named(name):
        _make_way(site, holder, name, dry_run)
    if dry_run:
        return Submitted(name=name, id=job_id, plan=planned.plan, script=planned.script)
    create(site, job, spec, planned, folder, environ)
    try:
        return hand_over(site, job, 1, planned, environ)
    except (commands.NoAnswer, PartlySubmittedError):
        raise
    except (ComputeAIError, OSError):  # the scheduler certainly does not have it
        discard(job, name)
        raise


def create(
    site: Site,
    job: JobFolder,
    spec: JobSpec,
    planned: Planned,
    folder: Path,
    environ: Mapping[str, str],
    script: bytes = b"",
) -> None:
    """The job's folder, whole or not at all, and then its name."""
    name, draft = planned.plan.name, site.create_workspace().job(f".tmp-{job.id}")
    try:
        # The job's own are made now, so that no host ever learns that they are missing.
        for own in (draft.requests, draft.tasks, draft.handovers):
            own.mkdir(parents=True)
        stored, secrets = environment.to_store(environ)
        record = JobRecord(
            format=FORMAT, name=name, time=time.time(), folder=str(folder), environ=stored, secrets=secrets
        )
        files.create(draft.spec, record)
        for path, content in ((draft.rows, planned.rows), (draft.script, script)):
            if content:
                path.write_bytes(content)
        write_request(draft, 1, spec, planned)
        draft.path.rename(job.path)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    try:
        (job.workspace.names / name).symlink_to(f"../jobs/{job.id}")
    except FileExistsError:
        discard(job, name)
        raise NameInUseError(name) from None


class NameInUseError(InputError):
    def __init__(self, name: str) -> None:
        fix = f"another --name, computeai resume {name} to continue that job, or computeai rm {name}"
        super().__init__(f'the name "{name}" is in use', "A name is unique in your workspace.", fix)


class PartlySubmittedError(ComputeAIError):
    """Some parts of a sweep are with Slurm, and the others are not."""


def _make_way(site: Site, holder: JobFolder, name: str, dry_run: bool) -> None:
    """A name is given up only by a job that is gone, or that never reached the scheduler."""
    from computeai_hpc.jobs.submission import control

    if holder.path.exists() and not control.abandon_if_unsubmitted(site, holder, dry_run):
        raise NameInUseError(name)
    if not dry_run:
        release_name(holder, name)


def release_name(job: JobFolder, name: str) -> None:
    holder = job.workspace.named(name)
    if holder and holder.id == job.id:
        (job.workspace.names / name).unlink(missing_ok=True)


def discard(job: JobFolder, name: str) -> None:
    release_name(job, name)
    frozen_code.release(job)
    for marker in (*job.workspace.unfinished.glob(f"{job.id}@*"), job.uncatalogued, job.overview):
        marker.unlink(missing_ok=True)
    # Renamed first, so that no reader meets half a job.
    files.delete_tree(job.path.rename(job.path.with_name(f".tmp-{job.id}")))


def write_request(job: JobFolder, number: int, spec: JobSpec, planned: Planned) -> None:
    """Raises FileExistsError if another process has made this request's number its own."""
    runtime_bundle.install(planned.toolkit)
    code, entries, diff = planned.frozen
    if code.snapshot and entries is not None:
        frozen_code.store(job, Path(code.project), entries, code.snapshot)
    submission = Submission(
        time=time.time(),
        spec=msgspec.structs.replace(spec, command=None),
        words=[os.fsencode(word) for word in spec.command or []],
        plan=planned.plan,
        submitter=local.this_process(),
        toolkit=planned.toolkit.name,
    )
    files.create(job.request(number), submission)
    if diff:
        job.request(number, "diff").write_bytes(diff)
    if planned.packages:
        job.request(number, "packages.json").write_bytes(msgspec.json.encode(planned.packages))
    if planned.script:
        job.request(number, "sbatch").write_bytes(os.fsencode(planned.script))


def write_later_request(job: JobFolder, number: int, spec: JobSpec, planned: Planned) -> None:
    try:
        write_request(job, number, spec, planned)
    except FileExistsError:
        name = planned.plan.name
        raise InputError(f"another command has just changed {name}", fix=f"computeai status {name}") from None


def withdraw(job: JobFolder, number: int) -> None:
    """A request that the scheduler has refused."""
    for path in (job.marker(number), *job.requests.glob(f"{number}.*")):
        path.unlink(missing_ok=True)


def hand_over(site: Site, job: JobFolder, number: int, planned: Planned, environ: Mapping[str, str]) -> Submitted:
    job.marker(number).touch()
    if planned.plan.after:
        from computeai_hpc.jobs.planning import after

        after.enrol(job, planned.plan.after)
    array, on_slurm = planned.plan.array, make_scheduler(planned.plan.scheduler).has_queue
    receipt = Receipt(slurm_ids=[], processes=[])
    said = unwritten = ""
    site = site.on(planned.plan.cluster)
    # The sbatch file names the cluster, and a variable would override it.
    own = commands.on_cluster(commands.without_slurm_variables(environ), None)
    for part in range(array.parts if array else 1):
        try:
            if on_slurm:
                slurm_id, said = _sbatch(site, job.request(number, "sbatch"), planned.plan, own, receipt.slurm_ids)
                receipt.slurm_ids.append(slurm_id)
            else:
                receipt.processes.append(local.start(planned.supervisor, job, number, part, own))
        except (ComputeAIError, OSError) as error:
            write_receipt(job, number, msgspec.structs.replace(receipt, given_up=True))
            if array and receipt.slurm_ids:
                raise _partly(planned.plan.name, array, receipt.slurm_ids, error) from None
            raise
        unwritten = write_receipt(job, number, receipt)
    plan = planned.plan
    said = "\n".join(filter(None, (said, unwritten)))
    return Submitted(
        name=plan.name, id=job.id, slurm_ids=receipt.slurm_ids, plan=plan, script=planned.script, said=said
    )


def write_receipt(job: JobFolder, number: int, receipt: Receipt) -> str:
    """Return a note if that fails. It is no error, since the job exists now and can be found by its script."""
    try:
        files.replace(job.request(number, "receipt.json"), receipt)
    except OSError as error:
        return f"The job was submitted, but that could not be recorded in {job.path}: {error.strerror}."
    return ""


def _partly(name: str, array: Array, slurm_ids: list[str], error: Exception) -> PartlySubmittedError:
    count = len(slurm_ids) * (array.part_size or 0) * array.pack
    taken, rest = (TaskSet.from_numbers(islice(array.tasks, *bounds)) for bounds in ((count,), (count, None)))
    cause = f"{error.title}\n{error.detail}" if isinstance(error, ComputeAIError) else str(error)
    partly = PartlySubmittedError(
        f"only {count:,} of the {len(array.tasks):,} tasks of {name} were submitted",
        f"Submitted: tasks {taken}, as Slurm job {', '.join(slurm_ids)}.\nNot submitted: tasks {rest}.\n{cause}",
        f"computeai resume {name}, which submits the rest",
    )
    partly.exit_status = 3 if isinstance(error, UnreachableError) else 1
    return partly


def _sbatch(site: Site, script: Path, plan: Plan, environ: Mapping[str, str], earlier: list[str]) -> tuple[str, str]:
    flags = sweeps.flags_of_part(plan.array, len(earlier), earlier) if plan.array and earlier else {}
    own_conditions = [line.partition("=")[2].strip('"') for line in plan.directives if line.startswith("--dependency=")]
    if "dependency" in flags:
        flags["dependency"] = ",".join([*own_conditions[-1:], flags["dependency"]])
    try:
        return commands.sbatch(
            script, environ, *(f"--{name}={value}" for name, value in flags.items()), part=len(earlier)
        )
    except commands.SlurmRefusal as refusal:
        if plan.array and not earlier and "limit" in refusal.detail.lower():
            sweeps.check_room(site, plan.allocation, len(plan.array.tasks), plan.array.elements, refused=True)
        detail = "\n".join([refusal.detail, *plan.notes])
        raise InputError("Slurm refused the job", detail, "--dry-run shows what was asked for") from None
    except commands.NoAnswer as silence:
        with suppress(UnreachableError):
            for entry in site.queries.my_jobs(site.environ):
                if entry.script == str(script) and (slurm_id := entry.id.partition("_")[0]) not in earlier:
                    return slurm_id, ""
        detail = f"{silence.detail}\nThe job may yet appear. It will not run twice, even if you repeat this command."
        raise commands.NoAnswer(silence.title, detail.strip(), f"computeai status {plan.name}") from None


def _again(site: Site, job: JobFolder, service: plan.Service | None) -> Submitted:
    """Repeat a submit. It finds the same job, and hands it to the scheduler if the first try never got there."""
    from computeai_hpc.cluster.queue_cache import asked_now
    from computeai_hpc.jobs.status import job_state, reports
    from computeai_hpc.jobs.status.job_refs import JobRef
    from computeai_hpc.jobs.submission import resume

    records = JobRecords(job)
    plan = records.submissions[1].plan
    if not records.slurm_ids:
        tasks = job_state.standings(JobRef(job), asked_now(site, plan.scheduler, plan.cluster))
        # As a new request, so that a first sbatch that gets through after all starts nothing.
        if all(now.cause is Cause.NOT_SUBMITTED for _, now in tasks):
            return resume.resume(site, JobRef(job), JobSpec(), False, False, False, service)
    found = reports.report_job(site, JobRef(job), fresh=True)
    script = files.read_text(job.request(1, "sbatch")) or None
    return Submitted(name=found.name, id=job.id, state=found.state, slurm_ids=found.slurm_ids, plan=plan, script=script)
