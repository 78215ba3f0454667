"""What the workspace takes, and what of that nothing uses."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import get_args

import msgspec

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import printable
from computeai_hpc.jobs.images import Images
from computeai_hpc.jobs.status import job_state
from computeai_hpc.registry.tools import environments
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.versions import draft, sent
from computeai_hpc.storage.versions.records import Kind
from computeai_hpc.storage.versions.version_store import VersionStore
from computeai_hpc.storage.workspace import runtime_bundle
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder

_SETTLED_AFTER = 3600  # anything younger may belong to a command that is at work


class WorkspacePart(msgspec.Struct, frozen=True):
    name: str
    path: str
    size: int
    inodes: int


class Cleaning(msgspec.Struct, frozen=True, kw_only=True):
    parts: list[WorkspacePart]  # as they are now
    size: int
    inodes: int
    unused: list[WorkspacePart]
    deleted: bool


def _statuses(path: Path) -> Iterator[os.stat_result]:
    with suppress(FileNotFoundError):
        yield path.lstat()
    for top, subfolders, names in () if path.is_symlink() else os.walk(path):
        for name in subfolders + names:
            with suppress(FileNotFoundError):
                yield os.lstat(f"{top}/{name}")


def _measure(
    name: str, paths: Iterable[Path], links_seen: dict[tuple[int, int], int], all_links: bool = False
) -> WorkspacePart:
    """A file with several names counts once: at its first, or with `all_links` at its last, which frees it."""
    size, inodes, listed = 0, 0, list(paths)
    for status in (status for path in listed for status in _statuses(path)):
        if status.st_nlink > 1 and status.st_mode & 0o170000 != 0o040000:
            key = status.st_dev, status.st_ino
            links_seen[key] = links_seen.get(key, 0) + 1
            if links_seen[key] != (status.st_nlink if all_links else 1):
                continue
        size, inodes = size + status.st_blocks * 512, inodes + 1
    return WorkspacePart(name, printable(str(listed[0])), size, inodes)


def _is_settled(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - path.lstat().st_mtime > _SETTLED_AFTER
    return False


def _first_of(job: JobFolder) -> list[TaskRecords]:
    with suppress(DamagedJobError):
        return [next(JobRecords(job).histories())]
    return []


def _served(site: Site) -> set[str]:
    ids = files.names_in(site.workspace.durable / "deployments")
    folders = (DeploymentFolder(site.workspace, name) for name in ids)
    return {folder.revision(number).path for folder in folders for number in folder.revision_numbers()}


def _stores(shelf: VersionStore) -> list[Path]:
    return list(dict.fromkeys((shelf.store, shelf.scratch_store)))


def _unused(site: Site) -> Iterator[tuple[str, Path]]:
    """Only what is known to be so: a folder that no record mentions may be all that is left of a dataset."""
    workspace = site.workspace
    for kind in get_args(Kind):
        yield from _unused_versions(VersionStore(workspace, kind))
    yield from _unused_uploads(site)
    yield from _unused_images(site)
    for path in workspace.snapshots.glob("*.tar"):
        with suppress(FileNotFoundError):
            if path.stat().st_nlink == 1:
                yield "frozen code that no job has", path
    yield from _unused_programs(site)
    for folder in (workspace.jobs, workspace.toolkits, workspace.snapshots, workspace.cache, workspace.root / "images"):
        yield from (("a killed command's files", path) for path in folder.glob(".tmp-*") if _is_settled(path))


def _unused_versions(shelf: VersionStore) -> Iterator[tuple[str, Path]]:
    drafts = (path for store in _stores(shelf) for path in store.glob(".draft-*"))
    yield from (("an interrupted add", path) for path in drafts if draft.is_abandoned(path))
    for name in shelf.names():
        for version in shelf.history(name):
            if version.removed and shelf.content(version).exists():
                yield f"the rest of {version}", shelf.content(version)


def _unused_uploads(site: Site) -> Iterator[tuple[str, Path]]:
    workspace = site.workspace
    plans = [history.plan for job in workspace.all_jobs() for history in _first_of(job)]
    used = {path for plan in plans for path in (plan.code.project, *plan.program.argv)} | _served(site)
    for place in (workspace.uploads / name for name in files.names_in(workspace.uploads)):
        # Jobs link to data there, or run there; and a repository is served from there.
        is_used = any(path.startswith(f"{place}/") for path in used)
        if not is_used and _is_settled(place / sent.JOURNAL) and sent.holds_nothing_else(place):
            yield "files from a laptop", place


def _unused_images(site: Site) -> Iterator[tuple[str, Path]]:
    images = Images(site)
    replaced = [path for path in images.unnamed() if _is_settled(path)]
    in_use = images.users() if replaced else {}
    yield from (("an image that a later pull replaced", path) for path in replaced if str(path) not in in_use)


def _unused_programs(site: Site) -> Iterator[tuple[str, Path]]:
    workspace = site.workspace
    live = list(job_state.live_tasks(site))
    needed = {history.submission.toolkit for history in live} | {runtime_bundle.locate(workspace).name}
    for name in files.names_in(workspace.toolkits) if None not in needed else ():
        if name not in needed and _is_settled(workspace.toolkits / name):
            yield "another version of computeai", workspace.toolkits / name
    # A job that began before its tool was set up again still runs from the old folder.
    if not live:
        replaced = filter(_is_settled, environments.unlinked(workspace))
        yield from (("a tool that was replaced, or never finished", path) for path in replaced)


def clean(site: Site, dry_run: bool) -> Cleaning:
    workspace, unused = site.workspace, list(_unused(site))
    freed: dict[tuple[int, int], int] = {}
    listed = [_measure(name, [path], freed, all_links=True) for name, path in unused]
    for _, path in () if dry_run else unused:
        files.delete_tree(path)
    datasets, code, models = (VersionStore(workspace, kind) for kind in get_args(Kind))
    named = {
        "datasets": [datasets.store, workspace.datasets],
        "shared code": [code.store, workspace.code],
        "models": _stores(models),
        "checkpoints": [workspace.checkpoints],
        "jobs": [workspace.jobs, workspace.snapshots],
    }
    taken = {"store", *(path.name for paths in named.values() for path in paths)}
    roots = dict.fromkeys((workspace.root, workspace.durable))
    named["the rest"] = [root / name for root in roots for name in files.names_in(root) if name not in taken]
    seen: dict[tuple[int, int], int] = {}
    parts = [_measure(name, paths, seen) for name, paths in named.items() if paths]
    parts = [msgspec.structs.replace(p, path=str(workspace.root)) if p.name == "the rest" else p for p in parts]
    size, inodes = sum(part.size for part in parts), sum(part.inodes for part in parts)
    return Cleaning(parts=parts, size=size, inodes=inodes, unused=listed, deleted=not dry_run)
