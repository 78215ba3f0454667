"""List the files that a fork takes from the other job, and note where that job had them."""

import os
from pathlib import Path

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.jobs.planning.fork_point import ForkPoint
from computeai_hpc.jobs.planning.plan import FileCopy
from computeai_hpc.runtime.checkpoints import integrity, trackers
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.probe_events.writes import stamp_of
from computeai_hpc.runtime.resuming import fits, fork_start
from computeai_hpc.runtime.supervisor import working_folder
from computeai_hpc.storage.workspace.forks import ForkFiles, NamedFolder, Root
from computeai_hpc.storage.workspace.history import TaskRecords

_MOST_COMPANIONS = 8


def describe(found: ForkPoint, flag: str | None) -> tuple[ForkFiles, list[FileCopy]]:
    """Return the record of the checkpoint's files, and the copies that the new job needs."""
    point = found.point
    checkpoint = found.checkpoint
    paths = [*checkpoint.paths, *_list_companions(checkpoint)] if checkpoint else [point.path]
    base = Path(os.path.commonpath([os.path.dirname(path) for path in paths]))
    root, subfolder = _find_root(found.task, base)
    library, fit_step = _find_library(found)
    start = found.task.folder.start_files.relative_to(found.task.folder.path)
    copies = [copy for path in paths for copy in list_copies(Path(path), start / os.path.relpath(path, base))]
    record = ForkFiles(
        names=[os.path.relpath(path, base) for path in paths],
        main=os.path.relpath(point.path, base),
        contents=[str(copy.target.relative_to(start)) for copy in copies],
        shards={rank: os.path.relpath(path, base) for rank, path in point.shards.items()},
        completed_epoch=point.epoch,
        root=root,
        subfolder=subfolder,
        named_folder=_find_named_folder(found.task, base, Path(point.path)) if checkpoint else None,
        keys=sorted(fork_start.list_named_paths(found.task)),
        flag=flag,
        is_switch=found.forecast.is_switch,
        library=library,
        fit_step=fit_step,
    )
    if checkpoint and any(_has_changed(part.path, part.modified) for part in checkpoint.parts):
        raise ComputeAIError(f"{point.path} is being saved again just now", fix="the same command again")
    return record, copies


def list_copies(source: Path, target: Path) -> list[FileCopy]:
    """Return a copy for a file, or for each file in a folder. Each holds only for the file as it is now."""
    inside = [path for path in source.rglob("*") if path.is_file()] if source.is_dir() else [source]
    return [FileCopy(path, target / path.relative_to(source), stamp_of(str(path))) for path in inside]


def _has_changed(path: str, modified: float) -> bool:
    return os.path.isfile(path) and os.lstat(path).st_mtime != modified


def _list_companions(checkpoint: Checkpoint) -> list[str]:
    """Return the other files of the same save, such as last.pt, which a script may look for in its place."""
    folder = os.path.dirname(checkpoint.path)
    writes = checkpoint.series.search.writes
    # With no steps to go by, a round of saves may span many epochs.
    rounds = {write.round for write in checkpoint.writes if write.round and write.round.name.steps}
    together = {path for one in rounds for path in one.paths if (write := writes.find(path)) and write.round is one}
    beside = [path for path in sorted(together - set(checkpoint.paths)) if os.path.dirname(path) == folder]
    whole = [path for path in beside if os.path.isfile(path) and not integrity.check(path, False).problem]
    return whole[:_MOST_COMPANIONS] + _list_trackers(checkpoint)


def _list_trackers(checkpoint: Checkpoint) -> list[str]:
    """Return the files such as `latest` that name the checkpoint, unless they would lead back to the first job."""
    folder, name = os.path.split(checkpoint.path)
    paths = [f"{folder}/{tracker}" for tracker in trackers.NAMES if os.path.isfile(f"{folder}/{tracker}")]
    naming = [path for path in paths if trackers.Tracker(path).names(name, checkpoint.order)]
    return [path for path in naming if not Path(path).read_bytes().startswith(b"/")]


def _find_root(task: TaskRecords, base: Path) -> tuple[Root | None, str]:
    for root, folder in fork_start.locate_roots(task).items():
        if base.is_relative_to(folder):
            return root, str(base.relative_to(folder))
    return None, "."


def _find_named_folder(task: TaskRecords, base: Path, main: Path) -> NamedFolder | None:
    """Return the nearest folder above the checkpoint that the script was told of."""
    named = fork_start.list_named_paths(task)
    for key, path in named.items():
        if path == main and main.parent == base:
            return NamedFolder(key=key, subfolder=".", is_file=True)
    # A value such as the "." of `--data .` lies above the checkpoint by chance.
    working = working_folder.locate_working_folder(task).resolve()
    above = [key for key, path in named.items() if base.is_relative_to(path) and not working.is_relative_to(path)]
    if not above:
        return None
    nearest = max(above, key=lambda key: len(named[key].parts))
    return NamedFolder(key=nearest, subfolder=str(base.relative_to(named[nearest])))


def _find_library(found: ForkPoint) -> tuple[str | None, int]:
    """Return the library whose training loop has saved all of its state in the checkpoint, and its step then."""
    write = found.probe_log.writes.find(found.point.path)
    fit = fits.find_fit(found.probe_log, write) if write else None
    if write and fit and write.save.library == fit.library and "optimizer" in write.holds:
        return fit.library, write.save.step
    return None, 0
