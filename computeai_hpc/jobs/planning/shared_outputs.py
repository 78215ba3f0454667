"""Refuse a rerun or a fork that would save where a related job did, and so overwrite or resume that job's files."""

import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path

from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import relatives, sweeps
from computeai_hpc.jobs.planning.plan import JobRequest, Planned
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.spec import script_arguments, sweep
from computeai_hpc.spec.plan import Code, Plan
from computeai_hpc.storage.workspace.history import TaskRecords

_MOST_TASKS = 20  # The tasks of a sweep save alike, so the probe's records are read for only some.
_DATE_AND_TIME = r"20\d\d[-_.]?\d\d[-_.]?\d\d[-_T/ ]?\d\d[-_:.]?\d\d"

Values = set[tuple[str, str]]  # Each is an option's key or a variable's name, with a value.


class _NewJob:
    """What any task of the new job is given."""

    def __init__(self, planned: Planned, environ: Mapping[str, str]) -> None:
        self.plan = planned.plan
        self._environ = environ
        tasks = self.plan.sweep
        # A sampler may choose any values, so only the placeholders can be compared.
        self.is_sampled = bool(tasks and tasks.draws and tasks.draws.learns)
        self._parameters: list[dict[str, str]] = [{}]
        if tasks and not self.is_sampled:
            self._parameters = [given for _, given in sweeps.list_task_values(tasks, planned.rows)]
        self.values = _fill_each(list_values(self.plan), self._parameters)

    @cached_property
    def checkpoint_dirs(self) -> set[str]:
        folder = self.plan.checkpoints.folder or ""
        if not os.path.isabs(folder) or "{job." in folder:
            return set()
        return {sweep.fill(folder, given) for given in self._parameters}

    @cached_property
    def folders(self) -> dict[str, str]:
        """Return the key of each value that leads out of the job's own folders, by the fixed part of its path."""
        return {_locate(path): key for path, key in self._locate_each(self.values).items()}

    @cached_property
    def outputs(self) -> dict[str, str]:
        """Return the key of each such value whose option says by its name that the script writes there, by its path."""
        return self._locate_each({pair for pair in self.values if script_arguments.names_an_output(pair[0])})

    def _locate_each(self, values: Values) -> dict[str, str]:
        located = ((find_shared_path(value, self.plan.code, self._environ), key) for key, value in sorted(values))
        return {path: key for path, key in located if path}


def refuse(tasks: list[TaskRecords], request: JobRequest, planned: Planned) -> None:
    """Raise InputError if the new job would write among the files of these tasks, or of their job's relatives."""
    if request.spec.overwrite:
        return
    new = _NewJob(planned, request.environ)
    _refuse_same_places(tasks, new, is_parent=True)
    if new.folders or new.checkpoint_dirs or not new.plan.code.snapshot:
        for job in relatives.find(tasks[0].records):
            _refuse_same_places(job.task_records(), new, is_parent=False)


def _refuse_same_places(tasks: Iterable[TaskRecords], new: _NewJob, is_parent: bool) -> None:
    most = None if new.outputs or new.checkpoint_dirs else _MOST_TASKS
    for position, task in enumerate(islice(tasks, most)):
        _refuse_same_project(task, new.plan)
        _refuse_same_checkpoint_dir(task, new)
        old = list_values(task.plan)
        filled = {(key, task.fill(value)) for key, value in old}
        _refuse_same_output_option(task, old | filled if new.is_sampled else filled, new)
        if position < _MOST_TASKS:
            _refuse_same_saves(task, old if new.is_sampled else filled, new, is_parent)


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


def _refuse_same_checkpoint_dir(task: TaskRecords, new: _NewJob) -> None:
    old = task.plan.checkpoints.folder
    if old and not new.checkpoint_dirs.isdisjoint([old, task.fill(old)]) and _may_hold_files(task, old):
        fix = "another --checkpoint-dir, with the same folder in the script's arguments"
        raise _make_error(task, task.fill(old), "That is the --checkpoint-dir of both.", fix)


def list_values(plan: Plan) -> Values:
    """Return the values of a plan's arguments and variables, with their placeholders."""
    values = set(plan.program.variables.items())
    commands = [list(map(os.fsdecode, role.command)) for role in plan.roles]
    for command in commands or [plan.program.argv]:
        values.update(script_arguments.list_values(command[script_arguments.find_arguments(command) :]))
    appended = plan.sweep.appended if plan.sweep else []
    return values | {(script_arguments.as_key(name), f"{{{name}}}") for name in appended}


