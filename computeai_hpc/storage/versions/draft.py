"""A version in the making. It is invisible until it is whole, and an interrupted draft is taken up again."""

import hashlib
import json
import os
import pwd
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from computeai_hpc.common import files, log
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.storage.versions import manifest, sealing
from computeai_hpc.storage.versions.earlier_files import EarlierFiles
from computeai_hpc.storage.versions.manifest import FOLDER, LINK, ManifestEntry
from computeai_hpc.storage.versions.records import Version
from computeai_hpc.storage.versions.version_store import VersionStore
from computeai_hpc.storage.versions.writer import SmallFileWriter

CHUNK = 2**20
Read = Callable[[int], bytes]
_ABANDONED_AFTER = 900  # These are seconds without a write.
_NO_PROCESS = "0"  # A draft that was left in good order has this in place of its maker's process id.


def is_abandoned(draft: Path) -> bool:
    """Return whether nobody is working on a draft, whose name ends in its maker's host and process id."""
    _, host, pid = draft.name.rsplit("@", 2)
    if pid == _NO_PROCESS:
        return True
    if host == os.uname().nodename:
        try:
            os.kill(int(pid), 0)
        except OSError:
            return True
        return False
    # Of a process on another host, only the age of its files can tell.
    with suppress(FileNotFoundError):
        paths = (draft, *draft.glob("*"), *draft.glob("incoming/**/*"))
        return time.time() - max(path.lstat().st_mtime for path in paths) > _ABANDONED_AFTER
    return False


