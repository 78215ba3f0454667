"""Continue a job, or those tasks of a sweep that have ended without completing."""

import os
from pathlib import Path

import msgspec

from computeai_hpc.cluster.queue_cache import Queue, snapshot_queue
from computeai_hpc.cluster.schedulers.factory import group_by_scheduler, make_scheduler
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.planning import environment, plan, planner, revision, services, stored_options
from computeai_hpc.jobs.status import job_state, reports
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.submission import dispatch, job_files
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.runtime.supervisor import prerequisites
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.spec.plan import Plan
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.snapshots import frozen_code
from computeai_hpc.storage.workspace.history import TaskRecords, find_latest
from computeai_hpc.storage.workspace.records import Cause


def resume(
    site: Site,
    ref: JobRef,
    changes: JobSpec,
    fresh_code: bool,
    only_failed: bool,
    dry_run: bool,
    service: plan.Service | None = None,
    only_stopped: bool = False,
) -> Submitted:
    """Submit the job's ended tasks again, as a new request. `changes.command` holds arguments to add."""
    first_plan = next(ref.task_records()).plan
    site = site.on(first_plan.cluster)
    _refuse_other_cluster(site, first_plan, changes)
    queue = snapshot_queue(site, first_plan.scheduler, first_plan.cluster)
    asked_for = {JobState.FAILED: only_failed, JobState.STOPPED: only_stopped}
    only = [state for state, is_asked_for in asked_for.items() if is_asked_for]
    tasks = _choose_tasks(ref, queue, only, is_service=service is not None)
    # The new request builds on the latest one among these tasks.
    latest = find_latest(tasks)
    kind = latest.plan.kind
    if kind.is_service and not service:
        raise InputError(f"{latest.name} is a {kind.name}'s job", fix=kind.start_command or "")
    if changes.from_:
        fix = f"computeai rerun {latest.name} --from {changes.from_}"
        raise InputError("a resumed job goes on from its own checkpoint", fix=fix)
    environment.refuse_our_names(changes)
    _check_code(latest, changes, fresh_code)
    indexes = TaskSet.from_numbers(task.index for task in tasks)
    conditions = _list_conditions(tasks, queue)
    if kind.runs_user_script:
        from computeai_hpc.jobs.submission import user_script

        return user_script.resume(site, latest, indexes, changes, conditions, fresh_code, dry_run)

    spec = _build_spec(site, latest, _add_search_changes(latest, changes, only_stopped))
    environ = environment.for_job(site.environ) | latest.job.environ
    earlier = _describe_earlier(site, latest, indexes, conditions, changes, fresh_code)
    number = max(latest.records.requests) + 1
    if service:  # A service starts again from the package as it is now, whichever release submitted it.
        spec = msgspec.structs.replace(spec, command=services.make_command(site, service))
    request = plan.JobRequest(spec, Path(latest.job.folder), ref.job, environ, number, earlier, service, dry_run)
    planned = planner.make_plan(site, request)
    if dry_run:
        return dispatch.preview(site, request, planned, ref.id)

    site.create_workspace()
    for scheduler, its_tasks in group_by_scheduler(tasks):
        scheduler.wait_before_resume(its_tasks)
    job_files.add_request(ref.job, number, spec, planned)
    try:
        submitted = dispatch.send(site, ref.job, number, planned, environ)
    except dispatch.MAY_BE_SUBMITTED:
        raise
    except (ComputeAIError, OSError):
        job_files.withdraw_request(ref.job, number)
        raise
    return _add_past(site, ref, latest, submitted, is_one_task=len(tasks) == 1)


def _refuse_other_cluster(site: Site, earlier: Plan, changes: JobSpec) -> None:
    if changes.clusters and changes.clusters.lower() != site.cluster().name:
        detail = f"The job is on {site.cluster().name}, and its records go by that cluster's job ids."
        raise InputError(f"{earlier.name} cannot move to another cluster", detail, "a new run with --clusters")


def _choose_tasks(ref: JobRef, queue: Queue, only: list[JobState], is_service: bool) -> list[TaskRecords]:
    """Return the tasks to resume. One task may be resumed from any ending, but a sweep keeps what it has completed."""
    found = job_state.read_task_states(ref, queue)
    first_task, first_state = found[0]
    if ref.task is None and first_task.records.sweep:
        name = first_task.job.name
        wanted = [JobState.FAILED, JobState.CANCELLED, JobState.UNKNOWN]
    else:
        name = first_task.name
        wanted = [first_state.state]
        if first_state.is_live:
            detail = "Only an ended job can be resumed."
            raise InputError(f"{name} is still {first_state.state}", detail, f"computeai wait {name}")
    wanted = [*only] or wanted
    if is_service:
        wanted.append(JobState.COMPLETED)
    # A task that the budget has stopped was not judged, so it is as unfinished as a cancelled one.
    tasks = [task for task, now in found if now.state in wanted or (now.cause is Cause.BUDGET and not only)]
    if not tasks:
        raise _make_nothing_to_resume_error(name, only, [now.state for _, now in found])
    return tasks


