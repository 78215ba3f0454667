"""Plan a job that comes from another: a rerun, a fork, or both. The usual submit does not import this."""

import os
import re
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import fork_files, fork_folder, fork_point, planner, shared_outputs, stored_options
from computeai_hpc.jobs.planning.fork_point import ForkPoint
from computeai_hpc.jobs.planning.plan import FileCopy, JobRequest, Planned
from computeai_hpc.runtime.resuming import outlook
from computeai_hpc.spec import script_arguments
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Ancestry, Fork, Plan
from computeai_hpc.storage.workspace import forks
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Way

_LEARNING_RATE = r"(?i)(.*[_.])?(lr|learning_rate)"


class _ForkPlan(NamedTuple):
    fork: Fork
    copies: list[FileCopy]
    files: forks.ForkFiles
    record: bytes = b""  # This is start.json, unless that is among the copies.


def make_plan(site: Site, request: JobRequest) -> tuple[JobRequest, Planned]:
    """Return the request with what it takes over from the other job, and its plan."""
    rerun = request.rerun
    start = _keep_start(request)
    found = None
    if request.spec.from_ and not start:
        found = fork_point.find(site, request.spec.from_)
        request = request._replace(spec=_inherit_resuming(request.spec, found.task, rerun.unset if rerun else []))
        start = _plan_fork(found, request.spec)
    planned = planner.make_plan(site, request)
    plan = planned.plan
    ancestry = Ancestry()
    notes = list(plan.notes)
    copies: list[FileCopy] = []
    if rerun:
        shared_outputs.refuse(rerun.tasks, request, planned)
        ancestry = rerun.ancestry
        notes += rerun.notes
        copies += rerun.copies
    if found:
        _refuse_future_checkpoint(found, plan)
        shared_outputs.refuse([found.task], request, planned)
        notes += _note_way(found, request.spec) + _note_learning_rate(found, plan)
    if start:
        ancestry = replace(ancestry, fork=start.fork)
        notes += fork_folder.check(start.files, request, planned)
        copies += start.copies
        stamps = [copy.stamp for copy in start.copies if request.job.path / copy.target != request.job.start_record]
        size = sum(stamp[0] for stamp in stamps if stamp)
        notes.append(f"The job starts from its own copy of {start.fork.describe()}, which takes {format_size(size)}.")
        planned = planned._replace(start_record=start.record)
    return request, planned._replace(plan=replace(plan, ancestry=ancestry, notes=notes), copies=copies)


def _keep_start(request: JobRequest) -> _ForkPlan | None:
    """Return the start of a fork that is rerun. The job that it came from may have gone on since, or be gone."""
    rerun = request.rerun
    if not (rerun and rerun.keeps_start and request.spec.from_):
        return None
    records = rerun.tasks[0].records
    fork = records.first_plan.ancestry.fork
    job = records.folder
    record = forks.read_whole_start(job)
    if fork is None or record is None:
        fix = f"--from {request.spec.from_}, or --unset from"
        raise InputError(f"the checkpoint that {records.job.name} started from is gone", fix=fix)
    folder = job.start_record.parent
    return _ForkPlan(fork, fork_files.list_copies(folder, folder.relative_to(job.path)), record)


def _name_scripts(commands: list[list[str]]) -> set[str]:
    starts = [command[: script_arguments.find_arguments(command)] for command in commands if command]
    return {os.path.basename(start[-1]) for start in starts}


def _is_same_script(spec: JobSpec, task: TaskRecords) -> bool:
    """Return whether the new job runs a script of the same name, so that it likely resumes in the same way."""
    old = [list(map(os.fsdecode, task.submission.words)), *(role.command for role in task.submission.spec.roles or [])]
    new = [spec.command or [], *(role.command for role in spec.roles or [])]
    return not _name_scripts(old).isdisjoint(_name_scripts(new))


