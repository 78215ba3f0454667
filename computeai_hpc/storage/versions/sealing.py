"""The last steps in making a version: list its files, and make its folders read-only."""

import os
from collections.abc import Container, Iterable
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.storage.versions import manifest, summary
from computeai_hpc.storage.versions.manifest import FOLDER, ManifestEntry


def delete_strays(root: Path, entries: Container[str], folders: Container[str]) -> None:
    """Delete what an interrupted try had copied, and the source no longer has."""
    for top, subfolders, names in os.walk(root, topdown=False):
        for name in names + subfolders:
            path = os.path.relpath(f"{top}/{name}", root)
            if path not in entries and path not in folders:
                files.delete_tree(root / path)


def list_empty_folders(paths: Iterable[str], folders: set[str]) -> dict[str, ManifestEntry]:
    """Return an entry for each folder that holds none of these paths, and no other folder."""
    parents = {path.rpartition("/")[0] for path in (*paths, *folders)}
    return {path: ManifestEntry(path, 0, FOLDER) for path in folders - parents}


def write_listings(content: Path, entries: dict[str, ManifestEntry]) -> None:
    """Write the manifest and the summary of a version."""
    in_order = [entries[path] for path in sorted(entries)]
    with (content / manifest.NAME).open("wb") as listing:
        listing.writelines(map(manifest.encode_line, in_order))
    files.replace(content / summary.NAME, summary.summarise(in_order))


def lock_folders(root: Path, folders: Iterable[str]) -> None:
    """Make the folders read-only, so that a job cannot leave its caches in a version."""
    for path in folders:
        (root / path).chmod(0o555)


def open_to_members(content: Path, root: Path, new_files: Iterable[ManifestEntry]) -> None:
    """Let a project's members read a version, whatever the umask. A folder further up keeps strangers out."""
    for entry in new_files:
        if entry.digest:  # A file without a digest is not ours.
            os.chmod(f"{root}/{entry.path}", entry.mode)
    (content / manifest.NAME).chmod(0o644)
    (content / summary.NAME).chmod(0o644)
    content.chmod(0o755)