def _make_nothing_to_resume_error(name: str, only: list[JobState], states: list[JobState]) -> InputError:
    if only:
        return InputError(f"nothing in {name} has {' or '.join(only).lower()}", fix=f"computeai status {name}")
    if JobState.STOPPED in states:
        title = f"the only unfinished tasks of {name} were stopped early"
        return InputError(title, fix=f"computeai resume {name} --stopped, or computeai resume {name}/N for one")
    return InputError(f"nothing in {name} has ended without completing", fix=f"computeai status {name}")


def _check_code(task: TaskRecords, changes: JobSpec, fresh_code: bool) -> None:
    """Refuse to resume a task whose code cannot be had."""
    if not fresh_code:
        _check_frozen_code(task, changes)
    folder = Path(task.job.folder)
    needs_folder = fresh_code or not task.plan.code.snapshot
    if needs_folder and not folder.is_dir():
        raise InputError(f"{folder}, from which {task.name} was submitted, is gone", fix="put that folder back")


def _check_frozen_code(task: TaskRecords, changes: JobSpec) -> None:
    if changes.link or changes.in_place is not None:
        raise InputError("--link and --in-place change how the code is frozen", fix="add --fresh-code")
    snapshot = task.plan.code.snapshot
    if snapshot and not frozen_code.archive(task.folder, snapshot).exists():
        raise ComputeAIError(f"the frozen code of {task.name} is gone", "Scratch may have been purged.", "--fresh-code")
    removed = [str(pin) for pin in task.plan.inputs.code if not os.path.exists(pin.path)]
    if removed:
        raise InputError(f"the shared code {', '.join(removed)} of {task.name} has been removed", fix="--fresh-code")


def _list_conditions(tasks: list[TaskRecords], queue: Queue) -> list[str]:
    """Return the dependencies on whatever the job's earlier submissions still have with a scheduler."""
    names = {submission.plan.scheduler for submission in tasks[0].records.submissions.values()}
    conditions = []
    for name in names:
        conditions += make_scheduler(name).list_resume_conditions(tasks, queue)
    return conditions


def _add_search_changes(task: TaskRecords, changes: JobSpec, only_stopped: bool) -> JobSpec:
    """Add the whole sweep's latest budget to the changes, and with --stopped let the tasks run to their end."""
    submissions = task.records.submissions
    implied = JobSpec(budget=submissions[max(submissions)].spec.budget, stop_early=False if only_stopped else None)
    return overlay(implied, changes)


def _build_spec(site: Site, task: TaskRecords, changes: JobSpec) -> JobSpec:
    """Return the task's last options with the changes laid over them, and with its inputs pinned as they were."""
    stored = stored_options.read(task)
    spec = overlay(stored, changes)
    inputs = task.plan.inputs
    datasets = [*map(str, inputs.datasets), *(changes.data or [])]
    models = changes.model or list(map(str, inputs.models))
    spec = msgspec.structs.replace(
        spec,
        name=task.job.name,
        command=[*(stored.command or []), *(changes.command or [])],
        data=datasets or None,
        model=models or None,
    )
    spec = revision.keep_account(site, spec, task.plan)
    if not changes.after:
        spec = msgspec.structs.replace(spec, after=_list_open_prerequisites(task))
    return spec


def _list_open_prerequisites(task: TaskRecords) -> list[str] | None:
    """Return what the task has yet to come after. They go by id, since a name may be another job's by now."""
    if files.exists(task.folder.request(task.number, "cleared")):
        return None
    return prerequisites.remaining(task) or None


def _describe_earlier(
    site: Site, task: TaskRecords, indexes: TaskSet, conditions: list[str], changes: JobSpec, fresh_code: bool
) -> plan.Earlier:
    """Return what the new plan takes over from the task's last one."""
    code = None if fresh_code else task.plan.code
    shared_code = None if fresh_code else task.plan.inputs.code
    containers = [] if changes.image else task.plan.containers
    notes = environment.notes_on_secrets(task.job, site.environ)
    return plan.Earlier(code, task.records.sweep, indexes, conditions, shared_code, containers, notes)


def _add_past(site: Site, ref: JobRef, task: TaskRecords, submitted: Submitted, is_one_task: bool) -> Submitted:
    """Add the earlier Slurm ids to the result, and for a single task its earlier attempts."""
    attempts = []
    if is_one_task:
        attempts = reports.report_job(site, ref).attempts[: len(task.attempts)]
    earlier_ids = task.records.slurm_ids if task.records.sweep else task.slurm_ids
    return msgspec.structs.replace(
        submitted,
        name=task.job.name if ref.task is None else task.name,
        id=ref.id,
        slurm_ids=[*earlier_ids, *submitted.slurm_ids],
        attempts=attempts,
    )
