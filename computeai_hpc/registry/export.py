"""Copy a version's files out."""

import hashlib
import os
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.storage.versions.draft import CHUNK
from computeai_hpc.storage.versions.manifest import FOLDER, LINK, ManifestEntry
from computeai_hpc.storage.versions.records import Version

_LEAVE_OUT = "add it again, or leave that file out with --only"


def find_missing(root: Path, entries: list[ManifestEntry], folder: Path, force: bool) -> list[ManifestEntry]:
    """Return the entries that an earlier try has not copied to the folder. Refuse if something is in their way."""
    missing = [entry for entry in entries if not _is_copied(root, entry, folder / entry.path)]
    for entry in missing:
        if entry.digest != FOLDER:
            _check_can_be_file(folder / entry.path)
    for entry in missing:
        if not force and os.path.lexists(folder / entry.path):
            title = f"{folder / entry.path} exists, and differs"
            raise InputError(title, "Nothing was copied.", "another folder, or --force")
    return missing


def _check_can_be_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder", "Nothing was copied.", "another folder")
    nearest_existing = next(above for above in path.parents if os.path.lexists(above))
    if not nearest_existing.is_dir():
        raise InputError(f"{path} would be inside a file", "Nothing was copied.", "another folder")


def copy_out(
    version: Version, root: Path, entries: list[ManifestEntry], folder: Path, force: bool, meter: ProgressMeter
) -> None:
    """Copy some of a version's files from its root to a folder, and check each against the manifest."""
    missing = find_missing(root, entries, folder, force)
    meter.begin("copying", sum(entry.size for entry in missing))
    for entry in missing:
        target = folder / entry.path
        if entry.digest == FOLDER:
            target.mkdir(parents=True, exist_ok=True)
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        with files.draft(target) as temporary:
            if entry.is_file:
                _copy_file(version, entry, root / entry.path, temporary, meter)
            else:
                temporary.symlink_to(entry.digest.removeprefix(LINK))
            temporary.replace(target)


def _is_copied(root: Path, entry: ManifestEntry, target: Path) -> bool:
    if entry.digest == FOLDER:
        return target.is_dir()
    if not entry.is_file:
        return target.is_symlink() and LINK + os.readlink(target) == entry.digest
    if not target.is_file() or target.stat().st_size != entry.size:
        return False
    return files.hash_file(target) == (entry.digest or files.hash_file(root / entry.path))


def _copy_file(version: Version, entry: ManifestEntry, source: Path, target: Path, meter: ProgressMeter) -> None:
    if not source.exists():
        raise ComputeAIError(f"{entry.path} is missing from {version}", "A purge may have taken it.", _LEAVE_OUT)
    digest = hashlib.sha256()
    with source.open("rb") as original, target.open("wb") as copy:
        while data := original.read(CHUNK):
            digest.update(data)
            meter.advance(copy.write(data))
    if entry.digest not in ("", digest.hexdigest()):
        raise ComputeAIError(f"{entry.path} in {version} has been altered since it was stored", fix=_LEAVE_OUT)
    if entry.executable:
        target.chmod(target.stat().st_mode | 0o100)
