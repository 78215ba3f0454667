"""Refuse a rerun or a fork that would save where the first job did, and so overwrite or resume that job's files."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from computeai_hpc.errors import InputError
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.spec import script_arguments
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.history import TaskRecords

_MOST_TASKS = 20  # The tasks of a sweep save alike, so only some are looked at.
_DATE_AND_TIME = r"20\d\d[-_.]?\d\d[-_.]?\d\d[-_T/ ]?\d\d[-_:.]?\d\d"

Values = set[tuple[str, str]]  # Each is an option's key or a variable's name, with a value.


def refuse(tasks: Iterable[TaskRecords], spec: JobSpec, plan: Plan) -> None:
    """Raise InputError if the new job would write among the files of these tasks, unless --overwrite allows that."""
    if spec.overwrite:
        return
    for task in islice(tasks, _MOST_TASKS):
        _refuse_same_project(task, plan)
        _refuse_same_checkpoint_dir(task, plan)
        # Two sweeps are compared by what was typed, since any task of one may match any task of the other.
        old = _list_values(task.plan) if plan.sweep else _list_filled_values(task)
        new = _list_values(plan)
        _refuse_same_output_option(task, old & new)
        _refuse_same_saves(task, plan, old, new)


def _make_error(task: TaskRecords, place: str, detail: str, fix: str) -> InputError:
    title = f"the new job would write to {place}, as {task.name} does"
    detail = f"{detail}\nIt could overwrite that job's files, or resume from them."
    return InputError(title, detail, f"{fix}, or --overwrite to allow that")


def _may_hold_files(task: TaskRecords, path: str) -> bool:
    """Return False for a path that the task has ended without making, as when it crashed at once."""
    return not task.recorded_ending or os.path.lexists(task.fill(path))


def _refuse_same_project(task: TaskRecords, plan: Plan) -> None:
    old = task.plan.code
    if not old.snapshot and not plan.code.snapshot and old.project == plan.code.project:
        raise _make_error(task, old.project, "Both would run in place there.", "--no-in-place")


def _refuse_same_checkpoint_dir(task: TaskRecords, plan: Plan) -> None:
    folder = plan.checkpoints.folder
    old = task.plan.checkpoints.folder
    if not (folder and old and os.path.isabs(folder)):
        return
    if folder in (old, task.fill(old)) and _may_hold_files(task, old):
        fix = "another --checkpoint-dir, with the same folder in the script's arguments"
        raise _make_error(task, folder, "That is the --checkpoint-dir of both.", fix)


def _pair(commands: list[list[str]], variables: Mapping[str, str]) -> Values:
    values = set(variables.items())
    for command in commands:
        values.update(script_arguments.list_values(command[script_arguments.find_arguments(command) :]))
    return values


def _list_values(plan: Plan) -> Values:
    commands = [list(map(os.fsdecode, role.command)) for role in plan.roles]
    return _pair(commands or [plan.program.argv], plan.program.variables)


def _list_filled_values(task: TaskRecords) -> Values:
    return {(key, task.fill(value)) for key, value in _list_values(task.plan)}


def _suggest(task: TaskRecords, key: str) -> str:
    if key in task.plan.program.variables:
        return f"--env {key}={{job.output}}"
    return f"{{job.output}} as the script's {key or 'folder'}"


def _refuse_same_output_option(task: TaskRecords, kept: Values) -> None:
    """Go by the names of options, which also works for a job that has not saved yet."""
    for key, value in sorted(kept):
        is_ours = key in task.plan.program.variables and key not in (task.submission.spec.env or {})
        is_file = os.path.isabs(value) and not value.startswith("/dev/") and "{job." not in value
        if is_file and not is_ours and script_arguments.names_an_output(key) and _may_hold_files(task, value):
            raise _make_error(task, value, f"Both are given that path as {key}.", _suggest(task, key))


def _list_outside_saves(task: TaskRecords, plan: Plan, new: Values) -> Iterator[str]:
    """Yield the checkpoints that the probe saw the task save, where the new job could reach them."""
    own = (os.path.realpath(task.folder.path), os.path.realpath(task.folder.checkpoints))
    reachable = [_locate(value) for _, value in new if os.path.isabs(value)]
    reachable += [os.path.realpath(Path(plan.code.project, path)) for path in plan.code.linked]
    for path, write in ProbeLog(task.task).writes.by_path.items():
        if _is_under(path, own) or not os.path.exists(path) or (write.save.library and not write.holds):
            continue
        # What a job has saved in place, a frozen copy saves in a folder of its own.
        is_in_project = not task.plan.code.snapshot and _is_under(path, [task.plan.code.project])
        if not is_in_project or _is_under(path, reachable):
            yield path


def _is_under(path: str, folders: Iterable[str]) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in folders)


def _refuse_same_saves(task: TaskRecords, plan: Plan, old: Values, new: Values) -> None:
    """Go by where the script was seen to save, unless a part of that path came from a value that has changed."""
    changed = [task.fill(value) for _, value in old - new if value]
    keys = {_locate(task.fill(value)): key for key, value in sorted(new) if os.path.isabs(value)}
    for path in _list_outside_saves(task, plan, new):
        given = max((folder for folder in keys if _is_under(path, [folder])), key=len, default="")
        rest = os.path.dirname(path.removeprefix(given))
        is_moved = any(_has_led_to(value, path, given, rest) for value in changed)
        if is_moved or re.search(_DATE_AND_TIME, rest):
            continue
        fix = _suggest(task, keys[given]) if given else "saving to $JOB_OUTPUT_DIR"
        detail = f"{task.name} saved {os.path.basename(path)} there, and no argument that names the folder has changed."
        raise _make_error(task, os.path.dirname(path), detail, fix)


def _locate(value: str) -> str:
    """Return the real path of a value. Of a template such as /out/epoch_{n}.pt, return the folder that is fixed."""
    fixed = re.split(r"[{%]", value)[0]
    return os.path.realpath(value if fixed == value else os.path.dirname(fixed))


def _has_led_to(value: str, path: str, given: str, rest: str) -> bool:
    """Return whether an old value chose a part of the path. The new job is `given` its start, and `rest` follows."""
    if os.path.isabs(value):
        return path.startswith(_locate(value)) and len(_locate(value)) > len(given)
    return re.search(rf"(?<![^\W_]){re.escape(os.path.normpath(value))}(?![^\W_])", rest) is not None
