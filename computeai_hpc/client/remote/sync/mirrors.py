"""On the cluster: copies of a laptop's folders, so that only what has changed is sent again."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from computeai_hpc.client.remote.rpc.streams import Stream
from computeai_hpc.client.remote.sync import transfer
from computeai_hpc.client.remote.sync.transfer import TransferItem
from computeai_hpc.common import files
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.storage.snapshots import git
from computeai_hpc.storage.versions import manifest, sent
from computeai_hpc.storage.versions.manifest import ManifestEntry
from computeai_hpc.storage.workspace.layout import Workspace


def _is_there(root: Path, item: TransferItem, entry: ManifestEntry | None, not_before: float) -> bool:
    """What a job has written since stays, until the laptop's file changes too."""
    with suppress(OSError):
        status = os.lstat(f"{root}/{item.path}")
        is_current = entry is not None and entry.stamp.rpartition("|")[0] == item.stamp
        return is_current and (item.kind != "file" or status.st_mtime >= not_before)
    return False


def _make_way(path: Path, item: TransferItem, entry: ManifestEntry | None) -> None:
    if (
        os.path.lexists(path)
        and not (item.kind == "folder" and path.is_dir())
        and not (entry and sent.is_as_sent(path, entry))
    ):
        path.rename(path.with_name(f"{path.name}.from-cluster-{time.strftime('%Y%m%d-%H%M%S')}"))


def take(stream: Stream, workspace: Workspace, key: str, name: str, origin: git.Origin | None, fresh_for: float) -> str:
    """Only what is still as the laptop sent it is ever deleted or replaced: jobs write here too."""
    place = workspace.uploads / key
    root, journal, named = place / name, place / sent.JOURNAL, transfer.checked(stream.get())
    root.mkdir(parents=True, exist_ok=True)
    had, kinds = {entry.path: entry for entry in manifest.read(journal)}, {item.path: item.kind for item in named}
    unsent = tuple(f"{item.path}/" for item in named if item.kind == "unsent")  # an earlier job may have asked for it
    for path in sorted((path for path, entry in had.items() if kinds.get(path) != entry.digest), reverse=True):
        if not f"{path}/".startswith(unsent):
            with suppress(OSError):
                if sent.is_as_sent(root / path, entry := had.pop(path)):
                    (root / path).rmdir() if entry.digest == "folder" else (root / path).unlink()
    not_before = time.time() - fresh_for if fresh_for else 0
    lacking = [
        at for at, i in enumerate(named) if i.kind != "unsent" and not _is_there(root, i, had.get(i.path), not_before)
    ]
    for item in (named[at] for at in lacking):
        _make_way(root / item.path, item, had.get(item.path))
    with files.draft(journal) as draft:
        draft.write_bytes(b"".join(map(manifest.line_of, had.values())))
        draft.replace(journal)

    def note(item: TransferItem) -> None:
        stamp = f"{item.stamp}|{os.lstat(f'{root}/{item.path}').st_mtime_ns}"
        noted.write(manifest.line_of(ManifestEntry(item.path, item.size, item.kind, stamp)))

    with journal.open("ab") as noted:
        transfer.receive(stream, root, named, lacking, ProgressMeter(None), note)
    if origin:
        files.replace(root / git.ORIGIN, origin)
    return str(root)


def drop(workspace: Workspace, key: str) -> None:
    if re.fullmatch(r"\w+", key):
        files.delete_tree(workspace.uploads / key)


def origin_of(folder: str) -> tuple[git.Origin, str] | None:
    """And where in that project the folder is."""
    root = git.find_root(Path(folder))
    origin = files.read_if_whole(root / git.ORIGIN, git.Origin) if root else None
    return (origin, os.path.relpath(folder, root)) if origin and root else None
