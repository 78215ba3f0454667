"""Change the request of a job that waits, in Slurm and in its records, so that it keeps its place in the queue."""

import os
import shlex
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from computeai_hpc.cluster.queue_cache import snapshot_queue
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm import commands, updating
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.units import format_duration
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.planning import earlier_runs, revision, sooner
from computeai_hpc.jobs.planning.plan import read_settings
from computeai_hpc.jobs.status import job_state, reports
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.reports import JobStatus
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.jobs.submission import update_files
from computeai_hpc.jobs.submission.update_files import Rewrite
from computeai_hpc.spec.command_line import spell
from computeai_hpc.spec.job import JobSpec, flag, given_fields, overlay
from computeai_hpc.spec.plan import Cost, Plan, Recovery
from computeai_hpc.storage.workspace.history import TaskRecords, find_latest


class Updated(JobStatus, frozen=True, kw_only=True):
    """A job's status after an update. `resources` is what its waiting tasks now ask for."""

    changed_tasks: int
    running_tasks: int  # These have started, and keep their request.
    recovery: Recovery
    cost: Cost | None
    notes: list[str]


class _Group(NamedTuple):
    """Waiting Slurm jobs that one scontrol can change: a job, or those elements of an array that have one plan."""

    plan: Plan
    tasks: dict[str, list[int]]  # Each Slurm id has the tasks that it runs.


def update(site: Site, ref: JobRef, changes: JobSpec) -> Updated:
    """Lay the changes over the options of the job's waiting tasks. After an InputError, nothing has changed."""
    first = next(ref.task_records())
    site = site.on(first.plan.cluster)
    _check_request(site, ref, first, changes)
    found = job_state.read_task_states(ref, snapshot_queue(site, first.plan.scheduler, first.plan.cluster))
    by_submission = defaultdict[int, list[TaskRecords]](list)
    for task in _choose_waiting(found, changes):
        by_submission[task.number].append(task)
    rewrites = [(_revise(site, tasks, changes), _group(tasks)) for tasks in by_submission.values()]
    # If a later step fails, the earlier ones are undone.
    with ExitStack() as undo:
        applied = [(planned, _apply(site, planned, groups, changes, undo)) for planned, groups in rewrites]
        changed = sum(len(tasks) for _, tasks in applied)
        if not changed:
            raise InputError(f"{first.job.name} has just started, so it was not changed", fix=_restart(first, changes))
        for planned, tasks in applied:
            update_files.write(planned, tasks, is_unconfirmed=False)
        undo.pop_all()
    plan = rewrites[-1][0].plan
    status = replace(reports.report_job(site, ref, fresh=True, brief=True), resources=plan.allocation)
    live = sum(now.is_live for _, now in found)
    return Updated(
        **msgspec.structs.asdict(status),
        changed_tasks=changed,
        running_tasks=max(0, live - changed),
        recovery=plan.recovery,
        cost=plan.cost,
        notes=plan.notes,
    )


def find_obstacle(site: Site, task: TaskRecords) -> str | None:
    """Return why no update of this job can work, in a sentence."""
    if not make_scheduler(task.plan.scheduler).has_queue:
        return "It runs as local processes, which wait in no queue."
    policy = read_settings(site, Path(task.job.folder), site.environ).policy
    if "update" in policy.disabled:
        return f"Updates are turned off by {policy.disabled['update']}."
    if not update_files.can_be_read_by_job(site.workspace, task):
        return "It runs an earlier version of computeai, which would not follow the change."
    return None


def _restart(task: TaskRecords, changes: JobSpec) -> str:
    name = task.job.name
    return f"computeai cancel {name} && computeai resume {name} {shlex.join(spell(changes))}"


def _check_request(site: Site, ref: JobRef, task: TaskRecords, changes: JobSpec) -> None:
    name = task.job.name
    kind = task.plan.kind
    if not given_fields(changes):
        raise InputError("no option says what to change", fix=f"computeai update {name} --time 2h")
    if kind.is_service:
        raise InputError(f"{name} is a {kind.name}'s job", fix=kind.start_command or "")
    if kind.runs_user_script:
        fix = f"scontrol update JobId={next(reversed(task.slurm_ids), 'ID')} TimeLimit=2:00:00"
        raise InputError(f"{name} runs your own sbatch script, whose request computeai does not plan", fix=fix)
    if obstacle := find_obstacle(site, task):
        raise InputError(f"{name} cannot be changed in place", obstacle, _restart(task, changes))
    if ref.task is not None:
        fix = f"computeai update {name} {shlex.join(spell(changes))}"
        raise InputError(f"{task.name} is one task of a sweep", "A sweep's waiting tasks change together.", fix)


def _choose_waiting(found: list[tuple[TaskRecords, TaskState]], changes: JobSpec) -> list[TaskRecords]:
    """Return the tasks whose Slurm job waits, or refuse a job that has none."""
    waiting = [task for task, now in found if now.is_live and now.entry and now.entry.state == "PENDING"]
    if waiting:
        return waiting
    task = found[0][0]
    name = task.job.name
    states = job_state.count_states(now for _, now in found)
    if JobState.RUNNING in states:
        raise InputError(f"{name} is running", "Only a waiting job can be changed.", _restart(task, changes))
    if JobState.PENDING in states:
        raise InputError(f"{name} is just starting, or on its way back to the queue", fix="again in a moment")
    raise InputError(f"{name} has ended", fix=f"computeai resume {name} {shlex.join(spell(changes))}")


