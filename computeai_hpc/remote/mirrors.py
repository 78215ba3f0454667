"""On the cluster: copies of a laptop's folders, so that only what has changed is sent again."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from computeai_hpc.remote import transfer
from computeai_hpc.remote.streams import Stream
from computeai_hpc.remote.transfer import Item
from computeai_hpc.store import manifest
from computeai_hpc.store.progress import Meter
from computeai_hpc.workspace import files, git
from computeai_hpc.workspace.layout import Workspace


def _is_there(root: Path, item: Item, stamp: str | None, not_before: float) -> bool:
    with suppress(OSError):
        status = os.lstat(f"{root}/{item.path}")
        return stamp == item.stamp and (
            item.kind != "file" or (status.st_size == item.size and status.st_mtime >= not_before)
        )
    return False


def take(stream: Stream, workspace: Workspace, key: str, name: str, origin: git.Origin | None, fresh_for: float) -> str:
    """Only what came from the laptop is ever deleted: a job may run here in place."""
    place = workspace.uploads / key
    root, journal, items = place / name, place / ".sent", transfer.checked(stream.get())
    root.mkdir(parents=True, exist_ok=True)
    had, kinds = {entry.path: entry for entry in manifest.read(journal)}, {item.path: item.kind for item in items}
    for path in sorted((path for path, entry in had.items() if kinds.get(path) != entry.digest), reverse=True):
        with suppress(OSError):
            (root / path).rmdir() if had[path].digest == "folder" else (root / path).unlink()
        del had[path]
    not_before = time.time() - fresh_for if fresh_for else 0
    lacking = [
        at
        for at, i in enumerate(items)
        if not _is_there(root, i, had[i.path].stamp if i.path in had else None, not_before)
    ]
    for at in lacking:
        had.pop(items[at].path, None)
    with files.draft(journal) as draft:
        draft.write_bytes(b"".join(map(manifest.line_of, had.values())))
        draft.replace(journal)
    with journal.open("ab") as noted:
        transfer.receive(
            stream,
            root,
            items,
            lacking,
            Meter(None),
            lambda i: noted.write(manifest.line_of(manifest.Entry(i.path, i.size, i.kind, i.stamp))),
        )
    if origin:
        files.replace(root / git.ORIGIN, origin)
    return str(root)


def drop(workspace: Workspace, key: str) -> None:
    if re.fullmatch(r"\w+", key):
        files.delete_tree(workspace.uploads / key)


def origin_of(folder: str) -> tuple[git.Origin, str] | None:
    """And where in that project the folder is."""
    root = git.find_root(Path(folder))
    origin = files.read(root / git.ORIGIN, git.Origin) if root else None
    return (origin, os.path.relpath(folder, root)) if origin and root else None
