"""The files of a name's earlier versions, which a new version shares by hard links instead of storing them again."""

import os
import time
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.common import log
from computeai_hpc.storage.versions import manifest
from computeai_hpc.storage.versions.manifest import ManifestEntry
from computeai_hpc.storage.versions.version_store import VersionStore

_MOST_VERSIONS = 3  # Only the newest are searched, because the list of each is kept in memory.


class _StoredFile(NamedTuple):
    entry: ManifestEntry
    root: Path  # The folder of its version's files.
    sealed: float  # When that version was finished.


class EarlierFiles:
    def __init__(self, fresh_for: float) -> None:
        """Start with no files. A file older than `fresh_for` seconds is never shared, since a purge may take it."""
        self.by_path: dict[str, ManifestEntry] = {}
        self._by_digest: dict[str, _StoredFile] = {}
        self._not_before = time.time() - fresh_for if fresh_for else 0

    def load(self, store: VersionStore, name: str) -> None:
        """Read the manifests of the newest versions that have files of their own."""
        copies = (version for version in store.versions(name) if not version.linked)
        for version in reversed(list(islice(copies, _MOST_VERSIONS))):
            listing = store.content(version) / manifest.NAME
            root = store.root(version)
            sealed = listing.stat().st_mtime if listing.exists() else 0
            for entry in manifest.read(listing):
                self.add(entry, root, sealed)
                self.by_path[entry.path] = entry

    def add(self, entry: ManifestEntry, root: Path, sealed: float) -> None:
        """Offer one stored file for sharing."""
        self._by_digest[entry.digest] = _StoredFile(entry, root, sealed)

    def link(self, entry: ManifestEntry, folder: int) -> os.stat_result | None:
        """Make the entry a hard link in the open folder, and return its status. Return None if it must be written."""
        stored = self._by_digest.get(entry.digest)
        if stored is None or stored.entry.executable != entry.executable:
            return None
        source = f"{stored.root}/{stored.entry.path}"
        try:
            status = os.stat(source)
            if not manifest.is_as_stored(status, stored.entry, stored.sealed) or status.st_mtime < self._not_before:
                return None
            os.link(source, entry.path, dst_dir_fd=folder)
        except OSError as error:
            # The file may be purged or have too many links, or the file system may have no hard links.
            log.debug("cannot share %s: %s", source, error.strerror)
            return None
        return status
