"""The folders that a task works in."""

import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.snapshots import frozen_code
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import AttemptFolder
from computeai_hpc.storage.workspace.records import ResumePoint


def root(history: TaskRecords) -> Path:
    return history.task.cwd if history.plan.code.snapshot else Path(history.plan.code.project)


def locate_working_folder(history: TaskRecords) -> Path:
    return root(history) / history.plan.code.subfolder


def prepare(history: TaskRecords) -> None:
    task, snapshot = history.task, history.plan.code.snapshot
    for folder in (task.output, task.checkpoints):
        folder.mkdir(parents=True, exist_ok=True)
    if history.plan.containers and os.path.isabs(named := history.plan.checkpoints.folder or "") and "{" not in named:
        os.makedirs(named, exist_ok=True)  # only what exists can be mounted
    if snapshot is None:
        _mark_neighbours(history)
    unpacked = files.read_if_whole(task.unpacked, str)
    if snapshot is None or (unpacked == snapshot and task.cwd.exists()):
        return
    # Older than the job, so that no frozen file counts as its checkpoint; and different for each
    # submission, so that Python does not take fresh code for what it has cached.
    modified = task.job.spec.stat().st_mtime - history.number
    frozen_code.unpack(task.job, snapshot, task.cwd, modified, previous=unpacked)
    locate_working_folder(history).mkdir(parents=True, exist_ok=True)
    for name, target in (("job-output", task.output), ("job-checkpoints", task.checkpoints)):
        with suppress(FileExistsError):
            (locate_working_folder(history) / name).symlink_to(target)
    files.replace(task.unpacked, snapshot)


def _mark_neighbours(history: TaskRecords) -> None:
    """Where two jobs run in one folder, neither can tell its checkpoints from the other's."""
    if len(history.records.tasks) > 1:
        return history.task.shares_folder.touch()
    own = root(history)
    for job in (job for job in history.folder.workspace.unfinished_jobs() if job.id != history.folder.id):
        with suppress(ComputeAIError):
            records = JobRecords(job)
            other = TaskRecords(records, records.tasks[0])
            nested = own.is_relative_to(root(other)) or root(other).is_relative_to(own)
            overlaps = nested and other.plan.code.snapshot is None
            if overlaps and (len(records.tasks) > 1 or (other.last and not other.recorded_ending)):
                for task in (history.task, *([other.task] if other.last else [])):
                    task.shares_folder.touch()
    return None


def is_full(history: TaskRecords) -> bool:
    return files.is_full(history.task.checkpoints) or files.is_full(locate_working_folder(history))


def with_plain_paths(point: ResumePoint, attempt: AttemptFolder, resume_args: list[str]) -> ResumePoint:
    """For `key={checkpoint}`: Hydra rejects a value such as epoch=3-step=400.ckpt, so it gets a link."""
    if not any(re.match(r"[^-].*=.*\{checkpoint\}", word) for word in resume_args):
        return point

    def plain(path: str) -> str:
        if re.fullmatch(r"[\w/.+@-]+", path, re.ASCII):
            return path
        link = attempt.path / "resume" / re.sub(r"[^\w.-]", "_", Path(path).name, flags=re.ASCII)
        link.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(path)
        return str(link)

    shards = {rank: plain(path) for rank, path in point.shards.items()}
    return msgspec.structs.replace(point, path=plain(point.path), shards=shards)
