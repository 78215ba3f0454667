"""The warnings of `status`, `why` and `--wait`: what may be wrong with a job, even one that has completed."""

import os
import re
import shlex
from pathlib import Path

from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.common import files
from computeai_hpc.common.units import format_duration
from computeai_hpc.jobs.status import restarts
from computeai_hpc.storage.snapshots import project_scan
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import (
    Catalogued,
    Cause,
    PackagesChanged,
    ProjectChanges,
    Rendezvous,
    Silent,
    Unjudged,
)

_FEW = 8


def on_task(history: TaskRecords) -> list[str]:
    if history.plan.kind.is_service:
        return []
    found, attempts = [], history.attempts_of(history.number)
    meetings = [met for attempt in attempts if (met := attempt.last(Rendezvous))]
    if meetings and not any(meeting.met for meeting in meetings):
        found.append(
            f"The {history.plan.allocation.ranks} ranks have not met at MASTER_PORT, so they are independent copies. "
            "For a script that is not distributed, or starts its own ranks, use --launcher none."
        )
    of_results = _on_loss(history) + _on_keep_best(history)
    of_files = _on_packages(history) + _on_changes(history) + _on_left_out(history)
    return of_results + of_files + found + restarts.warnings(history)


def on_silence(history: TaskRecords, state: JobState) -> list[str]:
    last = history.last
    silent = last.last(Silent) if last and not last.ended and state is JobState.RUNNING else None
    if not last or not silent or not silent.look:
        return []
    text = f"It has been silent for {format_duration(max(last.seconds - silent.since, 60))} or more, and may hang."
    if silent.longest_pause:
        text += f" Its longest pause until then was {format_duration(max(silent.longest_pause, 1))}."
    if silent.memory_kill_on:
        text += f" As it fell silent, a process on {silent.memory_kill_on} was killed for lack of memory."
    return [f"{text} See: computeai why {history.name}"]


def _on_packages(history: TaskRecords) -> list[str]:
    for attempt in reversed(history.attempts):
        if changed := attempt.last(PackagesChanged):
            since = f"attempt {changed.since_attempt}" if changed.since_attempt else "the submit"
            return [
                f"Its Python's packages changed between {since} and attempt {attempt.number}: {_some(changed.changes)}."
            ]
    return []


def on_records(history: TaskRecords, state: JobState, cause: Cause | None) -> list[str]:
    """Warn of what a task could not write."""
    found = []
    last = history.last
    add_model = f"`computeai models add {history.name}` catalogues its model."
    if any(attempt.ended and attempt.ended.lost_output for attempt in history.attempts):
        found.append("Part of its output and metrics is missing, since the disk or your quota was full.")
    if last and last.ended and last.ended.uncatalogued and not history.folder.catalogued.exists():
        found.append(f"It could not mark its model for the registry. {add_model}")
    if last and not last.ended and state is JobState.COMPLETED:
        found.append(f"Slurm says that it completed, but it could not record that. Was the disk full? {add_model}")
    elif cause in (Cause.LOST, Cause.NOT_STARTED) and not history.ending and files.is_full(history.folder.path):
        found.append(f"Nothing can be written in {history.folder.workspace.root}: the disk or your quota is full.")
    return found


def on_damage(records: JobRecords) -> list[str]:
    return [f"The record {path} is damaged, so this report may be incomplete." for path in sorted(records.damaged)[:5]]


def _some(paths: list[str]) -> str:
    return ", ".join(paths[:_FEW]) + (" and others" if len(paths) > _FEW else "")


def _on_changes(history: TaskRecords) -> list[str]:
    seen = (attempt.last(ProjectChanges) for attempt in history.attempts)
    changed = sorted({path for project in seen if project for path in project.changed})
    if not changed:
        return []
    return [f"While it ran, these changed in {history.plan.code.project}, to which it has links: {_some(changed)}."]


def missed_paths(history: TaskRecords) -> list[str]:
    """Return the paths that were left out and that the script looked for, unless it has made them itself since."""
    last, code = history.last, history.plan.code
    seen = last.last(ProjectChanges) if last else None
    missed = set(seen.missed if seen else ())
    failure = last.ended.failure if last and last.ended else None
    for line in re.findall(r"(?im)^.*(?:no such file|not found|not exist).*$", failure.tail if failure else ""):
        for path in (path.rstrip("/") for path in code.left_out):
            typed = re.escape(os.path.relpath(path, code.subfolder))
            if re.search(rf"(?:(?<![\w./-])|\./|/cwd/){typed}(?![\w.-])", line):
                missed.add(path)
    inner = missed - {str(folder) for path in missed for folder in Path(path).parents}
    lacking = (path for path in inner if not _is_made_anew(history.task.cwd / path, Path(code.project, path)))
    return sorted(os.path.relpath(path, code.subfolder) for path in lacking)


def _is_made_anew(own: Path, original: Path) -> bool:
    """Say whether the job has written the like of what was left out. A score does not stand in for weights."""
    if not (own.is_dir() and files.names_in(own)):
        return own.is_file()
    return project_scan.holds_saves(str(own)) or not project_scan.holds_saves(str(original))


def link_options(paths: list[str]) -> str:
    return shlex.join(word for path in paths[:_FEW] for word in ("--link", path))


def _on_left_out(history: TaskRecords) -> list[str]:
    missed = missed_paths(history)
    if not missed:
        return []
    return [
        f"It looked for {_some(missed)}, which your project has, and which was left out as an earlier output. "
        f"If the script needs that, and may change your original, run it with {link_options(missed)}"
    ]


def _on_loss(history: TaskRecords) -> list[str]:
    loss = history.loss
    if loss.not_finite is None:
        return []
    places = [f"{name} {number}" for name, number in (("epoch", loss.epoch), ("step", loss.step)) if number is not None]
    since = f" since {', '.join(places)}" if places else ""
    return [f"Its {loss.not_finite} has been NaN or infinite{since}. See: computeai metrics {history.name}"]


def _on_keep_best(history: TaskRecords) -> list[str]:
    unjudged = history.last.last(Unjudged) if history.last else None
    if unjudged is None:
        return []
    metric = history.plan.checkpoints.keep_best
    others = _some(unjudged.metrics) or "none"
    return [f"--keep-best has deleted nothing, since no checkpoint has a known {metric}. Its metrics are: {others}."]


def on_model(job: JobFolder, name: str) -> tuple[str | None, list[str]]:
    """The version that the job's model was catalogued as, and warnings."""
    try:
        found = files.read(job.catalogued, Catalogued) or Catalogued()
    except files.DamagedRecordError as error:
        return None, [f"Its model is not known, since {error.title}. `computeai models list` may have it."]
    if found.problem:
        return None, [f"Its model is not in the registry yet: {found.problem}. `computeai models list` tries again."]
    if found.refusal:
        return None, [f"No model was put in the registry: {found.refusal}"]
    past_the_cap = (
        f"Its model {found.model} was not copied, since that would pass model_copy_max, so it goes when the job's "
        f"files do. `computeai models add {name}` copies it."
    )
    return found.model, [past_the_cap] if found.in_place else []