def _revise(site: Site, tasks: list[TaskRecords], changes: JobSpec) -> Rewrite:
    """Plan the waiting tasks of one submission again, and refuse whatever a submit would."""
    task = find_latest(tasks)
    newest = task.records.submissions[task.number]
    reviser = revision.Reviser(site, revision.recall_request(site, task), task.plan, changes)
    plan = reviser.revise()
    for earlier in {id(task.plan): task.plan for task in tasks}.values():
        if fixed := revision.find_fixed_flag(earlier, plan):
            detail = f"That would change sbatch's --{fixed}, which needs a new Slurm job and a new place in the queue."
            raise InputError(f"{task.job.name} cannot be changed in place", detail, _restart(task, changes))
    if plan.allocation.min_seconds:
        plan = replace(plan, notes=[*plan.notes, *earlier_runs.warn_of_starting_over(site.workspace, plan)])
    for each in tasks:
        _check_time_left(each, plan.recovery)
    _ask_slurm_to_check(site, plan)
    script = reviser.render(plan, newest.toolkit or "")
    spec = overlay(task.submission.spec, changes)
    return Rewrite(task.folder, task.number, newest, time.time(), spec, plan, os.fsencode(script))


def _check_time_left(task: TaskRecords, recovery: Recovery) -> None:
    used = sum(attempt.seconds for attempt in task.list_attempts(task.number))
    if used and recovery.total_seconds and recovery.total_seconds - used <= recovery.save_seconds + 1:
        total = format_duration(recovery.total_seconds)
        detail = f"It has run for {format_duration(used)}, and its attempts could use {total} in all."
        fix = f"add --total-time {format_duration(task.plan.recovery.total_seconds or 2 * used)}"
        raise InputError(f"{task.name} would have no time left", detail, fix)


def _ask_slurm_to_check(site: Site, plan: Plan) -> None:
    """Put the request to sbatch, because scontrol takes one that no node can meet, and the job then waits for ever."""
    try:
        commands.test_submit(sooner.make_test_script(plan), [], site.environ)
    except commands.SlurmRefusal as refusal:
        # The job is submitted already, so a limit on the number of jobs does not concern it.
        if "SubmitJob" not in refusal.detail:
            # A new job would be refused just the same, so cancelling this one is no way out.
            title = f"Slurm would not take such a request, so {plan.name} is as it was"
            raise InputError(title, sooner.find_reason(refusal), "other options") from None


def _explain_refusal(plan: Plan, fields: updating.Fields, complaint: str) -> InputError:
    if "TimeLimit" in fields and "permission denied" in complaint:
        complaint += "\nA job's owner can raise its time limit only as far as its first partition allows."
    fix = f"other options, or computeai cancel {plan.name} and then computeai resume {plan.name} with these"
    return InputError(f"Slurm refused the change, so {plan.name} is as it was", complaint, fix)


def _group(tasks: list[TaskRecords]) -> list[_Group]:
    groups: dict[tuple[str, int], _Group] = {}
    for task in tasks:
        slurm_id = task.list_slurm_ids(task.number)[-1]
        group = groups.setdefault((slurm_id.partition("_")[0], id(task.plan)), _Group(task.plan, {}))
        array = task.plan.array
        group.tasks[slurm_id] = array.tasks_at(*array.place(task.index)) if array else [task.index]
    return list(groups.values())


def _apply(site: Site, planned: Rewrite, groups: list[_Group], changes: JobSpec, undo: ExitStack) -> set[int]:
    """Change one submission, and return the tasks that were changed."""
    wanted = {task for group in groups for tasks in group.tasks.values() for task in tasks}
    # The records come first, because the job may start at any moment. It then waits until they are confirmed.
    update_files.claim(planned)
    undo.callback(update_files.restore, planned)
    update_files.write(planned, wanted, is_unconfirmed=True)
    changed = set(wanted)
    for group in groups:
        for slurm_id in _change_in_slurm(site, group, planned.plan, changes, undo):
            changed -= set(group.tasks.get(slurm_id, ()))
    return changed


def _change_in_slurm(site: Site, group: _Group, plan: Plan, changes: JobSpec, undo: ExitStack) -> list[str]:
    """Change each component of the group's jobs, and return the ids of those that have started meanwhile."""
    old_parts = updating.split_components(group.plan.directives)
    new_parts = updating.split_components(plan.directives)
    # These are sent even if the records have them, since an earlier update may have been killed before its scontrol.
    named = [flag(name).removeprefix("--") for name in given_fields(changes)]
    for position, (old, new) in enumerate(zip(old_parts, new_parts, strict=True)):
        suffix = f"+{position}" if len(new_parts) > 1 else ""
        slurm_ids = [slurm_id + suffix for slurm_id in group.tasks]
        fields = updating.make_fields(old, new, named)
        try:
            present = updating.read_fields(slurm_ids[0], site.environ)
            undo.callback(_put_back, site, slurm_ids, present, fields)
            started = updating.change(slurm_ids, present, fields, site.environ)
        except commands.SlurmRefusal as refusal:
            raise _explain_refusal(plan, fields, refusal.detail) from None
        if started:
            return [slurm_id.removesuffix(suffix) for slurm_id in started]
    return []


def _put_back(site: Site, slurm_ids: list[str], present: updating.Fields, fields: updating.Fields) -> None:
    """Undo a change in Slurm, which keeps the fields that it took before the one that it refused."""
    undoing = updating.choose_undoing(present, fields)
    try:
        updating.change(slurm_ids, present, undoing, site.environ)
    except ComputeAIError as error:
        words = shlex.join(f"{name}={value}" for name, value in undoing.items())
        detail = f"Slurm may have some of the change, and computeai's records have none. {error.detail or error.title}"
        fix = f"the same update again, or scontrol update JobId={slurm_ids[0]} {words}"
        raise type(error)("the change failed, and could not be undone", detail.strip(), fix) from None
