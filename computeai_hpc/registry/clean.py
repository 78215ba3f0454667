"""Measure the workspace, and delete what nothing uses."""

import os
import stat
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import get_args

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.errors import printable
from computeai_hpc.jobs.images import Images
from computeai_hpc.jobs.status import job_state
from computeai_hpc.registry.tools import environments
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.versions import draft, sent
from computeai_hpc.storage.versions.records import Kind
from computeai_hpc.storage.versions.version_store import VersionStore
from computeai_hpc.storage.workspace import runtime_bundle
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords
from computeai_hpc.storage.workspace.layout import JobFolder, Workspace

_SETTLED_AFTER = 3600  # Anything younger may belong to a command that is at work.
_LinkCounts = Counter[tuple[int, int]]  # This counts the names that have been seen of each file, by device and inode.


class WorkspacePart(msgspec.Struct, frozen=True):
    name: str
    path: str
    size: int
    inodes: int


class Cleaning(msgspec.Struct, frozen=True, kw_only=True):
    parts: list[WorkspacePart]  # These are measured after any deletion.
    size: int
    inodes: int
    unused: list[WorkspacePart]
    deleted: bool


def _stat_tree(path: Path) -> Iterator[os.stat_result]:
    """Yield the status of a path and of everything under it, without following links."""
    with suppress(FileNotFoundError):
        yield path.lstat()
    if path.is_symlink():
        return
    for top, subfolders, names in os.walk(path):
        for name in subfolders + names:
            with suppress(FileNotFoundError):
                yield os.lstat(f"{top}/{name}")


def _measure(name: str, paths: list[Path], links_seen: _LinkCounts, at_last_link: bool = False) -> WorkspacePart:
    """Measure some paths. A file with several names counts once: at its first name, or at the last, which frees it."""
    size = 0
    inodes = 0
    for path in paths:
        for status in _stat_tree(path):
            if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
                key = status.st_dev, status.st_ino
                links_seen[key] += 1
                if links_seen[key] != (status.st_nlink if at_last_link else 1):
                    continue
            size += status.st_blocks * 512
            inodes += 1
    return WorkspacePart(name, printable(str(paths[0])), size, inodes)


def _is_settled(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - path.lstat().st_mtime > _SETTLED_AFTER
    return False


def _list_paths_of_job(job: JobFolder) -> list[str]:
    """Return a job's project and the words of its command, which may be paths."""
    with log.on_error(f"the records of job {job.id} are damaged", DamagedJobError):
        plan = next(JobRecords(job).task_records()).plan
        return [plan.code.project, *plan.program.argv]
    return []


def _list_served_paths(workspace: Workspace) -> set[str]:
    ids = files.names_in(workspace.durable / "deployments")
    folders = (DeploymentFolder(workspace, name) for name in ids)
    return {folder.revision(number).path for folder in folders for number in folder.revision_numbers()}


def _list_store_folders(store: VersionStore) -> list[Path]:
    return list(dict.fromkeys((store.store, store.scratch_store)))


def _find_unused(site: Site) -> Iterator[tuple[str, Path]]:
    """Yield each path that is known to be unused, after a description.

    A folder that no record mentions is not among them, since it may be all that is left of a dataset.
    """
    workspace = site.workspace
    for kind in get_args(Kind):
        yield from _find_unused_versions(VersionStore(workspace, kind))
    yield from _find_unused_uploads(site)
    yield from _find_unused_images(site)
    for path in workspace.snapshots.glob("*.tar"):
        with suppress(FileNotFoundError):
            if path.stat().st_nlink == 1:
                yield "frozen code that no job has", path
    yield from _find_unused_programs(site)
    for folder in (workspace.jobs, workspace.toolkits, workspace.snapshots, workspace.cache, workspace.root / "images"):
        drafts = folder.glob(f"{files.DRAFT_PREFIX}*")
        yield from (("a killed command's files", path) for path in drafts if _is_settled(path))


def _find_unused_versions(store: VersionStore) -> Iterator[tuple[str, Path]]:
    drafts = (path for folder in _list_store_folders(store) for path in folder.glob(".draft-*"))
    yield from (("an interrupted add", path) for path in drafts if draft.is_abandoned(path))
    for name in store.names():
        for version in store.history(name):
            if version.removed and store.content(version).exists():
                yield f"the rest of {version}", store.content(version)


def _find_unused_uploads(site: Site) -> Iterator[tuple[str, Path]]:
    workspace = site.workspace
    used = _list_served_paths(workspace)
    for job in workspace.all_jobs():
        used.update(_list_paths_of_job(job))
    for name in files.names_in(workspace.uploads):
        place = workspace.uploads / name
        # Jobs link to data in an upload, or run there. A Triton repository is served from there.
        is_used = any(path.startswith(f"{place}/") for path in used)
        if not is_used and _is_settled(place / sent.JOURNAL) and sent.holds_nothing_else(place):
            yield "files from a laptop", place


def _find_unused_images(site: Site) -> Iterator[tuple[str, Path]]:
    images = Images(site)
    replaced = [path for path in images.unnamed() if _is_settled(path)]
    in_use = images.users() if replaced else {}
    yield from (("an image that a later pull replaced", path) for path in replaced if str(path) not in in_use)


def _find_unused_programs(site: Site) -> Iterator[tuple[str, Path]]:
    workspace = site.workspace
    live = list(job_state.list_live_tasks(site))
    needed = {history.submission.toolkit for history in live} | {runtime_bundle.locate(workspace).name}
    if None not in needed:  # A job that does not name its copy of computeai may need any of them.
        for name in files.names_in(workspace.toolkits):
            if name not in needed and _is_settled(workspace.toolkits / name):
                yield "another version of computeai", workspace.toolkits / name
    # A job that began before its tool was set up again still runs from the old folder.
    if not live:
        replaced = filter(_is_settled, environments.unlinked(workspace))
        yield from (("a tool that was replaced, or never finished", path) for path in replaced)


def _measure_workspace(workspace: Workspace) -> list[WorkspacePart]:
    paths_by_part = {
        "datasets": [VersionStore(workspace, "datasets").store, workspace.datasets],
        "shared code": [VersionStore(workspace, "code").store, workspace.code],
        "models": _list_store_folders(VersionStore(workspace, "models")),
        "checkpoints": [workspace.checkpoints],
        "jobs": [workspace.jobs, workspace.snapshots],
    }
    links_seen = _LinkCounts()
    parts = [_measure(name, paths, links_seen) for name, paths in paths_by_part.items()]
    counted = {"store", *(path.name for paths in paths_by_part.values() for path in paths)}
    roots = dict.fromkeys((workspace.root, workspace.durable))
    others = [root / name for root in roots for name in files.names_in(root) if name not in counted]
    if others:
        rest = _measure("the rest", others, links_seen)
        parts.append(msgspec.structs.replace(rest, path=str(workspace.root)))
    return parts


def clean(site: Site, dry_run: bool) -> Cleaning:
    """Delete what nothing uses, unless this is a dry run. Return that, and the sizes of the workspace's parts."""
    unused = list(_find_unused(site))
    links_seen = _LinkCounts()
    freed = [_measure(name, [path], links_seen, at_last_link=True) for name, path in unused]
    if not dry_run:
        for _, path in unused:
            files.delete_tree(path)
    parts = _measure_workspace(site.workspace)
    return Cleaning(
        parts=parts,
        size=sum(part.size for part in parts),
        inodes=sum(part.inodes for part in parts),
        unused=freed,
        deleted=not dry_run,
    )
