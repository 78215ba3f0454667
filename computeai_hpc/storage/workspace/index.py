"""The index: summaries of ended jobs in SQLite, so that a long history is listed without reading every job.

Plain files stay the truth. Each summary is stored with a stamp of the job's folders, and is used only while that stamp
holds. The index may therefore be deleted at any time, and no command that changes a job has to know of it.

It lives on the login host's own disk, because SQLite's locks are unreliable on shared file systems.
"""

import hashlib
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from computeai_hpc import __version__
from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder, Workspace, make_private

if TYPE_CHECKING:
    from sqlite_utils.db import Table

_COLUMNS = {"id": str, "stamp": int, "watched": str, "checksum": int, "data": bytes}
# A new model changes a job's own folder. A resume, a cancel and news from Slurm each put a file in requests/.
_ALWAYS_WATCHED = ("", "requests")
# Some file systems count whole seconds, so a second change can leave a recent time as it is.
_QUIET_SECONDS = 2
_SAVE_EVERY = 1000  # The work on this many jobs is lost if a first listing is interrupted.
_NOT_DAMAGE = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL)


class JobSummary(NamedTuple):
    """What a listing shows of one job, encoded as that listing likes."""

    data: bytes
    is_final: bool = False  # Only a summary that cannot change without a change to the job's folders is stored.
    watched: Collection[str] = ()  # A change to one of these paths, from the job's folder, voids the summary.


class JobSummaries(NamedTuple):
    newest_first: list[bytes]
    is_complete: bool


class _IndexEntry(NamedTuple):
    stamp: int
    watched: str  # The paths are on a line each.
    data: bytes


class JobIndex:
    """One table of the index. Each kind of listing has its own.

    `context` names whatever the summaries depend on besides the jobs' files. Those of another context are not used.
    """

    def __init__(self, workspace: Workspace, environ: Mapping[str, str], table: str, context: str = "") -> None:
        self._workspace = workspace
        self._table = table
        self._context_checksum = zlib.crc32(context.encode())
        self._path = _locate_database(workspace, environ)
        self._can_save = True

    def read_unchecked(self, skipped: Collection[str] = ()) -> list[bytes]:
        """Return the stored summaries of the jobs that still exist, newest first, without looking into any job."""
        entries = self._load()
        ids = entries.keys() & set(files.names_in(self._workspace.jobs)).difference(skipped)
        return [entries[job_id].data for job_id in sorted(ids, reverse=True)]

    def collect(
        self,
        summarise: Callable[[JobFolder], JobSummary | None],
        skipped: Collection[str] = (),
        always_read: Collection[str] = (),
        seconds: float = float("inf"),
    ) -> JobSummaries:
        """Return a current summary of each job, from the index or else from `summarise`, and update the index.

        `summarise` returns None for a job that has just been removed. After `seconds`, the jobs that would have to be
        read are left out, and the next call goes on with them.
        """
        entries = self._load()
        ids = set(files.names_in(self._workspace.jobs))
        self._delete(entries.keys() - ids)
        wanted = sorted(ids.difference(skipped), reverse=True)
        summaries = self._find_current(entries, ids.difference(skipped, always_read))
        missing = [job_id for job_id in wanted if job_id not in summaries]
        is_complete = self._read_jobs(missing, summarise, summaries, always_read, time.monotonic() + seconds)
        return JobSummaries([summaries[job_id] for job_id in wanted if job_id in summaries], is_complete)

    def _find_current(self, entries: dict[str, _IndexEntry], ids: set[str]) -> dict[str, bytes]:
        """Return the stored summaries of those of these jobs that have not changed."""
        if not entries or not ids:
            return {}
        with _open_folder(self._workspace.jobs) as jobs:
            return {
                job_id: entry.data
                for job_id, entry in entries.items()
                if job_id in ids and entry.stamp == hash(_read_times(jobs, job_id, entry.watched))
            }

    def _read_jobs(
        self,
        ids: list[str],
        summarise: Callable[[JobFolder], JobSummary | None],
        summaries: dict[str, bytes],
        never_stored: Collection[str],
        deadline: float,
    ) -> bool:
        """Add the summaries of these jobs, and store those that are final. Return whether there was time for all."""
        new_entries: dict[str, _IndexEntry] = {}
        has_progressed = False
        for job_id in ids:
            # Stopping helps only if the next call will find more in the index than this call did.
            if has_progressed and time.monotonic() > deadline and self._save(new_entries):
                return False
            quiet_since = self._quiet_since
            summary = summarise(self._workspace.job(job_id))
            if summary is None:
                continue
            summaries[job_id] = summary.data
            if job_id not in never_stored and (entry := self._make_entry(job_id, summary, quiet_since)):
                new_entries[job_id] = entry
                has_progressed = True
            if len(new_entries) >= _SAVE_EVERY:
                self._save(new_entries)
        self._save(new_entries)
        return True

    @cached_property
    def _quiet_since(self) -> int:
        """Return a time shortly before the first job was read, in nanoseconds by the file server's clock."""
        now = time.time_ns()
        clock = self._workspace.cache / "clock"
        with log.on_error("cannot read the file server's clock", OSError), files.draft(clock) as probe:
            probe.touch()
            now = probe.stat().st_mtime_ns
        return now - _QUIET_SECONDS * 10**9

    def _make_entry(self, job_id: str, summary: JobSummary, quiet_since: int) -> _IndexEntry | None:
        """Return None unless the summary is final, and the job has not changed since before it was read."""
        if not summary.is_final or not all(map(str.isprintable, [job_id, *summary.watched])):
            return None
        watched = "\n".join(summary.watched)
        with _open_folder(self._workspace.jobs) as jobs:
            times = _read_times(jobs, job_id, watched)
        if max(times) > quiet_since:
            return None
        return _IndexEntry(hash(times), watched, summary.data)

    def _compute_checksum(self, watched: str, data: bytes) -> int:
        """Return the checksum of an entry. SQLite does not notice damage inside a value."""
        return zlib.crc32(data, zlib.crc32(watched.encode(), self._context_checksum))

    def _load(self) -> dict[str, _IndexEntry]:
        """Return the whole entries by job id, or none if the index cannot be read."""
        with self._survive_faults(), self._open_table() as table:
            rows = table.db.execute(f"select id, stamp, watched, checksum, data from [{table.name}]")
            return {
                job_id: _IndexEntry(stamp, watched, data)
                for job_id, stamp, watched, checksum, data in rows
                if isinstance(watched, str)
                and isinstance(data, bytes)
                and checksum == self._compute_checksum(watched, data)
            }
        return {}

    def _save(self, entries: dict[str, _IndexEntry]) -> bool:
        """Move these entries into the index. Return False if it cannot be written."""
        rows = [
            {"id": job_id, "checksum": self._compute_checksum(entry.watched, entry.data), **entry._asdict()}
            for job_id, entry in entries.items()
        ]
        entries.clear()
        if rows and self._can_save:
            self._can_save = False  # After one failure, no more time is spent on waiting for a lock.
            with self._survive_faults():
                with self._open_table() as table:
                    table.insert_all(rows, replace=True)
                self._can_save = True
        return self._can_save

    def _delete(self, ids: Collection[str]) -> None:
        if ids:
            with self._survive_faults(), self._open_table() as table:
                table.db.conn.executemany(f"delete from [{table.name}] where id = ?", [(job_id,) for job_id in ids])

    @contextmanager
    def _open_table(self) -> Iterator["Table"]:
        """Open the table for one transaction, so that no lock is held while jobs are being read."""
        # This import takes 75 ms, and longer where pandas is installed, because it imports numpy and pandas.
        from sqlite_utils.db import Database, Table

        folder = self._path.parent
        if folder.is_symlink():  # Another user may have made it, in /tmp.
            raise ComputeAIError(f"{folder} is a link")
        make_private(folder)
        with closing(sqlite3.connect(self._path, timeout=5)) as connection, connection:
            database = Database(connection, execute_plugins=False)
            database.execute("pragma synchronous = off")
            database.execute("pragma page_size = 32768")  # Half of a default page would stay empty beside a report.
            table = Table(database, self._table)
            if not table.exists():
                # The lock keeps another process from creating the table between the second look and our own try.
                database.execute("begin immediate")
                table.create(_COLUMNS, pk="id", if_not_exists=True)
            yield table

    @contextmanager
    def _survive_faults(self) -> Iterator[None]:
        """Go on without the index after a fault, and delete the index if it is damaged."""
        try:
            yield
        except (OSError, ComputeAIError) as error:
            log.warning("cannot use the index %s", self._path, error=error)
        except (sqlite3.Error, UnicodeError) as error:
            log.warning("cannot use the index %s", self._path, error=error)
            if getattr(error, "sqlite_errorcode", None) not in _NOT_DAMAGE:
                with log.on_error("cannot delete the damaged index", OSError):
                    self._path.unlink(missing_ok=True)


