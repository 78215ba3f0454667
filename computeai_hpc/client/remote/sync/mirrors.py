"""Keep copies of a laptop's folders on the cluster, so that only what has changed is sent again.

A journal beside each copy lists what the laptop has sent. An entry's digest is the kind of its item, and its stamp is
the laptop's stamp, a bar, and the time of the copy here.
"""

import os
import re
import time
from pathlib import Path

from computeai_hpc.client.remote.rpc.messages import MirrorRequest
from computeai_hpc.client.remote.rpc.streams import Stream
from computeai_hpc.client.remote.sync import transfer
from computeai_hpc.client.remote.sync.transfer import TransferItem
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.storage.snapshots import git
from computeai_hpc.storage.versions import manifest, purge, sent
from computeai_hpc.storage.versions.manifest import LINK, ManifestEntry
from computeai_hpc.storage.workspace.layout import Workspace

Journal = dict[str, ManifestEntry]


def update(stream: Stream, site: Site, request: MirrorRequest) -> str:
    """Bring a copy up to date, and return its folder.

    Jobs write there too, so only what is still as the laptop sent it is ever deleted or replaced.
    """
    place = site.create_workspace().uploads / request.key
    root = place / request.name
    journal_file = place / sent.JOURNAL
    items = stream.get(list[TransferItem])
    transfer.check_paths(items)
    root.mkdir(parents=True, exist_ok=True)
    journal = {entry.path: entry for entry in manifest.read(journal_file)}
    _delete_withdrawn(root, journal, items)
    missing = _find_missing(root, journal, items, purge.fresh_for(site.profile.purge_days))
    for index in missing:
        item = items[index]
        _set_aside_if_changed(root / item.path, item, journal.get(item.path))
    with files.draft(journal_file) as draft:
        draft.write_bytes(b"".join(map(manifest.encode_line, journal.values())))
        draft.replace(journal_file)
    with journal_file.open("ab") as file:

        def record_arrival(item: TransferItem) -> None:
            written = os.lstat(f"{root}/{item.path}").st_mtime_ns
            file.write(manifest.encode_line(ManifestEntry(item.path, item.size, item.kind, f"{item.stamp}|{written}")))

        transfer.receive(stream, root, items, missing, ProgressMeter(None), record_arrival)
    if request.origin:
        files.replace(root / git.ORIGIN, request.origin)
    return str(root)


def _delete_withdrawn(root: Path, journal: Journal, items: list[TransferItem]) -> None:
    """Delete what the laptop no longer has, and take that out of the journal."""
    kinds = {item.path: item.kind for item in items}
    # What is not sent this time stays, since an earlier job may have asked for it.
    unsent = tuple(f"{item.path}/" for item in items if item.kind == "unsent")
    for path in sorted(journal, reverse=True):  # A folder comes after its files.
        if kinds.get(path) == journal[path].digest or f"{path}/".startswith(unsent):
            continue
        entry = journal.pop(path)
        try:
            _delete_if_as_sent(root / path, entry)
        except OSError as error:  # A folder stays if a job has written there.
            log.debug("%s is kept: %s", root / path, error.strerror)


def _delete_if_as_sent(path: Path, entry: ManifestEntry) -> None:
    if not sent.is_as_sent(path, entry):
        return
    if entry.digest == "folder":
        path.rmdir()
    else:
        path.unlink()


def _find_missing(root: Path, journal: Journal, items: list[TransferItem], fresh_for: float) -> list[int]:
    """Return the positions of the items to ask for. A file that is near its purge is asked for again."""
    not_before = time.time() - fresh_for if fresh_for else 0
    return [
        index
        for index, item in enumerate(items)
        if item.kind != "unsent" and not _is_current(root, item, journal.get(item.path), not_before)
    ]


def _is_current(root: Path, item: TransferItem, entry: ManifestEntry | None, not_before: float) -> bool:
    """Return whether the item need not be sent. What a job has written stays until the laptop's file changes too."""
    if entry is None or entry.stamp.rpartition("|")[0] != item.stamp:
        return False
    try:
        status = os.lstat(f"{root}/{item.path}")
    except OSError:  # The item is asked for, and writing it reports any lasting fault.
        return False
    return item.kind != "file" or status.st_mtime >= not_before


def _set_aside_if_changed(path: Path, item: TransferItem, entry: ManifestEntry | None) -> None:
    """Rename a file that a job has written, before the laptop's takes its place."""
    if not os.path.lexists(path) or (item.kind == "folder" and path.is_dir()):
        return
    if entry and sent.is_as_sent(path, entry):
        return
    path.rename(path.with_name(f"{path.name}.from-cluster-{time.strftime('%Y%m%d-%H%M%S')}"))


def drop(workspace: Workspace, key: str) -> None:
    """Delete a copy that is no longer needed."""
    if re.fullmatch(r"\w+", key):
        files.delete_tree(workspace.uploads / key)


def find_origin(folder: str) -> tuple[git.Origin, str] | None:
    """Return the laptop's project that a folder was copied from, and the folder's path within that project."""
    root = git.find_root(Path(folder))
    if root is None:
        return None
    origin = files.read_if_whole(root / git.ORIGIN, git.Origin)
    if origin is None:
        return None
    return origin, os.path.relpath(folder, root)


def send_version(stream: Stream, root: str, entries: list[ManifestEntry]) -> None:
    """Send the files of a stored version to the laptop, and check each against the manifest."""
    stream.put(entries)
    items = [_describe_entry(entry) for entry in entries]
    sources = [f"{root}/{entry.path}" for entry in entries]
    transfer.send(stream, items, sources, ProgressMeter(None), stamps_are_digests=True)


def _describe_entry(entry: ManifestEntry) -> TransferItem:
    item = TransferItem(entry.path, "file", entry.size, entry.digest.removeprefix(LINK), entry.executable)
    if entry.is_file:
        return item
    return item._replace(kind="link" if entry.digest.startswith(LINK) else "folder")
