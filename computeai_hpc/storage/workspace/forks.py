"""What a job that was submitted with --from keeps of the other job, in its folder `start/`."""

from typing import Literal

import msgspec

from computeai_hpc.common import files
from computeai_hpc.spec.plan import Fork
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Continued, StartedOver

Root = Literal["checkpoints", "output", "code"]


class NamedFolder(msgspec.Struct, frozen=True, kw_only=True):
    """A folder that the first job's script was given, and that held the checkpoint."""

    key: str  # This is the name of the script's option, or of a variable.
    subfolder: str
    is_file: bool = False  # The script was given the checkpoint's own path.


class ForkFiles(msgspec.Struct, frozen=True, kw_only=True):
    """start/start.json: the files of the checkpoint, where they were, and how a script can be given them."""

    names: list[str]  # These are the files and folders in start/files/. The other paths here are relative too.
    main: str
    contents: list[str] = []  # These are all of the files, also those inside the folders.
    shards: dict[int, str] = {}
    completed_epoch: int | None = None
    root: Root | None = None  # The files were in `subfolder` of this folder of the first job's task.
    subfolder: str = "."
    named_folder: NamedFolder | None = None
    keys: list[str] = []  # The first job's script had these options and variables.
    flag: str | None = None  # This is the script's resume option, if that is known.
    is_switch: bool = False  # That option takes no path.
    library: str | None = None  # This library's training loop can go on from the checkpoint, at `fit_step`.
    fit_step: int = 0


def read_whole_start(job: JobFolder) -> ForkFiles | None:
    """Return the record of the checkpoint that a fork starts from, or None if any part of it is gone."""
    record = files.read_if_whole(job.start_record, ForkFiles)
    if record and all(files.exists(job.start_files / name) for name in (*record.names, *record.contents)):
        return record
    return None


def report_tasks(tasks: list[TaskRecords]) -> Fork | None:
    """Return the checkpoint that a job was forked from. It counts as unused if any task has not used it."""
    if tasks[0].records.first_plan.ancestry.fork is None:
        return None
    by_use = {fork.loaded: fork for fork in map(report, tasks) if fork}
    return by_use.get(False) or by_use.get(True) or by_use[None]


def report(history: TaskRecords) -> Fork | None:
    """Return the checkpoint that a task was forked from, with whether the task's work goes back to it."""
    fork = history.records.first_plan.ancestry.fork
    if fork is None:
        return None
    for attempt in reversed(history.attempts):
        if isinstance(attempt.verdict, StartedOver):
            return msgspec.structs.replace(fork, loaded=False)
        if attempt.starts_from_fork and isinstance(attempt.verdict, Continued):
            return msgspec.structs.replace(fork, loaded=True)
    return fork