def _inherit_resuming(spec: JobSpec, task: TaskRecords, unset: list[str]) -> JobSpec:
    """Add what the first job was told about how its script resumes, except for the fields in `unset`."""
    if not _is_same_script(spec, task):
        return spec
    old = replace(stored_options.read(task), **dict.fromkeys(unset))
    return replace(
        spec,
        resume_args=spec.resume_args or old.resume_args,
        checkpoint_pattern=spec.checkpoint_pattern or old.checkpoint_pattern,
    )


def _plan_fork(found: ForkPoint, spec: JobSpec) -> _ForkPlan:
    task = found.task
    is_same_script = _is_same_script(spec, task)
    _check_way(found, spec, is_same_script)
    flags = found.forecast.flags if is_same_script else []
    record, copies = fork_files.describe(found, flags[0] if len(flags) == 1 else None)
    fork = Fork(
        job=task.name,
        id=f"{task.folder.id}/{task.index}",
        checkpoint=os.path.basename(found.point.path),
        epoch=found.checkpoint.listed_epoch if found.checkpoint else None,
        step=found.point.step,
        variables=sorted(outlook.list_variables(task, found.probe_log)) if is_same_script else [],
    )
    return _ForkPlan(fork, copies, record, msgspec.json.encode(record))


def _check_way(found: ForkPoint, spec: JobSpec, is_same_script: bool) -> None:
    """Refuse a fork that could only guess which model or option the checkpoint is for."""
    name = os.path.basename(found.point.path)
    if spec.resume_args:
        if found.point.epoch is None and re.search(r"\{(next_)?epoch\}", spec.resume_args):
            fix = f"--from {found.task.name}@EPOCH, or --resume-args with {{checkpoint}} alone"
            raise InputError(f"--resume-args needs an epoch, and {name} has none", fix=fix)
        return
    if not is_same_script:
        return
    fix = "--resume-args '--resume {checkpoint}', with the script's own option"
    has_several_fits = any(len(events.fits) > 1 for events in found.probe_log.attempts.values())
    if found.forecast.way is Way.SEVERAL_MODELS or has_several_fits:
        detail = f"It is not clear which of them should start from {name}."
        raise InputError(f"{found.task.name} trains several models, or in several stages", detail, fix)
    if found.forecast.way is Way.SEVERAL_OPTIONS:
        detail = f"It has {' and '.join(found.forecast.flags)}."
        raise InputError(f"it is not clear which of the script's options should get {name}", detail, fix)


def _refuse_future_checkpoint(found: ForkPoint, plan: Plan) -> None:
    """Refuse --after with --from the same job, which reads as its last checkpoint and would give today's."""
    task = found.task
    waits = not {task.folder.id, f"{task.folder.id}/{task.index}"}.isdisjoint(plan.after)
    if waits and not task.has_ended_well and not found.is_named:
        detail = f"--from takes the checkpoint at submit, and not once {task.name} has completed."
        raise InputError(
            f"{task.name} has yet to save its last checkpoint", detail, f"computeai wait {task.name} first"
        )


def _note_way(found: ForkPoint, spec: JobSpec) -> list[str]:
    if spec.resume_args or found.forecast.way is not Way.NO_OPTION or not _is_same_script(spec, found.task):
        return []
    return [
        f"In {found.task.name}, the script showed no way to load a checkpoint. Unless it has one by now, it will train "
        "from the start. --resume-args gives it the checkpoint's path."
    ]


def _note_learning_rate(found: ForkPoint, plan: Plan) -> list[str]:
    write = found.probe_log.writes.find(found.point.path)
    changed = set(script_arguments.list_values(plan.program.argv)) - set(script_arguments.list_values(found.task.argv))
    keys = [*(key for key, _ in changed), *map(script_arguments.as_key, plan.sweep.names if plan.sweep else [])]
    if not (write and "optimizer" in write.holds and any(re.fullmatch(_LEARNING_RATE, key) for key in keys)):
        return []
    return ["The checkpoint holds the old learning rate. The new one counts only if the script sets it after loading."]
