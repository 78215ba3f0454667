"""Submit a new job with the options of an earlier one, and some changes."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.planning import environment, plan, rerun_options
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.submission import naming, submit
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.jobs.submission.job_files import NameInUseError
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Ancestry
from computeai_hpc.storage.snapshots import frozen_code
from computeai_hpc.storage.workspace import whole_job
from computeai_hpc.storage.workspace.history import TaskRecords

_MOST_VARIABLES = 8


class RerunChoices(NamedTuple):
    """What `rerun` is told beside the options of a job."""

    same_code: bool
    replace_args: bool
    unset: list[str]  # The new job goes without these options.


def rerun(site: Site, ref: JobRef, changes: JobSpec, job_id: str, choices: RerunChoices, dry_run: bool) -> Submitted:
    """Submit the job or task again as a new job. `changes.command` holds the arguments to change."""
    tasks = list(ref.task_records())
    task = whole_job.find_common(tasks)
    name = task.job.name if ref.task is None else task.name
    _check_kind(task, name)
    _check_code(task, name, changes, choices.same_code)
    spec, notes = rerun_options.recall(site, task, is_one_task=ref.task is not None, changes=changes)
    notes += whole_job.note_changed_tasks(tasks, task)
    columns = task.plan.sweep.columns if task.plan.sweep and spec.sweep_file and not changes.sweep_file else []
    spec = rerun_options.change(spec, changes, choices.unset, choices.replace_args, columns)
    earlier = plan.Repeated(
        ancestry=Ancestry(rerun_of=name, first_name=task.records.model_name, task_of=_find_place(task, ref, changes)),
        tasks=tasks,
        notes=[*notes, *_note_variables(site, task), *environment.notes_on_secrets(task.job, site.environ)],
        keeps_start=changes.from_ is None,
        unset=list(map(rerun_options.find_field, choices.unset)),
    )
    if choices.same_code:
        earlier = _with_same_code(earlier, task, changes)

    def submit_as(new_name: str) -> Submitted:
        named = replace(spec, name=new_name)
        folder = Path(task.job.folder)
        return submit.submit(site, named, folder, job_id, dry_run, kept_environ=task.job.environ, rerun=earlier)

    if changes.name is not None:
        return submit_as(changes.name)
    while True:
        with suppress(NameInUseError):  # Another submit has taken the name just now.
            return submit_as(naming.find_next_name(_find_stem(task), site.workspace))


def _find_place(task: TaskRecords, ref: JobRef, changes: JobSpec) -> tuple[int, int] | None:
    """Return the number of the task that the new job repeats, and the size of its sweep. Scripts read both."""
    if changes.sweep or changes.sweep_file or changes.array:
        return None
    inherited = task.records.first_plan.ancestry.task_of
    if inherited or ref.task is None:
        return inherited
    return task.index, len(task.records.tasks)


def _find_stem(task: TaskRecords) -> str:
    """Return the job's name without the number that a rerun has given it."""
    if task.records.first_plan.ancestry.rerun_of:
        return re.sub(r"-\d+$", "", task.job.name)
    return task.job.name


def _check_kind(task: TaskRecords, name: str) -> None:
    """Refuse the jobs that `computeai run` did not make."""
    kind = task.plan.kind
    title = f"{name} cannot be rerun"
    if kind.is_service:
        raise InputError(title, f"It is a {kind.name}'s job.", kind.start_command or "")
    if kind.runs_user_script:
        detail = "It runs your own sbatch script, which chooses its own options and folders."
        raise InputError(title, detail, "computeai-sbatch with that script")
    if task.plan.program.calls_function:
        detail = "It calls a function for the Executor, and its result belongs to the program that submitted it."
        raise InputError(title, detail, "submit the function again from that program")
    if Path(task.job.folder).name == task.folder.recipe.name:
        detail = "It is a fine-tune, an evaluation or an inference, whose rows and settings were checked for that job."
        raise InputError(title, detail, "computeai finetune, eval or infer")


def _check_code(task: TaskRecords, name: str, changes: JobSpec, same_code: bool) -> None:
    """Refuse a rerun whose code cannot be had."""
    snapshot = task.plan.code.snapshot
    if not same_code:
        if not os.path.isdir(task.job.folder):
            fix = "--same-code" if snapshot else "put that folder back"
            raise InputError(f"{task.job.folder}, from which {name} was submitted, is gone", fix=fix)
        return
    fix = "leave out --same-code"
    if not snapshot:
        raise InputError(f"{name} has no frozen code", "It ran in place.", fix)
    if changes.link or changes.in_place:
        raise InputError("--link and --in-place change how the code is frozen", fix=fix)
    if not frozen_code.archive(task.folder, snapshot).exists():
        raise ComputeAIError(f"the frozen code of {name} is gone", "Scratch may have been purged.", fix)
    removed = [str(pin) for pin in task.plan.inputs.code if not os.path.exists(pin.path)]
    if removed:
        raise InputError(f"the shared code {', '.join(removed)} of {name} has been removed", fix=fix)


def _with_same_code(earlier: plan.Repeated, task: TaskRecords, changes: JobSpec) -> plan.Repeated:
    code = task.plan.code
    archive = frozen_code.archive(task.folder, code.snapshot or "")
    # The archive is copied, since a link would be as near to its purge as the first job is.
    copies = [plan.FileCopy(archive, archive.relative_to(task.folder.path))]
    frozen_by = min(number for number, submission in task.submissions.items() if submission.plan.code == code)
    diff = task.folder.request(frozen_by, "diff")
    if files.exists(diff):
        copies.append(plan.FileCopy(diff, task.folder.request(1, "diff").relative_to(task.folder.path)))
    containers = [] if changes.image else task.plan.containers
    return earlier._replace(code=code, shared_code=task.plan.inputs.code, containers=containers, copies=copies)


def _note_variables(site: Site, task: TaskRecords) -> list[str]:
    """Return a note on the variables of this shell that the new job does not get."""
    now, _ = environment.to_store(environment.for_job(site.environ))
    differing = [name for name, value in sorted(task.job.environ.items()) if now.get(name, value) != value]
    names = [name for name in differing if not environment.is_of_the_terminal(name)]
    if not names:
        return []
    listed = ", ".join(names[:_MOST_VARIABLES])
    if len(names) > _MOST_VARIABLES:
        listed += f" and {len(names) - _MOST_VARIABLES} more"
    return [f"These variables are as {task.job.name} had them, and not as in this shell: {listed}. --env changes one."]
