"""A version in the making. It is invisible until it is whole, and one that was interrupted is taken up again."""

import hashlib
import json
import os
import pwd
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from computeai_hpc.common import files
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.storage.versions import manifest, summary
from computeai_hpc.storage.versions.manifest import FOLDER, LINK, ManifestEntry
from computeai_hpc.storage.versions.records import Version
from computeai_hpc.storage.versions.version_store import VersionStore
from computeai_hpc.storage.versions.writer import SmallFileWriter

CHUNK = 2**20
Read = Callable[[int], bytes]
_SHARED_WITH = 3  # versions, the newest: each costs memory
_SILENT_FOR = 900


def is_abandoned(draft: Path) -> bool:
    """Its name ends in its maker's host and process. Of another host, only the age of its files can tell."""
    _, host, pid = draft.name.rsplit("@", 2)
    if pid == "0":
        return True
    if host == os.uname().nodename:
        try:
            os.kill(int(pid), 0)
        except OSError:
            return True
        return False
    with suppress(FileNotFoundError):
        paths = (draft, *draft.glob("*"), *draft.glob("incoming/**/*"))
        return time.time() - max(path.lstat().st_mtime for path in paths) > _SILENT_FOR
    return False


class Draft:
    def __init__(
        self,
        shelf: VersionStore,
        name: str,
        key: str,
        watcher: Watcher | None = None,
        fresh_for: float = 0,
        on_scratch: bool = False,
    ) -> None:
        """A draft with the same `key` is of the same work. Files older than `fresh_for` are not shared.

        `on_scratch` is for a model that its hub can give again.
        """
        shelf.check_name(name)
        self.shelf, self.name, self.meter = shelf, name, ProgressMeter(watcher)
        self._on_scratch = on_scratch
        self._store = shelf.scratch_store if on_scratch else shelf.store
        self.entries: dict[str, ManifestEntry] = {}
        self._prefix = ".draft-" + hashlib.sha256(os.fsencode(f"{os.getuid()} {name} {key}")).hexdigest()[:16]
        self._place = self._store / f"{self._prefix}-{os.urandom(4).hex()}@{os.uname().nodename}@{os.getpid()}"
        self.incoming = self._place / "incoming"  # for downloads
        self.root = self._place / "files"
        self._folders, self._shared = {""}, set[str]()
        self._oldest, self._not_before = time.time(), time.time() - fresh_for if fresh_for else 0
        self._by_digest: dict[str, tuple[ManifestEntry, Path, float]] = {}
        self._by_path: dict[str, ManifestEntry] = {}

    def __enter__(self) -> "Draft":
        self.shelf.make(self._store)
        for earlier in self._store.glob(f"{self._prefix}-*"):
            with suppress(OSError):  # of those who want it, one wins the rename
                if not self._place.exists() and is_abandoned(earlier):
                    earlier.rename(self._place)
        self.resumed = self._place.exists()
        self.root.mkdir(parents=True, exist_ok=True)
        if self.resumed:
            files.unlock_tree(self.root)
        self._done = {entry.path: entry for entry in manifest.read(self._place / "journal")}
        self._journal = (self._place / "journal").open("ab")
        self._fd = os.open(self.root, os.O_RDONLY)
        self._writer = SmallFileWriter(self._fd)
        copies = (version for version in self.shelf.versions(self.name) if not version.linked)
        for version in reversed(list(islice(copies, _SHARED_WITH))):
            listing, root = self.shelf.content(version) / manifest.NAME, self.shelf.root(version)
            sealed = listing.stat().st_mtime if listing.exists() else 0
            for entry in manifest.read(listing):
                self._by_digest[entry.digest], self._by_path[entry.path] = (entry, root, sealed), entry
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with suppress(OSError):
            self._writer.finish()
        os.close(self._fd)
        with suppress(OSError):
            self._journal.close()
        full = isinstance(error, OSError) and error.errno in files.FULL
        if full or isinstance(error, InputError):
            files.delete_tree(self._place)
        elif self._place.exists():
            self._place.rename(self._place.with_name(self._place.name.rpartition("@")[0] + "@0"))
        if full:
            detail = f"Nothing was added, and earlier versions are whole. The disk is that of {self._store}."
            raise ComputeAIError(f"the disk or your quota filled up with {self.name}", detail, "computeai clean")

    def discard(self) -> None:
        """Leave nothing for a later try to take up."""
        files.delete_tree(self._place)

    def room(self) -> int:
        """Generous by what may turn out to be shared, or to be here already."""
        at_hand = sum(entry.size for known in (self._by_path, self._done) for entry in known.values())
        return shutil.disk_usage(self.root).free + at_hand + files.size(self._place / "partial")

    def check_room(self, size: int, what: str, room: int | None = None) -> None:
        if size > (self.room() if room is None else room):
            free = format_size(shutil.disk_usage(self.root).free)
            detail = f"It needs {format_size(size)} or more, and {self._store} has {free} free."
            raise InputError(f"{what} does not fit in the free space", detail, "computeai clean, or make room")

    def folder(self, path: str) -> None:
        if path not in self._folders:
            self.folder(path.rpartition("/")[0])
            if path in self.entries:
                raise InputError(f'"{path}" is both a folder and a file or link', fix="rename one of them")
            with suppress(FileExistsError):
                os.mkdir(path, dir_fd=self._fd)
            self._folders.add(path)

    def _make_way(self, path: str) -> None:
        if (parent := path.rpartition("/")[0]) not in self._folders:
            self.folder(parent)
        if path in self._folders:
            raise InputError(f'"{path}" is both a folder and a file or link', fix="rename one of them")
        if path in self.entries:
            self._writer.finish()
        if self.resumed or path in self.entries:  # never written over, since it may be another version's too
            self._shared.discard(path)
            with suppress(FileNotFoundError):
                os.unlink(path, dir_fd=self._fd)

    def _record(self, entry: ManifestEntry) -> None:
        self.entries[entry.path] = entry
        self._journal.write(manifest.line_of(entry))

    def _is_done(self, path: str, size: int, stamp: str) -> bool:
        if (done := self._done.get(path)) and (done.size, done.stamp) == (size, stamp):
            with suppress(FileNotFoundError):
                if (status := os.lstat(path, dir_fd=self._fd)).st_size == size:
                    self.folder(path.rpartition("/")[0])
                    self.entries[path] = done
                    self._note_age(path, status, shared=status.st_nlink > 1)
                    return True
        return False

    def _note_age(self, path: str, status: os.stat_result, shared: bool = True) -> None:
        self._oldest = min(self._oldest, status.st_mtime)
        if shared:
            self._shared.add(path)

    def _share(self, entry: ManifestEntry) -> bool:
        known = self._by_digest.get(entry.digest)
        if known is None or known[0].executable != entry.executable:
            return False
        with suppress(OSError):  # purged; or a file system without hard links, or with too many to this file
            status = os.stat(source := f"{known[1]}/{known[0].path}")
            if manifest.is_as_stored(status, known[0], known[2]) and status.st_mtime >= self._not_before:
                os.link(source, entry.path, dst_dir_fd=self._fd)
                self._note_age(entry.path, status)
                return True
        return False

    def put(self, path: str, size: int, read: Read, stamp: str, executable: bool = False) -> None:
        """`read(n)` gives n bytes or raises. It is not called for a file that an earlier try finished."""
        if self._done and self._is_done(path, size, stamp):
            return self.meter.advance(size)
        self._make_way(path)
        if size > CHUNK:
            return self._place_file(self._place / "partial", self._stream(path, size, read, stamp, executable))
        data = read(size)
        entry = ManifestEntry(path, size, hashlib.sha256(data).hexdigest(), stamp, executable)
        if not (entry.digest in self._by_digest and self._share(entry)):
            self._writer.write(path, 0o555 if executable else 0o444, data)
        self._record(entry)
        return self.meter.advance(size)

    def _stream(self, path: str, size: int, read: Read, stamp: str, executable: bool) -> ManifestEntry:
        partial, label, about = self._place / "partial", self._place / "partial.json", json.dumps([path, size, stamp])
        if files.read_text(label) != about or not os.access(partial, os.W_OK):
            partial.unlink(missing_ok=True)
            label.write_text(about)
        digest, written = hashlib.sha256(), files.size(partial)
        with partial.open("ab") as file:
            for start in range(0, size, CHUNK):
                digest.update(data := read(min(CHUNK, size - start)))
                file.write(data[max(0, written - start) :])
                self.meter.advance(len(data))
        return ManifestEntry(path, size, digest.hexdigest(), stamp, executable)

    def _place_file(self, source: Path, entry: ManifestEntry) -> None:
        if self._share(entry):
            source.unlink()
        else:
            source.rename(self.root / entry.path)
            (self.root / entry.path).chmod(0o555 if entry.executable else 0o444)
        self._record(entry)
        self._journal.flush()

    def copy(self, path: str, source: str, status: os.stat_result) -> None:
        size, stamp, executable = status.st_size, manifest.stamp_of(status), bool(status.st_mode & 0o100)
        before = self._by_path.get(path)
        if before and before.size == size and (before.stamp == stamp or size > CHUNK):
            digest = before.digest if before.stamp == stamp else files.digest_of(source)
            if self.carry(ManifestEntry(path, size, digest, stamp, executable)):
                return
        changed = ComputeAIError(f"{source} changed while it was being copied", fix="again, once it is written")
        with open(source, "rb") as file:

            def read(count: int) -> bytes:
                if len(data := file.read(count)) < count:
                    raise changed
                return data

            self.put(path, size, read, stamp, executable)
            if os.fstat(file.fileno()).st_mtime_ns != status.st_mtime_ns:
                raise changed

    def carry(self, entry: ManifestEntry, stored: tuple[Path, float] | None = None) -> bool:
        """Take over an earlier version's entry, if that needs no copy. `stored` is its root, and when it was sealed."""
        if entry.digest == FOLDER:
            self.folder(entry.path)
        elif entry.digest.startswith(LINK):
            self.link(entry.path, entry.digest.removeprefix(LINK))
        else:
            if stored:
                self._by_digest[entry.digest] = (entry, *stored)
            self._make_way(entry.path)
            if not self._share(entry):
                return False
            self._record(entry)
            self.meter.advance(entry.size)
        return True

    def take(self, path: str, source: Path) -> None:
        """Move in a file from `incoming`."""
        self._make_way(path)
        self._place_file(source, ManifestEntry(path, source.stat().st_size, files.digest_of(source)))

    def link(self, path: str, target: str) -> None:
        self._make_way(path)
        os.symlink(target, path, dir_fd=self._fd)
        self.entries[path] = ManifestEntry(path, 0, LINK + target)

    def duplicate(self, path: str, original: ManifestEntry) -> None:
        self._writer.finish()
        self._make_way(path)
        try:
            os.link(original.path, path, src_dir_fd=self._fd, dst_dir_fd=self._fd)
        except OSError:  # a file system without hard links across folders
            shutil.copy(self.root / original.path, self.root / path)
        self.entries[path] = original._replace(path=path)

    def finish_writing(self) -> None:
        self._writer.finish()

    def leads_out(self, link: str) -> bool:
        return not Path(os.path.realpath(self.root / link)).is_relative_to(self.root.resolve())

    def refer(self, path: str, source: str, status: os.stat_result, by_link: bool) -> None:
        """Note a file that stays where it is."""
        if by_link:
            self.link(path, source)
        self.entries[path] = ManifestEntry(path, status.st_size, "", manifest.stamp_of(status, linked=True))
        self._note_age(path, status)
        self.meter.advance(status.st_size)

    def _seal(self, elsewhere: Path | None) -> None:
        for top, subfolders, names in os.walk(self.root, topdown=False) if self.resumed else ():
            for path in (os.path.relpath(f"{top}/{name}", self.root) for name in names + subfolders):
                if path not in self.entries and path not in self._folders:  # gone from the source since
                    files.delete_tree(self.root / path)
        filled = {path.rpartition("/")[0] for known in (self.entries, self._folders) for path in known}
        self.entries |= {path: ManifestEntry(path, 0, FOLDER) for path in self._folders - filled}
        entries = [self.entries[path] for path in sorted(self.entries)]
        with (self._place / manifest.NAME).open("wb") as listing:
            listing.writelines(map(manifest.line_of, entries))
        files.replace(self._place / summary.NAME, summary.summarise(entries))
        self._journal.close()
        for name in ("journal", "partial", "partial.json", "incoming"):
            files.delete_tree(self._place / name)
        for path in self._folders:  # so that a job cannot leave its caches in a version
            (self.root / path).chmod(0o555)
        if self.shelf.project:
            self._open_to_members(entries)
        if elsewhere:
            self.root.rmdir()
            self.root.symlink_to(elsewhere)

    def _open_to_members(self, entries: list[ManifestEntry]) -> None:
        """Whatever the umask. Strangers are kept out further up."""
        for entry in (e for e in entries if e.is_file and e.digest and e.path not in self._shared):
            os.chmod(entry.path, 0o555 if entry.executable else 0o444, dir_fd=self._fd)
        for name, mode in ((manifest.NAME, 0o644), (summary.NAME, 0o644), (".", 0o755)):
            (self._place / name).chmod(mode)

    def commit(self, elsewhere: Path | None = None, **fields: Any) -> Version:
        """`elsewhere` is the folder of the files that were referred to without links."""
        self._writer.finish()
        own = [entry for entry in self.entries.values() if entry.digest != FOLDER]
        if not own:
            raise InputError(f"{self.name} would hold no files", "Nothing was added.", "check the source")
        new = [entry for entry in own if entry.path not in self._shared and entry.is_file]
        self._seal(elsewhere)
        if self._on_scratch:
            fields["hub_files"] = {path: (entry.size, entry.digest) for path, entry in sorted(self.entries.items())}
        version = Version(
            name=self.name,
            time=time.time(),
            content=f"{self.name}-{os.urandom(5).hex()}",
            files=len(own),
            size=sum(entry.size for entry in own),
            new_files=len(new),
            new_size=sum(entry.size for entry in new),
            oldest=self._oldest,
            author=pwd.getpwuid(os.getuid()).pw_name if self.shelf.project else "",
            **fields,
        )
        content = self._place.rename(self.shelf.content(version))
        try:
            committed = self.shelf.commit(version)
        except OSError:
            files.delete_tree(content)
            raise
        if committed.content != version.content:
            files.delete_tree(content)
        self.shelf.publish(self.name)
        return committed
