"""Send a recorded submission to its scheduler, part by part, and keep a receipt of what was taken."""

from collections.abc import Mapping, Sequence
from itertools import islice

import msgspec

from computeai_hpc.cluster.schedulers.base import SubmissionPart
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import ComputeAIError, InputError, UnreachableError
from computeai_hpc.jobs.planning import sweeps
from computeai_hpc.jobs.planning.plan import JobRequest, Planned, Sooner
from computeai_hpc.jobs.submission import head_start, job_files
from computeai_hpc.spec.arrays import Array
from computeai_hpc.spec.plan import Plan
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Receipt


class AttemptNumber(msgspec.Struct, frozen=True):
    """All that a resume reports of an earlier attempt of a user's own sbatch script."""

    number: int


class Submitted(msgspec.Struct, frozen=True, kw_only=True):
    """The result of a submit or a resume, with the fields that every report of a job has."""

    name: str
    id: str
    state: str = "PENDING"
    slurm_ids: list[str] = []
    # These are the attempts before a resume, each an AttemptStatus or an AttemptNumber. msgspec cannot decode a union
    # of untagged records, so a laptop gets them as dicts.
    attempts: Sequence[object] = []
    plan: Plan
    script: str | None
    said: str = ""  # What sbatch has printed beside the job's id, and other notes on the submit.
    # Only a dry run has the rest. They are as in Forecast.
    expected_start: int | None = None
    sooner: list[Sooner] = []
    maybe_sooner: Sooner | None = None
    start_note: str = ""

    @property
    def has_queue(self) -> bool:
        """Return whether the job goes to a scheduler with a queue."""
        return make_scheduler(self.plan.scheduler).has_queue


class PartlySubmittedError(ComputeAIError):
    """Some parts of a sweep are with Slurm, and the others are not."""


# After these errors the scheduler has some or all of the submission, or may have, so its files must stay.
MAY_BE_SUBMITTED = (commands.NoAnswer, PartlySubmittedError)


def preview(site: Site, request: JobRequest, planned: Planned, job_id: str) -> Submitted:
    """Return the result of a dry run, with the start that Slurm expects."""
    from computeai_hpc.jobs.planning import sooner

    forecast = sooner.forecast_dry_run(site, request, planned.plan)
    return Submitted(
        name=planned.plan.name,
        id=job_id,
        plan=planned.plan,
        script=planned.script,
        expected_start=forecast.expected_start,
        sooner=forecast.sooner,
        maybe_sooner=forecast.untimed,
        start_note=forecast.note,
    )


def send(site: Site, job: JobFolder, number: int, planned: Planned, environ: Mapping[str, str]) -> Submitted:
    """Send the job's request of this number to its scheduler. `environ` has the job's variables."""
    plan = planned.plan
    job.marker(number).touch()
    if plan.after:
        from computeai_hpc.jobs.planning import after

        after.enrol(job, plan.after)
    site = site.on(plan.cluster)
    # The sbatch file names the cluster, and a variable would override it.
    job_environ = commands.on_cluster(commands.without_slurm_variables(environ), None)
    receipt = Receipt(slurm_ids=[], processes=[])
    notes = []
    whole_time = head_start.choose_flags(site, planned) if plan.allocation.min_seconds else {}
    for index in range(plan.array.parts if plan.array else 1):
        flags = _flags_of_next_part(planned, receipt.slurm_ids) | whole_time
        part = SubmissionPart(job, plan.name, number, index, planned.supervisor, flags, job_environ)
        try:
            message = _send_part(site, plan, part, receipt)
        except (ComputeAIError, OSError) as error:
            job_files.write_receipt(job, number, msgspec.structs.replace(receipt, given_up=True))
            if plan.array and receipt.slurm_ids:
                raise _make_partial_error(plan.name, plan.array, receipt.slurm_ids, error) from None
            raise
        # Only the last part's notes are kept, since the parts are alike and each receipt replaces the one before.
        notes = [message, job_files.write_receipt(job, number, receipt)]
    if whole_time:
        notes.append(head_start.end(site, job, plan, receipt.slurm_ids[0]))
    said = "\n".join(filter(None, notes))
    return Submitted(
        name=plan.name, id=job.id, slurm_ids=receipt.slurm_ids, plan=plan, script=planned.script, said=said
    )


def _flags_of_next_part(planned: Planned, earlier_ids: list[str]) -> dict[str, str]:
    """Return the flags by which the next array of a sweep differs from the first, whose flags are in the file."""
    array = planned.plan.array
    if not array or not earlier_ids:
        return {}
    flags = sweeps.flags_of_part(array, len(earlier_ids), earlier_ids)
    if "dependency" in flags and planned.dependency:
        # The flag replaces the file's --dependency, so it must repeat that.
        flags["dependency"] = f"{planned.dependency},{flags['dependency']}"
    return flags


def _send_part(site: Site, plan: Plan, part: SubmissionPart, receipt: Receipt) -> str:
    try:
        return make_scheduler(plan.scheduler).submit(site, part, receipt)
    except commands.SlurmRefusal as refusal:
        if plan.array and part.number == 0 and "limit" in refusal.detail.lower():
            # This raises a clearer error if the sweep is past the limit on submitted jobs.
            sweeps.check_room(site, plan.allocation, plan.array.all_turns, plan.array.elements, refused=True)
        detail = "\n".join([refusal.detail, *plan.notes])
        raise InputError("Slurm refused the job", detail, "--dry-run shows what was asked for") from None


def _make_partial_error(name: str, array: Array, slurm_ids: list[str], error: Exception) -> PartlySubmittedError:
    elements_per_part = array.part_size or 0
    count = len(slurm_ids) * elements_per_part * array.pack
    taken = TaskSet.from_numbers(islice(array.tasks, count))
    rest = TaskSet.from_numbers(islice(array.tasks, count, None))
    cause = f"{error.title}\n{error.detail}" if isinstance(error, ComputeAIError) else str(error)
    partial_error = PartlySubmittedError(
        f"only {count:,} of the {len(array.tasks):,} tasks of {name} were submitted",
        f"Submitted: tasks {taken}, as Slurm job {', '.join(slurm_ids)}.\nNot submitted: tasks {rest}.\n{cause}",
        f"computeai resume {name}, which submits the rest",
    )
    if isinstance(error, UnreachableError):
        partial_error.exit_status = error.exit_status
    return partial_error
