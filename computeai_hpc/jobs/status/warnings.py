"""The warnings of `status`, `why` and `--wait`: what may be wrong with a job, even one that has completed."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.common import files
from computeai_hpc.common.units import format_duration
from computeai_hpc.jobs.status import idle_gpus, restarts, search
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.snapshots import project_scan
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import (
    Catalogued,
    Cause,
    PackagesChanged,
    ProjectChanges,
    Rendezvous,
    Silent,
    StartedOver,
    Unjudged,
)

_MOST_NAMES = 8
_MOST_DAMAGED_RECORDS = 5
_MISSING_FILE_LINE = r"(?im)^.*(?:no such file|not found|not exist).*$"


def on_task(task: TaskRecords, state: TaskState) -> list[str]:
    """Return the warnings about a plain job, or about one task of a sweep."""
    return [*_list_own_warnings(task, state), *search.warn_of_tasks([task])]


def _list_own_warnings(task: TaskRecords, state: TaskState) -> list[str]:
    warnings = list(_warn_of_silence(task, state.state))
    warnings += idle_gpus.warn_of_task(task, state)
    if not task.plan.kind.is_service:
        warnings += _warn_of_diverged_loss(task)
        warnings += _warn_of_unused_keep_best(task)
        warnings += _warn_of_changed_packages(task)
        warnings += _warn_of_changed_project(task)
        warnings += _warn_of_missed_paths(task)
        warnings += _warn_of_independent_ranks(task)
        warnings += restarts.list_warnings(task)
    warnings += _warn_of_failed_writes(task)
    warnings += _warn_of_unrecorded_ending(task, state)
    return warnings


def on_sweep(tasks: list[tuple[TaskRecords, TaskState]]) -> list[str]:
    """Return the warnings of the first task that has any, and name the tasks whose loss is NaN or whose GPUs idle."""
    example = tasks[0][0]
    warnings = []
    for task, state in tasks:
        if task.attempts and (own := _list_own_warnings(task, state)):
            example = task
            warnings = [f"{task.name}: {warning}" for warning in own]
            break
    diverged = [task.index for task, _ in tasks if task is not example and task.loss.not_finite]
    if diverged:
        numbers = str(TaskSet.from_numbers(diverged))
        warnings.append(f"The loss is NaN or infinite in these tasks: {numbers[:200]}.")
    warnings += idle_gpus.warn_of_sweep(tasks)
    warnings += search.warn_of_tasks([task for task, _ in tasks])
    return warnings + on_damage(example.records)


def on_damage(records: JobRecords) -> list[str]:
    """Return warnings about the records that have been found damaged so far."""
    paths = sorted(records.damaged)[:_MOST_DAMAGED_RECORDS]
    return [f"The record {path} is damaged, so this report may be incomplete." for path in paths]


def on_model(job: JobFolder, name: str) -> tuple[str | None, list[str]]:
    """Return the version that the job's model has in the registry, and the warnings about the model."""
    try:
        record = files.read(job.catalogued, Catalogued) or Catalogued()
    except files.DamagedRecordError as error:
        return None, [f"Its model is not known, since {error.title}. `computeai models list` may have it."]
    if record.problem:
        return None, [f"Its model is not in the registry yet: {record.problem}. `computeai models list` tries again."]
    if record.refusal:
        return None, [f"No model was put in the registry: {record.refusal}"]
    if record.in_place:
        warning = (
            f"Its model {record.model} was not copied, since that would pass model_copy_max. The model will be lost "
            f"when the job's files are deleted. `computeai models add {name}` copies it."
        )
        return record.model, [warning]
    return record.model, []


def depend_on_other_files(task: TaskRecords, cause: Cause | None) -> bool:
    """Return whether an ended task's warnings may change while its records stay as they are."""
    if _may_have_met_full_disk(task, cause) or find_missed_paths(task):
        return True
    return any(isinstance(attempt.verdict, StartedOver) and attempt.verdict.kept_in for attempt in task.attempts)


def _join_some(names: list[str]) -> str:
    text = ", ".join(names[:_MOST_NAMES])
    return f"{text} and others" if len(names) > _MOST_NAMES else text


def _warn_of_silence(task: TaskRecords, state: JobState) -> Iterator[str]:
    attempt = task.last
    if attempt is None or attempt.ended or state is not JobState.RUNNING:
        return
    silent = attempt.last(Silent)
    if silent is None or not silent.look:
        return
    seconds = max(attempt.seconds - silent.since, 60)
    text = f"It has been silent for {format_duration(seconds)} or more, and may hang."
    if silent.longest_pause:
        text += f" Its longest pause until then was {format_duration(max(silent.longest_pause, 1))}."
    if silent.memory_kill_on:
        text += f" As it fell silent, a process on {silent.memory_kill_on} was killed for lack of memory."
    yield f"{text} See: computeai why {task.name}"


def _warn_of_diverged_loss(task: TaskRecords) -> Iterator[str]:
    loss = task.loss
    if loss.not_finite is None:
        return
    places = []
    if loss.epoch is not None:
        places.append(f"epoch {loss.epoch}")
    if loss.step is not None:
        places.append(f"step {loss.step}")
    since = f" since {', '.join(places)}" if places else ""
    yield f"Its {loss.not_finite} has been NaN or infinite{since}. See: computeai metrics {task.name}"


