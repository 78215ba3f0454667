"""Fetch again what a purge has taken of a hub's model. The version keeps its number and its path."""

from contextlib import suppress
from pathlib import Path

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common import files
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import InputError
from computeai_hpc.registry.sources import hubs
from computeai_hpc.storage.versions import manifest, summary
from computeai_hpc.storage.versions.draft import Draft
from computeai_hpc.storage.versions.manifest import ManifestEntry
from computeai_hpc.storage.versions.records import Version


def if_purged(site: Site, version: Version, meter: ProgressMeter) -> None:
    """Make a hub's model whole. Any other model is left as it is."""
    store = StoreResolver(site, "models").for_project(version.project)
    content = store.content(version)
    if not version.hub_files or manifest.check(content).is_whole:
        return
    site.create_workspace()
    entries = [ManifestEntry(path, size, digest) for path, (size, digest) in version.hub_files.items()]
    lost = [entry for entry in entries if not _is_intact(content, entry)]
    if lost:
        meter.announce(f"fetching what {version} has lost from {version.source}")
        with Draft(store, version.name, version.content, on_scratch=True) as draft:
            sizes = {entry.path: entry.size for entry in lost}
            arrived = hubs.fetch_files(draft, version.source, sizes, site.environ)
            for entry in lost:
                _check_same(version, entry, arrived / entry.path)
            _move_in(lost, arrived, store.root(version))
            draft.discard()
    # The list comes last, since a file that is newer than the list counts as changed.
    files.replace(content / summary.NAME, summary.summarise(entries))
    with files.draft(content / manifest.NAME) as listing:
        listing.write_bytes(b"".join(map(manifest.encode_line, entries)))
        listing.replace(content / manifest.NAME)


def _is_intact(content: Path, entry: ManifestEntry) -> bool:
    path = content / "files" / entry.path
    with suppress(FileNotFoundError):
        if manifest.is_as_stored(path.stat(), entry, (content / manifest.NAME).stat().st_mtime):
            return True
    return path.is_file() and files.hash_file(path) == entry.digest


def _check_same(version: Version, entry: ManifestEntry, arrived: Path) -> None:
    """Refuse a file that differs from the lost one. A ModelScope revision is a branch, which may have moved on."""
    if not arrived.is_file() or files.hash_file(arrived) != entry.digest:
        raise InputError(
            f"{version} cannot be fetched again",
            f"It has lost {entry.path}, and {version.source} no longer has the same file.",
            f"computeai models add {version.source.rpartition('@')[0]} --name {version.name}, for a new version",
        )


def _move_in(entries: list[ManifestEntry], arrived: Path, root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    files.unlock_tree(root)
    for entry in entries:
        target = root / entry.path
        target.parent.mkdir(parents=True, exist_ok=True)
        (arrived / entry.path).chmod(0o444)
        (arrived / entry.path).replace(target)
    for folder in (root, *filter(Path.is_dir, root.rglob("*"))):
        folder.chmod(0o555)