def list_changeable_paths(tasks: Iterable[TaskRecords]) -> list[str]:
    """Return the paths in an ended job's folder at which its tasks may still record something.

    A task without a final record may be requeued by hand, and the ranks of a cancelled task may still be saving.
    """
    relative_paths: set[str] = set()
    for task in tasks:
        if not task.ending:
            relative_paths.update(str(path.relative_to(task.folder.path)) for path in _list_open_ends(task))
    return sorted(relative_paths)


def _list_open_ends(task: TaskRecords) -> list[Path]:
    """Return the paths that change when a task begins another attempt, or its last attempt records more."""
    if str(task.index) not in task.records.begun:
        return [task.folder.tasks]
    numbers = task.task.attempt_numbers()
    if not numbers:
        return [task.task.attempts]
    last = task.task.attempt(numbers[-1])
    return [task.task.attempts, last.path, last.events]


def _locate_database(workspace: Workspace, environ: Mapping[str, str]) -> Path:
    """Return the path of the index. Each version of computeai has its own, so that none needs a migration."""
    folder = Path(environ.get("XDG_RUNTIME_DIR") or "/tmp", f"computeai-{os.getuid()}")
    digest = hashlib.sha256(os.fsencode(f"{workspace.root} {__version__}")).hexdigest()
    return folder / f"{digest[:16]}.db"


@contextmanager
def _open_folder(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _read_times(jobs: int, job_id: str, watched: str) -> tuple[int, ...]:
    """Return when each watched path of a job was last changed, or 0 for a missing path. `jobs` is the open folder."""
    times = []
    for path in (*_ALWAYS_WATCHED, *watched.splitlines()):
        # NFS answers a plain stat from its cache for up to a minute, but asks its server when a path is opened.
        try:
            descriptor = os.open(f"{job_id}/{path}", os.O_RDONLY | os.O_NONBLOCK, dir_fd=jobs)
        except OSError:
            times.append(0)
            continue
        try:
            times.append(os.fstat(descriptor).st_mtime_ns)
        finally:
            os.close(descriptor)
    return tuple(times)
