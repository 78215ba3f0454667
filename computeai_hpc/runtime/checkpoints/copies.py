"""Safety copies of the checkpoints whose saves the probe does not see, and the removal of all of our copies."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.common.units import format_size
from computeai_hpc.runtime.checkpoints.aside import AsideFolder
from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint, CheckpointPart
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.checkpoints.scan import Scan
from computeai_hpc.runtime.probe_events.writes import Writes
from computeai_hpc.storage.model_suffixes import INTACT_COPY
from computeai_hpc.storage.workspace.layout import TaskFolder

_ROOM = 3  # A copy is made only where there is room for it and for two more saves.
_SHARE_KEPT = 0.1  # Earlier attempts' checkpoints may take this much of the free space.
_MOST_COPIED = 20
_MOST_KEPT = 100


def _free_bytes(path: str | Path) -> int:
    return shutil.disk_usage(path).free


def refresh(catalog: Catalog, limit: int) -> dict[str, str]:
    """Copy each file that is overwritten in place to NAME.intact. Return those that cannot be, with the reason."""
    _drop_orphans(catalog.scan)
    unprotected = {}
    at_risk = list(filter(_is_overwritten_unseen, catalog.heads))
    for head in at_risk[:_MOST_COPIED]:
        stale = [part for part in head.parts if not _is_copied(part)]
        reason = _obstacle(head, limit)
        if reason:
            unprotected[head.path] = reason
        elif _is_saved_anew(head, stale) and head.flaw is None:
            for part in stale:
                _copy(part)
    return unprotected


def _is_saved_anew(checkpoint: Checkpoint, stale: list[CheckpointPart]) -> bool:
    """Return whether a save is over. It is not while only some of the files that have copies are new."""
    are_first_versions = not any(os.path.exists(part.path + INTACT_COPY) for part in stale)
    return len(stale) == len(checkpoint.parts) or (bool(stale) and are_first_versions)


def _is_overwritten_unseen(checkpoint: Checkpoint) -> bool:
    """Return whether the script saves over this file each time, where the probe does not see it."""
    shape = checkpoint.main.shape
    has_lasting_name = not (checkpoint.order or shape.epoch or shape.step)
    return has_lasting_name and not checkpoint.writes and checkpoint.tier <= Tier.BEST


def _obstacle(checkpoint: Checkpoint, limit: int) -> str | None:
    """Return why a checkpoint cannot be copied, if it cannot."""
    if checkpoint.main.inside is not None or checkpoint.main.path.endswith(".index"):
        return "it has several files, and the probe does not see them being saved"
    if checkpoint.size > limit:
        return f"the probe does not see it being saved, and it is over checkpoint_copy_max ({format_size(limit)})"
    if _free_bytes(checkpoint.main.path) < _ROOM * checkpoint.size:
        return "there is no room for two versions of it"
    return None


def _is_copied(part: CheckpointPart) -> bool:
    with suppress(FileNotFoundError):
        status = os.stat(part.path + INTACT_COPY)
        return (status.st_size, status.st_mtime) == (part.size, part.modified)
    return False


def _copy(part: CheckpointPart) -> None:
    with files.draft(Path(part.path)) as draft:
        shutil.copy2(part.path, draft)
        # The script may have begun its next save since the file was checked.
        statuses = (os.stat(part.path), draft.stat())
        if all((status.st_size, status.st_mtime) == (part.size, part.modified) for status in statuses):
            draft.replace(part.path + INTACT_COPY)


def _own_copies(scan: Scan) -> list[str]:
    present = filter(os.path.exists, scan.copies)
    return [copy for copy in present if scan.search.is_ours(copy, os.path.getmtime(copy))]


def _drop_orphans(scan: Scan) -> None:
    """Drop the copy of a file that the script has removed, or whose saves the probe now protects."""
    for copy in _own_copies(scan):
        original = copy.removesuffix(INTACT_COPY)
        if not os.path.lexists(original) or original in scan.search.writes.by_path:
            os.unlink(copy)


def keep_earlier(catalog: Catalog, kept: AsideFolder, limit: int) -> None:
    """Copy checkpoints before an attempt, since a script that starts over writes the same names again."""
    room = min(limit, _SHARE_KEPT * _free_bytes(kept.roots[0]))
    recent = [checkpoint for head in catalog.heads for checkpoint in head.series.slice(0, _MOST_KEPT)]
    unseen = [checkpoint for checkpoint in recent if not checkpoint.writes]  # The probe keeps the others.
    for checkpoint in sorted(unseen, key=lambda checkpoint: checkpoint.modified, reverse=True)[:_MOST_KEPT]:
        room -= checkpoint.size
        if room < 0:
            return
        for path in checkpoint.paths:
            target = kept.place_for(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            if os.path.isdir(path):
                shutil.copytree(path, target)
            else:
                shutil.copy2(path, target)


def homes(task: TaskFolder, writes: Writes) -> list[Path]:
    """Return the folders that may hold `previous` and `kept`: the task's own, and hidden ones on other disks."""
    return [task.path, *sorted(Path(folder) for folder in writes.side_folders if folder.endswith(task.beside))]


def make_room(task: TaskFolder, catalog: Catalog) -> None:
    """Give up our copies before the script's next save would fail for them."""
    largest = max(catalog.heads[:_MOST_COPIED], key=lambda head: head.main.size, default=None)
    if largest is None or _free_bytes(largest.main.path) >= 2 * largest.size:
        return
    for copy in _own_copies(catalog.scan):
        os.unlink(copy)
    for home in homes(task, catalog.scan.search.writes):
        files.delete_tree(home / task.kept.name)


def remove_all(task: TaskFolder, scan: Scan, spare_kept: bool) -> None:
    """Remove our copies once the task has completed."""
    for copy in _own_copies(scan):
        os.unlink(copy)
    files.delete_tree(task.autosaves)
    for home in homes(task, scan.search.writes):
        files.delete_tree(home / task.previous.name)
        if not spare_kept:
            files.delete_tree(home / task.kept.name)
        if home != task.path:
            with suppress(OSError):  # It may still hold what was set aside.
                home.rmdir()