def _fill_each(values: Values, parameters: list[dict[str, str]]) -> Values:
    varying = {(key, value) for key, value in values if sweep.placeholders(value)}
    return (values - varying) | {(key, sweep.fill(value, given)) for key, value in varying for given in parameters}


def find_shared_path(value: str, code: Code, environ: Mapping[str, str]) -> str | None:
    """Return the real path that a value would name, unless that is in a folder which each job has for itself."""
    if not value or "{job." in value or "://" in value:
        return None
    # Many scripts expand these themselves.
    path = re.sub(r"^(~|\$HOME|\$\{HOME\})(?=/|$)", lambda match: environ.get("HOME", match[0]), value)
    if not os.path.isabs(path):
        path = os.path.normpath(Path(code.project, code.subfolder, path))
        links = [os.path.join(code.project, link) for link in code.linked if link.rstrip("/") not in code.guarded]
        if code.snapshot and not _is_under(path, links):
            return None
    return None if path.startswith("/dev/") else os.path.realpath(path)


def _suggest(task: TaskRecords, key: str) -> str:
    if key in task.plan.program.variables:
        return f"--env {key}={{job.output}}"
    return f"{{job.output}} as the script's {key or 'folder'}"


def _refuse_same_output_option(task: TaskRecords, old: Values, new: _NewJob) -> None:
    """Go by the names of options, which also works for a job that has not saved yet."""
    for key, value in sorted(old):
        is_ours = key in task.plan.program.variables and key not in (task.submission.spec.env or {})
        if is_ours or not script_arguments.names_an_output(key):
            continue
        path = find_shared_path(value, task.plan.code, task.job.environ)
        if path and path in new.outputs and _may_hold_files(task, path):
            new_key = new.outputs[path]
            raise _make_error(task, path, f"Both are given that path as {new_key}.", _suggest(task, new_key))


def _list_outside_saves(task: TaskRecords, plan: Plan, given: Iterable[str]) -> Iterator[str]:
    """Yield the checkpoints that the probe saw the task save, where a job that is `given` these paths reaches them."""
    own = (os.path.realpath(task.folder.path), os.path.realpath(task.folder.checkpoints))
    reachable = {*given, *(os.path.realpath(Path(plan.code.project, path)) for path in plan.code.linked)}
    for path, write in ProbeLog(task.task).writes.by_path.items():
        if _is_under(path, own) or not os.path.exists(path) or (write.save.library and not write.holds):
            continue
        # What a job has saved in place, a frozen copy saves in a folder of its own.
        is_in_project = not task.plan.code.snapshot and _is_under(path, [task.plan.code.project])
        if not is_in_project or _find_nearest_above(path, reachable):
            yield path


def _is_under(path: str, folders: Iterable[str]) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in folders)


def _find_nearest_above(path: str, folders: Container[str]) -> str:
    """Return the longest of the folders that holds the path or is that path, or an empty text."""
    return next((folder for folder in (path, *map(str, Path(path).parents)) if folder in folders), "")


def _was_given(task: TaskRecords, old: Values, key: str, path: str) -> bool:
    """Return whether the task's option of this key named the path, or a folder above it."""
    values = (value for other, value in old if other == key)
    places = (find_shared_path(value, task.plan.code, task.job.environ) for value in values)
    return _is_under(path, map(_locate, filter(None, places)))


def _refuse_same_saves(task: TaskRecords, old: Values, new: _NewJob, is_parent: bool) -> None:
    """Go by where the script was seen to save, unless a part of that path came from a value that has changed."""
    changed = [task.fill(value) for _, value in old - new.values if value]
    changed += filter(None, [find_shared_path(value, task.plan.code, task.job.environ) for value in changed])
    for path in _list_outside_saves(task, new.plan, new.folders):
        given = _find_nearest_above(path, new.folders)
        rest = os.path.dirname(path.removeprefix(given))
        is_moved = any(_has_led_to(value, path, given, rest) for value in changed)
        if is_moved or re.search(_DATE_AND_TIME, rest):
            continue
        # The script may have been mended since a more distant relative ran, and another option may only read there.
        if not is_parent and not (given and _was_given(task, old, new.folders[given], path)):
            continue
        fix = _suggest(task, new.folders[given]) if given else "saving to $JOB_OUTPUT_DIR"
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
