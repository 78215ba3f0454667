"""Store frozen code by its content, one archive each, and make working folders from it."""

import hashlib
import io
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from computeai_hpc.common import files, log
from computeai_hpc.storage.snapshots.file_kinds import SOURCE_SUFFIXES
from computeai_hpc.storage.snapshots.project_scan import ProjectFile
from computeai_hpc.storage.workspace.layout import OWN_FOLDER_PREFIX, JobFolder

# tarfile is imported where it is used, because a submit of unchanged code does not need it.
if TYPE_CHECKING:
    from tarfile import TarFile, TarInfo

# An older archive may be purged while the job waits, so a new job gets a new archive.
_SHARED_FOR = 7 * 86400
_DIGEST_LENGTH = 20


def _read_content(project: Path, entry: ProjectFile) -> bytes:
    if entry.kind == "file":
        with suppress(FileNotFoundError):  # It was another program's temporary file.
            return (project / entry.path).read_bytes()
    return b""


def _encode_for_digest(entry: ProjectFile, content: bytes) -> bytes:
    return os.fsencode(f"{entry.path}\0{entry.kind}\0{entry.executable}\0{entry.target}\0{len(content)}\0") + content


def digest(project: Path, entries: list[ProjectFile]) -> str:
    """Return the name of the snapshot that these entries would make."""
    total = hashlib.sha256()
    for entry in entries:
        total.update(_encode_for_digest(entry, _read_content(project, entry)))
    return total.hexdigest()[:_DIGEST_LENGTH]


def archive(job: JobFolder, snapshot: str) -> Path:
    """Return the path of the job's own link to a snapshot."""
    return job.snapshots / f"{snapshot}.tar"


def store(job: JobFolder, project: Path, entries: list[ProjectFile], snapshot: str) -> None:
    """Give a job its archive. Jobs with the same code share one file by hard links, which count who needs it."""
    own = archive(job, snapshot)
    shared = job.workspace.snapshots / own.name
    job.snapshots.mkdir(exist_ok=True)
    if own.exists() or _link_if_recent(shared, own):
        return
    with files.draft(own) as temporary:
        written_digest = _write_archive(temporary, project, entries)
        temporary.rename(own)
    if written_digest != snapshot:
        return  # A log in the project may be growing. This archive is good, but it is not what its name says.
    with log.on_error("cannot share the frozen code with later jobs", OSError), files.draft(shared) as temporary:
        os.link(own, temporary)
        temporary.replace(shared)


def _link_if_recent(shared: Path, own: Path) -> bool:
    # Some file systems have no hard links across folders.
    with log.on_error("cannot link to an earlier job's frozen code", OSError), suppress(FileNotFoundError):
        if time.time() - shared.stat().st_mtime < _SHARED_FOR:
            os.link(shared, own)
            return True
    return False


def _write_archive(path: Path, project: Path, entries: list[ProjectFile]) -> str:
    """Write the archive, and return the digest of what went into it."""
    import tarfile

    kinds = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}
    total = hashlib.sha256()
    with tarfile.open(path, "w") as tar:
        for entry in entries:
            content = _read_content(project, entry)
            total.update(_encode_for_digest(entry, content))
            member = tarfile.TarInfo(entry.path)
            member.type = kinds[entry.kind]
            member.size = len(content)
            member.linkname = entry.target
            member.mode = 0o755 if entry.executable or entry.kind == "folder" else 0o644
            tar.addfile(member, io.BytesIO(content))
    return total.hexdigest()[:_DIGEST_LENGTH]


def release(job: JobFolder) -> None:
    """Drop the job's archives, and the shared name of any that no other job holds."""
    for name in files.names_in(job.snapshots):
        (job.snapshots / name).unlink()
        shared = job.workspace.snapshots / name
        with suppress(FileNotFoundError):
            if shared.stat().st_nlink == 1:
                shared.unlink()


def unpack(job: JobFolder, snapshot: str, folder: Path, modified: float, previous: str | None) -> None:
    """Lay a snapshot over `folder`, in place of the `previous` snapshot. What the job wrote there stays.

    The files get the time `modified`, which must lie before the job's submit.
    """
    import tarfile

    folder.mkdir(parents=True, exist_ok=True)
    submitted = job.spec.stat().st_mtime
    with tarfile.open(archive(job, snapshot)) as tar:
        if previous:
            with tarfile.open(archive(job, previous)) as previous_tar:
                _remove_unchanged(previous_tar, folder, submitted)
        for member in tar:
            _unpack_member(tar, member, folder / member.name, submitted, modified)


def _is_link_to_elsewhere(path: Path) -> bool:
    """Return whether a path is a link, other than one that the probe has pointed at what the job wrote."""
    return path.is_symlink() and not path.readlink().name.startswith(OWN_FOLDER_PREFIX)


def _remove_unchanged(tar: "TarFile", folder: Path, submitted: float) -> None:
    """Remove the files and links of an archive from the folder, but for those that the job has written since."""
    for member in tar:
        path = folder / member.name
        is_frozen_file = member.isfile() and path.is_file() and path.stat().st_mtime < submitted
        is_frozen_link = member.issym() and _is_link_to_elsewhere(path)
        if is_frozen_file or is_frozen_link:
            path.unlink()


def _unpack_member(tar: "TarFile", member: "TarInfo", path: Path, submitted: float, modified: float) -> None:
    if _is_link_to_elsewhere(path):  # Nothing may be written through a link.
        path.unlink()
    if member.isdir():
        path.mkdir(exist_ok=True)
        return
    if member.issym():
        with suppress(FileExistsError):
            path.symlink_to(member.linkname)
        return
    is_written_by_job = path.exists() and path.stat().st_mtime >= submitted
    if is_written_by_job and not member.name.endswith(SOURCE_SUFFIXES):
        return
    if source := tar.extractfile(member):
        _write_whole(source, path, member.mode, modified)


def _write_whole(source: IO[bytes], path: Path, mode: int, modified: float) -> None:
    """Write a file through a draft, since half a file under its own name would pass for one that the job wrote."""
    with files.draft(path) as draft:
        with draft.open("wb") as target:
            shutil.copyfileobj(source, target)
        draft.chmod(mode)
        os.utime(draft, (time.time(), modified))
        draft.replace(path)
