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


def find_missing(root: Path, entries: list[ManifestEntry], folder: Path, force: bool) -> list[ManifestEntry]:
    """What an earlier try has copied is passed over."""
    wanted = [entry for entry in entries if not _is_there(root, entry, folder / entry.path)]
    for path in (folder / entry.path for entry in wanted if entry.digest != FOLDER):
        if path.is_dir() or not next(above for above in path.parents if os.path.lexists(above)).is_dir():
            problem = "is a folder" if path.is_dir() else "would be inside a file"
            raise InputError(f"{path} {problem}", "Nothing was copied.", "another folder")
    if not force and (taken := next((e.path for e in wanted if os.path.lexists(folder / e.path)), None)):
        raise InputError(f"{folder / taken} exists, and differs", "Nothing was copied.", "another folder, or --force")
    return wanted


def copy_out(
    version: Version, root: Path, entries: list[ManifestEntry], folder: Path, force: bool, meter: ProgressMeter
) -> None:
    wanted = find_missing(root, entries, folder, force)
    meter.begin("copying", sum(entry.size for entry in wanted))
    for entry in wanted:
        _copy(version, root, entry, folder / entry.path, meter)


def _is_there(root: Path, entry: ManifestEntry, target: Path) -> bool:
    if not entry.is_file:
        return (
            target.is_dir()
            if entry.digest == FOLDER
            else target.is_symlink() and LINK + os.readlink(target) == entry.digest
        )
    if not target.is_file() or target.stat().st_size != entry.size:
        return False
    return files.digest_of(target) == (entry.digest or files.digest_of(root / entry.path))


def _copy(version: Version, root: Path, entry: ManifestEntry, target: Path, meter: ProgressMeter) -> None:
    (target if entry.digest == FOLDER else target.parent).mkdir(parents=True, exist_ok=True)
    if entry.digest == FOLDER:
        return
    with files.draft(target) as temporary:
        if entry.is_file:
            digest, fix = hashlib.sha256(), "add it again, or leave that file out with --only"
            if not (root / entry.path).exists():
                raise ComputeAIError(f"{entry.path} is missing from {version}", "A purge may have taken it.", fix)
            with (root / entry.path).open("rb") as source, temporary.open("wb") as copy:
                while data := source.read(CHUNK):
                    digest.update(data)
                    meter.advance(copy.write(data))
            if entry.digest not in ("", digest.hexdigest()):
                raise ComputeAIError(f"{entry.path} in {version} has been altered since it was stored", fix=fix)
            if entry.executable:
                temporary.chmod(temporary.stat().st_mode | 0o100)
        else:
            temporary.symlink_to(entry.digest.removeprefix(LINK))
        temporary.replace(target)
