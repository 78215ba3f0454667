"""Give a fork's task its own copy of the checkpoint that --from named, where the first job had that checkpoint.

A script that looks for its checkpoint then finds it, and a script that saves over it changes only this copy. The
copy is made older than the job, so that it never counts as one of the job's own checkpoints.
"""

import os
import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.probe_events.events import ANY, FillOrder, FitOrder
from computeai_hpc.runtime.supervisor import working_folder
from computeai_hpc.spec import script_arguments
from computeai_hpc.storage.workspace.forks import ForkFiles, Root, read_whole_start
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import ResumePoint

_CHECKPOINT_DIR = "--checkpoint-dir"  # No key of a script's option looks like this one.
_OLDER_BY = 1  # So many seconds before the job's submit, the copy is said to have been written.


class PlacedStart(NamedTuple):
    """A task's copy of the checkpoint, and the probe's orders to give it to the script."""

    point: ResumePoint
    earlier: dict[str, float]  # A script that loads any of these paths has started from the checkpoint.
    fill: FillOrder | None
    fits: dict[str, FitOrder]


def locate_roots(history: TaskRecords) -> dict[Root, Path]:
    """Return the real paths of the folders that every task has."""
    task = history.task
    code = working_folder.locate_code_root(history)
    return {"checkpoints": task.checkpoints.resolve(), "output": task.output.resolve(), "code": code.resolve()}


def list_named_paths(history: TaskRecords) -> dict[str, Path]:
    """Return the real path that each of a task's options and variables would name, if its value were a path."""
    argv = history.argv
    values = dict(script_arguments.list_values(argv[script_arguments.find_arguments(argv) :]))
    values |= {name: history.fill(value) for name, value in (history.submission.spec.env or {}).items()}
    if history.plan.checkpoints.folder:
        values[_CHECKPOINT_DIR] = history.fill(history.plan.checkpoints.folder)
    folder = working_folder.locate_working_folder(history)
    return {key: Path(os.path.realpath(folder / value)) for key, value in values.items() if key and value}


def place_copy(history: TaskRecords) -> PlacedStart:
    """Copy the checkpoint into the task's folders. Raises ComputeAIError if the job's own copy is gone."""
    job = history.folder
    record = read_whole_start(job)
    if record is None:
        raise ComputeAIError(f"the checkpoint that this job starts from is gone from {job.start_files}")
    modified = int(job.spec.stat().st_mtime) - _OLDER_BY
    targets = next(found for found in _list_places(history, record) if _is_free(history, record, found, modified))
    guesses = [found for found in _guess_places(history, record) if _is_free(history, record, found, modified)]
    for place in (targets, *guesses):
        for name in record.names:
            _copy(job.start_files / name, place[name], modified)
    # Its time is 0, since the attempt builds on nothing that this job has done.
    point = ResumePoint(
        path=str(targets[record.main]),
        epoch=record.completed_epoch,
        shards={rank: str(targets[name]) for rank, name in record.shards.items()},
    )
    earlier = {str(path): float(modified) for place in (targets, *guesses) for path in place.values()}
    if history.plan.checkpoints.resume_args:
        return PlacedStart(point, earlier, fill=None, fits={})
    fill = FillOrder(program=ANY, flag=record.flag or ANY, path=point.path, shards=point.shards)
    fit = FitOrder(
        checkpoint=point.path,
        step=record.fit_step,
        origin=None,
        own=[],
        shapes="",
        settings=None,
        library=record.library,
    )
    return PlacedStart(point, earlier, fill, fits={ANY: fit} if record.library else {})


def _put_in(record: ForkFiles, folder: Path) -> dict[str, Path]:
    return {name: Path(os.path.realpath(folder)) / name for name in (*record.names, record.main)}


def _is_given_path(history: TaskRecords, record: ForkFiles) -> bool:
    """Return whether an argument tells the script where the checkpoint is, so that it need not look."""
    resume_args = history.plan.checkpoints.resume_args
    if resume_args:
        return any("{checkpoint}" in word for word in resume_args)
    return record.flag is not None and not record.is_switch


def _names_logs(text: str) -> bool:
    return re.search(r"(?i)(?<![a-z])log", text) is not None


def _guess_places(history: TaskRecords, record: ForkFiles) -> Iterator[dict[str, Path]]:
    """Yield other places where the script may look, if it is now told where to write and was left to its default."""
    if record.named_folder or _is_given_path(history, record):
        return
    was_among_logs = _names_logs(record.subfolder)
    below_default = Path(*Path(record.subfolder).parts[1:])  # The default is a folder such as out/.
    for key, path in list_named_paths(history).items():
        is_folder = key.lower().endswith(("dir", "folder")) or path.is_dir()
        may_hold_saves = script_arguments.names_an_output(key) and (was_among_logs or not _names_logs(key))
        if key not in record.keys and may_hold_saves and is_folder:
            yield _put_in(record, path / below_default)


def _list_places(history: TaskRecords, record: ForkFiles) -> Iterator[dict[str, Path]]:
    """Yield a path for each of the checkpoint's names, in the best place first. The last place is always free."""
    put_in = partial(_put_in, record)
    named = record.named_folder
    path = list_named_paths(history).get(named.key) if named else None
    if named and path and named.is_file:
        yield put_in(path.parent) | {record.main: path}
    elif named and path:
        yield put_in(path / named.subfolder)
    if record.root:
        yield put_in(locate_roots(history)[record.root] / record.subfolder)
    files.delete_tree(history.task.start)
    yield put_in(history.task.start)


def _list_files(path: Path) -> list[Path]:
    if path.is_dir() and not path.is_symlink():
        return [inner for inner in path.rglob("*") if not inner.is_dir()]
    return [path] if os.path.lexists(path) else []


def _is_free(history: TaskRecords, record: ForkFiles, targets: dict[str, Path], modified: int) -> bool:
    """Return whether the copy can go to these paths with no loss, and with no write to the project or another job."""
    own = (history.task.path.resolve(), history.task.checkpoints.resolve())
    others = [history.folder.workspace.root.resolve()]
    if history.plan.code.snapshot:
        others.append(Path(history.plan.code.project))
    for name in record.names:
        path = targets[name].parent.resolve() / targets[name].name
        times = [file.lstat().st_mtime for file in _list_files(path)]
        if any(map(path.is_relative_to, own)):
            # What is older than the job here came with the frozen code, or is the copy for an earlier attempt.
            is_free = all(time < modified + _OLDER_BY for time in times)
        else:
            is_free = all(time == modified for time in times) and not any(map(path.is_relative_to, others))
        if not is_free:
            return False
    return True


def _copy(source: Path, target: Path, modified: int) -> None:
    if target.is_symlink():  # Nothing may be written through a link.
        target.unlink()
    for file in _list_files(source):
        path = target / file.relative_to(source)
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.draft(path) as draft:
            shutil.copyfile(file, draft)
            os.utime(draft, (modified, modified))
            draft.replace(path)