def _warn_of_unused_keep_best(task: TaskRecords) -> Iterator[str]:
    unjudged = task.last.last(Unjudged) if task.last else None
    if unjudged is None:
        return
    metric = task.plan.checkpoints.keep_best
    others = _join_some(unjudged.metrics) or "none"
    yield f"--keep-best has deleted nothing, since no checkpoint has a known {metric}. Its metrics are: {others}."


def _warn_of_changed_packages(task: TaskRecords) -> Iterator[str]:
    for attempt in reversed(task.attempts):
        if changed := attempt.last(PackagesChanged):
            since = f"attempt {changed.since_attempt}" if changed.since_attempt else "the submit"
            changes = _join_some(changed.changes)
            yield f"Its Python's packages changed between {since} and attempt {attempt.number}: {changes}."
            return


def _warn_of_changed_project(task: TaskRecords) -> Iterator[str]:
    changed = set()
    for attempt in task.attempts:
        if seen := attempt.last(ProjectChanges):
            changed.update(seen.changed)
    if changed:
        paths = _join_some(sorted(changed))
        yield f"While it ran, these changed in {task.plan.code.project}, to which it has links: {paths}."


def _warn_of_independent_ranks(task: TaskRecords) -> Iterator[str]:
    records = (attempt.last(Rendezvous) for attempt in task.list_attempts(task.number))
    meetings = [rendezvous.met for rendezvous in records if rendezvous]
    if meetings and not any(meetings):
        yield (
            f"The {task.plan.allocation.ranks} ranks have not met at MASTER_PORT, so they are independent copies. "
            "For a script that is not distributed, or starts its own ranks, use --launcher none."
        )


def _suggest_adding_model(task: TaskRecords) -> str:
    return f"`computeai models add {task.name}` catalogues its model."


def _warn_of_failed_writes(task: TaskRecords) -> Iterator[str]:
    if any(attempt.ended and attempt.ended.lost_output for attempt in task.attempts):
        yield "Part of its output and metrics is missing, since the disk or your quota was full."
    ended = task.last.ended if task.last else None
    if ended and ended.uncatalogued and not task.folder.catalogued.exists():
        yield f"It could not mark its model for the registry. {_suggest_adding_model(task)}"


def _may_have_met_full_disk(task: TaskRecords, cause: Cause | None) -> bool:
    """Return whether the task has ended without a record of why, as a task on a full disk does."""
    return cause in (Cause.LOST, Cause.NOT_STARTED) and not task.ending


def _warn_of_unrecorded_ending(task: TaskRecords, state: TaskState) -> Iterator[str]:
    if task.last and not task.last.ended and state.state is JobState.COMPLETED:
        suggestion = _suggest_adding_model(task)
        yield f"Slurm says that it completed, but it could not record that. Was the disk full? {suggestion}"
    elif _may_have_met_full_disk(task, state.cause) and files.is_full(task.folder.path):
        yield f"Nothing can be written in {task.folder.workspace.root}: the disk or your quota is full."


def _warn_of_missed_paths(task: TaskRecords) -> Iterator[str]:
    if missed := find_missed_paths(task):
        yield (
            f"It looked for {_join_some(missed)}, which your project has, and which was left out as an earlier output. "
            f"If the script needs that, and may change your original, run it with {format_link_options(missed)}"
        )


def format_link_options(paths: list[str]) -> str:
    """Return the --link options for the first few of these paths."""
    return shlex.join(word for path in paths[:_MOST_NAMES] for word in ("--link", path))


def find_missed_paths(task: TaskRecords) -> list[str]:
    """Return the paths that the script looked for, that were left out of its frozen code, and that it has not made."""
    attempt = task.last
    if attempt is None:
        return []
    code = task.plan.code
    missed = _find_left_out_paths_in_error(task, attempt)
    if seen := attempt.last(ProjectChanges):
        missed.update(seen.missed)
    innermost = missed - {str(folder) for path in missed for folder in Path(path).parents}
    lacking = [path for path in innermost if not _is_made_anew(task.task.cwd / path, Path(code.project, path))]
    return sorted(os.path.relpath(path, code.subfolder) for path in lacking)


def _find_left_out_paths_in_error(task: TaskRecords, attempt: AttemptRecords) -> set[str]:
    """Return the left-out paths that the attempt's last output names as missing."""
    if attempt.ended is None or attempt.ended.failure is None:
        return set()
    code = task.plan.code
    named = set()
    for line in re.findall(_MISSING_FILE_LINE, attempt.ended.failure.tail):
        for left_out in code.left_out:
            path = left_out.rstrip("/")
            as_typed = re.escape(os.path.relpath(path, code.subfolder))
            # The path stands alone, or follows "./" or the job's working folder.
            if re.search(rf"(?:(?<![\w./-])|\./|/cwd/){as_typed}(?![\w.-])", line):
                named.add(path)
    return named


def _is_made_anew(own: Path, original: Path) -> bool:
    """Return whether the job has written the like of what was left out. A score does not stand in for weights."""
    if own.is_dir() and files.names_in(own):
        return project_scan.holds_saves(str(own)) or not project_scan.holds_saves(str(original))
    return own.is_file()
