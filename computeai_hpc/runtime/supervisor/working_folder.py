"""The folders that a task works in."""

import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.snapshots import frozen_code
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import AttemptFolder, JobFolder
from computeai_hpc.storage.workspace.records import ResumePoint


def locate_code_root(history: TaskRecords) -> Path:
    """Return the top of the task's code: its frozen copy, or the project itself for a job that runs in place."""
    if history.plan.code.snapshot:
        return history.task.cwd
    return Path(history.plan.code.project)


def locate_working_folder(history: TaskRecords) -> Path:
    """Return the folder in which the task's command starts."""
    return locate_code_root(history) / history.plan.code.subfolder


def prepare(history: TaskRecords) -> None:
    """Make the task's folders, and unpack its frozen code unless an earlier attempt has."""
    task = history.task
    task.output.mkdir(parents=True, exist_ok=True)
    task.checkpoints.mkdir(parents=True, exist_ok=True)
    if history.plan.containers:
        _make_mountable(history.plan.checkpoints.folder or "")
    snapshot = history.plan.code.snapshot
    if snapshot is None:
        _mark_shared_folders(history)
        return
    unpacked = files.read_if_whole(task.unpacked, str)
    if unpacked != snapshot or not task.cwd.exists():
        _unpack(history, snapshot, previous=unpacked)


def _make_mountable(checkpoint_folder: str) -> None:
    """Create an outside folder for checkpoints, since only what exists can be mounted in a container."""
    has_placeholder = "{" in checkpoint_folder
    if os.path.isabs(checkpoint_folder) and not has_placeholder:
        os.makedirs(checkpoint_folder, exist_ok=True)


def _unpack(history: TaskRecords, snapshot: str, previous: str | None) -> None:
    task = history.task
    # The files are made older than the job, so that none counts as its checkpoint. Their time differs for each
    # submission, so that Python does not take fresh code for what it has cached.
    modified = task.job.spec.stat().st_mtime - history.number
    frozen_code.unpack(task.job, snapshot, task.cwd, modified, previous=previous)
    folder = locate_working_folder(history)
    folder.mkdir(parents=True, exist_ok=True)
    for name, target in (("job-output", task.output), ("job-checkpoints", task.checkpoints)):
        with suppress(FileExistsError):
            (folder / name).symlink_to(target)
    files.replace(task.unpacked, snapshot)


def _mark_shared_folders(history: TaskRecords) -> None:
    """Mark the tasks that run in place in one folder, since neither can tell its checkpoints from the other's."""
    if len(history.records.tasks) > 1:
        history.task.shares_folder.touch()
        return
    for job in history.folder.workspace.unfinished_jobs():
        if job.id != history.folder.id:
            with log.on_error(f"The records of the job {job.id} could not be read.", ComputeAIError):
                _mark_if_shared(history, job)


def _mark_if_shared(history: TaskRecords, other_job: JobFolder) -> None:
    records = JobRecords(other_job)
    other = TaskRecords(records, records.tasks[0])
    is_nested = locate_code_root(history).is_relative_to(locate_code_root(other)) or locate_code_root(
        other
    ).is_relative_to(locate_code_root(history))
    if other.plan.code.snapshot is not None or not is_nested:
        return
    may_be_running = len(records.tasks) > 1 or (other.last and not other.recorded_ending)
    if not may_be_running:
        return
    history.task.shares_folder.touch()
    if other.last:
        other.task.shares_folder.touch()


def is_full(history: TaskRecords) -> bool:
    """Return whether the task can write no more to its checkpoints' folder or to its working folder."""
    return files.is_full(history.task.checkpoints) or files.is_full(locate_working_folder(history))


def with_plain_paths(point: ResumePoint, attempt: AttemptFolder, resume_args: list[str]) -> ResumePoint:
    """Return the point with paths that fit `key={checkpoint}`. Hydra rejects a value such as epoch=3-step=400.ckpt."""
    if not any(re.match(r"[^-].*=.*\{checkpoint\}", word) for word in resume_args):
        return point
    shards = {rank: _link_plainly(path, attempt) for rank, path in point.shards.items()}
    return msgspec.structs.replace(point, path=_link_plainly(point.path, attempt), shards=shards)


def _link_plainly(path: str, attempt: AttemptFolder) -> str:
    """Return the path if it has only plain characters, and otherwise a new link to it that has."""
    if re.fullmatch(r"[\w/.+@-]+", path, re.ASCII):
        return path
    link = attempt.path / "resume" / re.sub(r"[^\w.-]", "_", Path(path).name, flags=re.ASCII)
    link.parent.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(path)
    return str(link)