class Draft:
    """Collects the files of a new version. Use it in a `with` block, add the files, and call `commit`."""

    def __init__(
        self,
        store: VersionStore,
        name: str,
        key: str,
        watcher: Watcher | None = None,
        fresh_for: float = 0,
        on_scratch: bool = False,
    ) -> None:
        """Prepare a draft, which will take up any abandoned draft with the same name and `key`.

        Files older than `fresh_for` seconds are not shared. `on_scratch` is for a model that its hub can give again.
        """
        store.check_name(name)
        self.store = store
        self.name = name
        self.meter = ProgressMeter(watcher)
        self.entries: dict[str, ManifestEntry] = {}
        self._on_scratch = on_scratch
        self._parent = store.scratch_store if on_scratch else store.store
        self._prefix = ".draft-" + hashlib.sha256(os.fsencode(f"{os.getuid()} {name} {key}")).hexdigest()[:16]
        self._place = self._parent / f"{self._prefix}-{os.urandom(4).hex()}@{os.uname().nodename}@{os.getpid()}"
        self.incoming = self._place / "incoming"  # Downloads are written here.
        self.root = self._place / "files"
        self._folders = {""}
        self._shared: set[str] = set()  # These paths take no new space.
        self._oldest = time.time()
        self._earlier = EarlierFiles(fresh_for)

    def __enter__(self) -> "Draft":
        self.store.make(self._parent)
        self._take_up_abandoned_draft()
        self._is_resumed = self._place.exists()
        self.root.mkdir(parents=True, exist_ok=True)
        if self._is_resumed:
            files.unlock_tree(self.root)
        self._done = {entry.path: entry for entry in manifest.read(self._place / "journal")}
        self._journal = (self._place / "journal").open("ab")
        self._root_fd = os.open(self.root, os.O_RDONLY)
        self._writer = SmallFileWriter(self._root_fd)
        self._earlier.load(self.store, self.name)
        return self

    def _take_up_abandoned_draft(self) -> None:
        for other in self._parent.glob(f"{self._prefix}-*"):
            # If several processes want the same draft, one of them wins the rename.
            with log.on_error("cannot take up an abandoned draft", OSError):
                if not self._place.exists() and is_abandoned(other):
                    other.rename(self._place)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with log.on_error("cannot write a draft's last files", OSError):
            self._writer.finish()
        os.close(self._root_fd)
        with log.on_error("cannot write a draft's journal", OSError):
            self._journal.close()
        if isinstance(error, OSError) and error.errno in files.FULL:
            self.discard()
            detail = f"Nothing was added, and earlier versions are whole. The disk is that of {self._parent}."
            raise ComputeAIError(f"the disk or your quota filled up with {self.name}", detail, "computeai clean")
        if isinstance(error, InputError):
            self.discard()
        elif self._place.exists():
            without_pid = self._place.name.rpartition("@")[0]
            self._place.rename(self._place.with_name(f"{without_pid}@{_NO_PROCESS}"))

    def discard(self) -> None:
        """Leave nothing for a later try to take up."""
        files.delete_tree(self._place)

    def room(self) -> int:
        """Return how many bytes may fit: the free space, and whatever may turn out to be shared or written already."""
        at_hand = sum(entry.size for known in (self._earlier.by_path, self._done) for entry in known.values())
        return shutil.disk_usage(self.root).free + at_hand + files.size(self._place / "partial")

    def check_room(self, size: int, what: str, room: int | None = None) -> None:
        """Raise InputError if `size` bytes cannot fit."""
        if room is None:
            room = self.room()
        if size > room:
            free = format_size(shutil.disk_usage(self.root).free)
            detail = f"It needs {format_size(size)} or more, and {self._parent} has {free} free."
            raise InputError(f"{what} does not fit in the free space", detail, "computeai clean, or make room")

    def folder(self, path: str) -> None:
        """Add a folder, and those above it."""
        if path in self._folders:
            return
        self.folder(path.rpartition("/")[0])
        if path in self.entries:
            raise _make_clash_error(path)
        with suppress(FileExistsError):
            os.mkdir(path, dir_fd=self._root_fd)
        self._folders.add(path)

    def _make_way(self, path: str) -> None:
        """Make the folder for a file or link, and remove anything that has its name."""
        self.folder(path.rpartition("/")[0])
        if path in self._folders:
            raise _make_clash_error(path)
        if path in self.entries:
            self._writer.finish()
        # An old file is never written over, since it may be another version's too.
        if self._is_resumed or path in self.entries:
            self._shared.discard(path)
            with suppress(FileNotFoundError):
                os.unlink(path, dir_fd=self._root_fd)

    def _record(self, entry: ManifestEntry) -> None:
        self.entries[entry.path] = entry
        self._journal.write(manifest.encode_line(entry))

    def _keep_if_done(self, path: str, size: int, stamp: str) -> bool:
        """Keep a file that an interrupted try had finished. Return whether there was such a file."""
        done = self._done.get(path)
        if done is None or done.size != size or done.stamp != stamp:
            return False
        with suppress(FileNotFoundError):
            status = os.lstat(path, dir_fd=self._root_fd)
            if status.st_size == size:
                self.folder(path.rpartition("/")[0])
                self.entries[path] = done
                self._note_old_file(path, status, is_shared=status.st_nlink > 1)
                return True
        return False

    def _note_old_file(self, path: str, status: os.stat_result, is_shared: bool = True) -> None:
        self._oldest = min(self._oldest, status.st_mtime)
        if is_shared:
            self._shared.add(path)

    def _share(self, entry: ManifestEntry) -> bool:
        """Link to an earlier version's file with the same content. Return whether that worked."""
        status = self._earlier.link(entry, self._root_fd)
        if status is not None:
            self._note_old_file(entry.path, status)
        return status is not None

    def put(self, path: str, size: int, read: Read, stamp: str, executable: bool = False) -> None:
        """Add a file from `read(n)`, which gives n bytes or raises. A file that is done already is not read."""
        if self._keep_if_done(path, size, stamp):
            self.meter.advance(size)
            return
        self._make_way(path)
        if size > CHUNK:
            digest = self._stream_to_partial(path, size, read, stamp)
            self._move_in(self._place / "partial", ManifestEntry(path, size, digest, stamp, executable))
            return
        data = read(size)
        entry = ManifestEntry(path, size, hashlib.sha256(data).hexdigest(), stamp, executable)
        if not self._share(entry):
            self._writer.write(path, entry.mode, data)
        self._record(entry)
        self.meter.advance(size)

    def _stream_to_partial(self, path: str, size: int, read: Read, stamp: str) -> str:
        """Write a large file, going on where an interrupted try stopped, and return its digest."""
        partial = self._place / "partial"
        label = self._place / "partial.json"
        identity = json.dumps([path, size, stamp])
        if files.read_text(label) != identity or not os.access(partial, os.W_OK):
            partial.unlink(missing_ok=True)
            label.write_text(identity)
        digest = hashlib.sha256()
        written_before = files.size(partial)
        with partial.open("ab") as file:
            for start in range(0, size, CHUNK):
                data = read(min(CHUNK, size - start))
                digest.update(data)
                file.write(data[max(0, written_before - start) :])
                self.meter.advance(len(data))
        return digest.hexdigest()

    def _move_in(self, source: Path, entry: ManifestEntry) -> None:
        if self._share(entry):
            source.unlink()
        else:
            source.rename(self.root / entry.path)
            (self.root / entry.path).chmod(entry.mode)
        self._record(entry)
        self._journal.flush()

    def copy(self, path: str, source: str, status: os.stat_result) -> None:
        """Add a file of this machine. Raises ComputeAIError if the file changes meanwhile."""
        size = status.st_size
        stamp = manifest.make_stamp(status)
        executable = bool(status.st_mode & stat.S_IXUSR)
        before = self._earlier.by_path.get(path)
        # A large file that may be unchanged is hashed first, which costs less than writing it.
        if before and before.size == size and (before.stamp == stamp or size > CHUNK):
            digest = before.digest if before.stamp == stamp else files.hash_file(source)
            if self.carry(ManifestEntry(path, size, digest, stamp, executable)):
                return
        changed = ComputeAIError(f"{source} changed while it was being copied", fix="again, once it is written")
        with open(source, "rb") as file:

            def read(count: int) -> bytes:
                data = file.read(count)
                if len(data) < count:
                    raise changed
                return data

            self.put(path, size, read, stamp, executable)
            if os.fstat(file.fileno()).st_mtime_ns != status.st_mtime_ns:
                raise changed

    def carry(self, entry: ManifestEntry, stored: tuple[Path, float] | None = None) -> bool:
        """Take over an earlier version's entry, and return whether that was possible without a copy.

        `stored` is the folder of that version's files, and the time at which it was sealed.
        """
        if entry.digest == FOLDER:
            self.folder(entry.path)
            return True
        if entry.digest.startswith(LINK):
            self.link(entry.path, entry.digest.removeprefix(LINK))
            return True
        if stored:
            self._earlier.add(entry, *stored)
        self._make_way(entry.path)
        if not self._share(entry):
            return False
        self._record(entry)
        self.meter.advance(entry.size)
        return True

    def take(self, path: str, source: Path) -> None:
        """Move in a file from `incoming`."""
        self._make_way(path)
        self._move_in(source, ManifestEntry(path, source.stat().st_size, files.hash_file(source)))

    def link(self, path: str, target: str) -> None:
        """Add a symbolic link."""
        self._make_way(path)
        os.symlink(target, path, dir_fd=self._root_fd)
        self.entries[path] = ManifestEntry(path, 0, LINK + target)

    def duplicate(self, path: str, original: ManifestEntry) -> None:
        """Add a file of this draft once more, under another path."""
        self._writer.finish()
        self._make_way(path)
        try:
            os.link(original.path, path, src_dir_fd=self._root_fd, dst_dir_fd=self._root_fd)
        except OSError:  # Some file systems have no hard links across folders.
            shutil.copy(self.root / original.path, self.root / path)
        self.entries[path] = original._replace(path=path)

    def finish_writing(self) -> None:
        """Wait until every file that has been added exists."""
        self._writer.finish()

    def leads_out(self, link: str) -> bool:
        """Return whether a link of this draft leads to a place outside it."""
        return not Path(os.path.realpath(self.root / link)).is_relative_to(self.root.resolve())

    def refer(self, path: str, source: str, status: os.stat_result, by_link: bool) -> None:
        """Add a file that stays where it is."""
        if by_link:
            self.link(path, source)
        self.entries[path] = ManifestEntry(path, status.st_size, "", manifest.make_stamp(status, linked=True))
        self._note_old_file(path, status)
        self.meter.advance(status.st_size)

    def commit(self, elsewhere: Path | None = None, **fields: Any) -> Version:
        """Turn the draft into the name's next version, whose record gets these fields.

        `elsewhere` is the folder of the files that were referred to without links.
        """
        self._writer.finish()
        contents = [entry for entry in self.entries.values() if entry.digest != FOLDER]
        if not contents:
            raise InputError(f"{self.name} would hold no files", "Nothing was added.", "check the source")
        new_files = [entry for entry in contents if entry.path not in self._shared and entry.is_file]
        self._seal(new_files, elsewhere)
        return self._publish(self._make_record(contents, new_files, fields))

    def _seal(self, new_files: list[ManifestEntry], elsewhere: Path | None) -> None:
        if self._is_resumed:
            sealing.delete_strays(self.root, self.entries, self._folders)
        self.entries |= sealing.list_empty_folders(self.entries, self._folders)
        sealing.write_listings(self._place, self.entries)
        self._journal.close()
        for name in ("journal", "partial", "partial.json", "incoming"):
            files.delete_tree(self._place / name)
        sealing.lock_folders(self.root, self._folders)
        if self.store.project:
            sealing.open_to_members(self._place, self.root, new_files)
        if elsewhere:
            self.root.rmdir()
            self.root.symlink_to(elsewhere)

    def _make_record(
        self, contents: list[ManifestEntry], new_files: list[ManifestEntry], fields: dict[str, Any]
    ) -> Version:
        if self._on_scratch:
            fields["hub_files"] = {path: (entry.size, entry.digest) for path, entry in sorted(self.entries.items())}
        return Version(
            name=self.name,
            time=time.time(),
            content=f"{self.name}-{os.urandom(5).hex()}",
            files=len(contents),
            size=sum(entry.size for entry in contents),
            new_files=len(new_files),
            new_size=sum(entry.size for entry in new_files),
            oldest=self._oldest,
            author=pwd.getpwuid(os.getuid()).pw_name if self.store.project else "",
            **fields,
        )

    def _publish(self, version: Version) -> Version:
        content = self._place.rename(self.store.content(version))
        try:
            committed = self.store.commit(version)
        except OSError:
            files.delete_tree(content)
            raise
        if committed.content != version.content:  # Another process has catalogued the same attempt first.
            files.delete_tree(content)
        self.store.publish(self.name)
        return committed


def _make_clash_error(path: str) -> InputError:
    return InputError(f'"{path}" is both a folder and a file or link', fix="rename one of them")
