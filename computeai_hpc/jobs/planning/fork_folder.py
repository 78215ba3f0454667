"""Refuse a fork whose script would look for its checkpoint in a folder with other checkpoints, and might load those."""

import os
import re
from collections.abc import Iterator

from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import shared_outputs, sweeps
from computeai_hpc.jobs.planning.plan import JobRequest, Planned
from computeai_hpc.spec import script_arguments, sweep
from computeai_hpc.storage.workspace.forks import ForkFiles

_MOST_TASKS = 1000


def check(record: ForkFiles, request: JobRequest, planned: Planned) -> list[str]:
    """Raise InputError if such a folder is not the fork's alone. Under --overwrite, return a note instead."""
    problem = next(_find_problems(record, request, planned), None)
    if problem is None:
        return []
    if request.spec.overwrite:
        return [f"The script may load another checkpoint than the fork's, since {problem}."]
    detail = "The script could load another checkpoint than the fork's, or overwrite one."
    raise InputError(problem, detail, "{job.output} as the script's folder, or --overwrite to allow that")


def _find_problems(record: ForkFiles, request: JobRequest, planned: Planned) -> Iterator[str]:
    named = record.named_folder
    for key, value in sorted(shared_outputs.list_values(planned.plan)):
        is_known_place = named is not None and key == named.key
        if not is_known_place and (named or not script_arguments.names_an_output(key)):
            continue
        paths = _locate_for_each_task(value, request, planned)
        if is_known_place and len(set(paths)) < len(paths):
            yield f"the tasks of the sweep would all save in {paths[0]}"
        for path in set(paths):
            folder = os.path.join(path, named.subfolder) if named and not named.is_file else path
            if other := _find_checkpoint(os.path.normpath(folder), record):
                yield f"{other} exists already"


def _locate_for_each_task(value: str, request: JobRequest, planned: Planned) -> list[str]:
    """Return the paths that a value names outside the job's own folders."""
    values = [value]
    if planned.plan.sweep:
        tasks = sweeps.list_task_values(planned.plan.sweep, planned.rows, _MOST_TASKS)
        values = [sweep.fill(value, given) for _, given in tasks]
    paths = (shared_outputs.find_shared_path(one, planned.plan.code, request.environ) for one in values)
    return list(filter(None, paths))


def _find_checkpoint(path: str, record: ForkFiles) -> str | None:
    """Return the path if it is a file, or else a file in it that is named like the fork's, but for its numbers."""
    if not os.path.isdir(path):
        return path if record.named_folder and os.path.exists(path) else None
    alike = set(map(_without_numbers, record.names))
    return next((f"{path}/{name}" for name in sorted(os.listdir(path)) if _without_numbers(name) in alike), None)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)
