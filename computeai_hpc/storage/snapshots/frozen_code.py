"""Store frozen code by its content, one archive each, and make working folders from it."""

import hashlib
import io
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.storage.snapshots.project_scan import SOURCE, ProjectFile
from computeai_hpc.storage.workspace.layout import JobFolder

# An older archive may be purged while the job waits, so a new job gets a new one.
_SHARED_FOR = 7 * 86400


def _content(project: Path, entry: ProjectFile) -> bytes:
    with suppress(FileNotFoundError):  # another program's temporary file
        return (project / entry.path).read_bytes() if entry.kind == "file" else b""
    return b""


def _describe(entry: ProjectFile, content: bytes) -> bytes:
    return os.fsencode(f"{entry.path}\0{entry.kind}\0{entry.executable}\0{entry.target}\0{len(content)}\0")


def digest(project: Path, entries: list[ProjectFile]) -> str:
    total = hashlib.sha256()
    for entry in entries:
        content = _content(project, entry)
        total.update(_describe(entry, content) + content)
    return total.hexdigest()[:20]


def archive(job: JobFolder, snapshot: str) -> Path:
    return job.snapshots / f"{snapshot}.tar"


def store(job: JobFolder, project: Path, entries: list[ProjectFile], snapshot: str) -> None:
    """The job holds a hard link to the shared archive, so the link count says who still needs it."""
    own = archive(job, snapshot)
    shared = job.workspace.snapshots / own.name
    job.snapshots.mkdir(exist_ok=True)
    if own.exists():
        return
    # No such archive yet, or a file system without hard links across folders.
    with suppress(OSError):
        if time.time() - shared.stat().st_mtime < _SHARED_FOR:
            os.link(shared, own)
            return
    with files.draft(own) as temporary:
        unchanged = _write(temporary, project, entries) == snapshot
        temporary.rename(own)
    if not unchanged:  # a log in the project may be growing; this copy is good, but not what its name says
        return
    with suppress(OSError), files.draft(shared) as temporary:
        os.link(own, temporary)
        temporary.replace(shared)


def _write(path: Path, project: Path, entries: list[ProjectFile]) -> str:
    import tarfile

    kinds = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}
    total = hashlib.sha256()
    with tarfile.open(path, "w") as tar:
        for entry in entries:
            content = _content(project, entry)
            total.update(_describe(entry, content) + content)
            member = tarfile.TarInfo(entry.path)
            member.type, member.size, member.linkname = kinds[entry.kind], len(content), entry.target
            member.mode = 0o755 if entry.executable or entry.kind == "folder" else 0o644
            tar.addfile(member, io.BytesIO(content))
    return total.hexdigest()[:20]


def release(job: JobFolder) -> None:
    """Drop the job's archives, and the shared name of any that no other job holds."""
    for name in files.names_in(job.snapshots):
        (job.snapshots / name).unlink()
        shared = job.workspace.snapshots / name
        with suppress(FileNotFoundError):
            if shared.stat().st_nlink == 1:
                shared.unlink()


def _is_link_to_elsewhere(path: Path) -> bool:
    """Tell a link from one that the probe has pointed at the task's own folder, which holds what the job wrote."""
    return path.is_symlink() and not path.readlink().name.startswith(".own-")


def unpack(job: JobFolder, snapshot: str, folder: Path, modified: float, previous: str | None) -> None:
    """Lay the snapshot over `folder`, in place of the `previous` one. What the job wrote there stays."""
    import tarfile

    folder.mkdir(parents=True, exist_ok=True)
    born = job.spec.stat().st_mtime
    with tarfile.open(archive(job, snapshot)) as tar:
        if previous:
            with tarfile.open(archive(job, previous)) as old:
                for member in old:
                    path = folder / member.name
                    unchanged = member.isfile() and path.is_file() and path.stat().st_mtime < born
                    if unchanged or (member.issym() and _is_link_to_elsewhere(path)):
                        path.unlink()
        for member in tar:
            path = folder / member.name
            if _is_link_to_elsewhere(path):  # Nothing is written through one.
                path.unlink()
            if member.isdir():
                path.mkdir(exist_ok=True)
            elif member.issym():
                with suppress(FileExistsError):
                    path.symlink_to(member.linkname)
            elif path.exists() and path.stat().st_mtime >= born and not member.name.endswith(SOURCE):
                continue
            elif source := tar.extractfile(member):
                # Half a file under its own name would pass for one that the job has written.
                with files.draft(path) as draft:
                    with draft.open("wb") as target:
                        shutil.copyfileobj(source, target)
                    draft.chmod(member.mode)
                    os.utime(draft, (time.time(), modified))
                    draft.replace(path)
