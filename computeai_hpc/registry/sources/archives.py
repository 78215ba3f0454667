"""Unpack an archive into a draft, trusting nothing in it."""

import errno
import os
import re
import unicodedata
import zipfile
from contextlib import closing
from pathlib import Path
from typing import IO

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.units import format_size, parse_size
from computeai_hpc.errors import InputError
from computeai_hpc.registry.sources import members
from computeai_hpc.registry.sources.members import LONGEST_PATH, Member
from computeai_hpc.storage.versions import folders
from computeai_hpc.storage.versions.draft import CHUNK, Draft

SUFFIX = re.compile(r"\.(zip|tgz|txz|tbz2?|(?<!\.pth\.)tar(\.(gz|xz|bz2))?)$", re.I)
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_RATIO_COUNTS_FROM = 256 * 2**20  # Any archive may unpack to this size, however small it is.
_DEEPEST_PATH = 200
_LONGEST_NAME = 255
# A name that matches needs no other check: it has no dots, underscores or accents where those would matter.
_PLAIN_PATH = re.compile(
    rb"(?:\./)?((?:[A-Za-z0-9][\w.+=, -]{0,200}+/){0,12}+[A-Za-z0-9][\w.+=, -]{0,200}+)(?<!\.db)(?<!\.ini)"
)


def _fits_file_system(raw: bytes, parts: list[str]) -> bool:
    if len(raw) > LONGEST_PATH or len(parts) > _DEEPEST_PATH or b"\0" in raw:
        return False
    return all(len(os.fsencode(part)) <= _LONGEST_NAME for part in parts)


def _stays_inside(link: str, target: str) -> bool:
    """Return whether a link's own text leads to a path within the archive's folder."""
    if not target or "\0" in target or len(target) > LONGEST_PATH:
        return False
    return os.path.normpath(os.path.join(os.path.dirname(link), target)).split("/")[0] not in ("", "..")


class _Unpacker:
    """Adds an archive's members to a draft, and refuses those that are unsafe or pass the site's limits."""

    def __init__(self, draft: Draft, label: str, packed_size: int, profile: Profile) -> None:
        self._draft = draft
        self._label = label
        self._profile = profile
        self._packed_size = packed_size
        self._max_size = parse_size(profile.archive_max_size, "archive_max_size")
        self._room = draft.room()
        allowed_by_ratio = max(_RATIO_COUNTS_FROM, packed_size * profile.archive_max_ratio)
        self._allowed_size = min(self._max_size, self._room, allowed_by_ratio)
        self._size = 0
        self._count = 0
        self._links: dict[str, str] = {}
        self._spellings: dict[str, bytes] = {}  # This has the stored form of each path that is not ASCII.

    def _refuse(self, what: str, detail: str, fix: str = "--no-extract, to store it as it is") -> InputError:
        return InputError(f"{self._label} {what}", f"{detail}\nNothing was added.", fix)

    def check_limits(self, size: int, count: int) -> None:
        profile = self._profile
        fix = "raise that setting, if you trust the archive"
        if count > profile.archive_max_files:
            raise self._refuse("has too many files", f"archive_max_files is {profile.archive_max_files:,}.", fix)
        if size <= self._allowed_size:
            return
        what = f"unpacks to {format_size(size)} or more"
        if size > self._max_size:
            raise self._refuse(what, f"archive_max_size is {profile.archive_max_size}.", fix)
        self._draft.check_room(size, self._label, self._room)
        detail = f"It is {format_size(self._packed_size)} itself, and archive_max_ratio is {profile.archive_max_ratio}."
        raise self._refuse(what, detail, fix)

    def _check_path(self, raw: bytes) -> str:
        """Return a member's path within the draft, or "" for litter that is left out. Refuse an unsafe path."""
        if plain := _PLAIN_PATH.fullmatch(raw):
            return plain[1].decode()
        text = os.fsdecode(raw)
        parts = [part for part in text.split("/") if part not in ("", ".")]
        if re.match(r"/|[A-Za-z]:/", text) or ".." in re.split(r"[/\\]", text):
            raise self._refuse("has a path that leaves its folder", f"It is {text[:300]}.")
        if not _fits_file_system(raw, parts):
            raise self._refuse("has a path that no file system can hold", f"It begins {text[:100]}.")
        if any(map(folders.is_litter, parts)):
            return ""
        return self._join_accents("/".join(parts))

    def _join_accents(self, stored: str) -> str:
        """Return the path as a script would type it. macOS stores é as an e and an accent."""
        path = unicodedata.normalize("NFC", stored)
        if not stored.isascii():
            spelling = os.fsencode(stored)
            if self._spellings.setdefault(path, spelling) != spelling:
                raise self._refuse("has two names that differ only in how an accent is stored", f"They read {path}.")
        return path

    def add(self, member: Member) -> None:
        self._size += member.size
        self._count += 1
        self.check_limits(self._size, self._count)
        path = self._check_path(member.name)
        if not path:
            return
        self._links.pop(path, None)  # As with tar, the last member of one name counts.
        if member.kind == "file":
            self._draft.put(path, member.size, member.read, str(self._count), member.executable)
        elif member.kind == "folder":
            self._draft.folder(path)
        elif member.kind == "link":
            self._links[path] = unicodedata.normalize("NFC", os.fsdecode(member.target))
        elif member.kind == "hard link":
            self._add_hard_link(path, member.target)
        else:
            raise self._refuse(f"has a {member.kind}", f"It is {path}.", "unpack it yourself, and add the folder")

    def _add_hard_link(self, path: str, target: bytes) -> None:
        original = self._draft.entries.get(self._check_path(target))
        if original is None:
            raise self._refuse("has a hard link to a file that it does not hold", f"It is {path}.")
        if original.path != path:
            self._draft.duplicate(path, original)

    def make_links(self) -> None:
        """Make the symbolic links. They come last, so that nothing is ever written through one."""
        for path in self._links:
            self._draft.folder(path.rpartition("/")[0])
        for path, target in self._links.items():
            if not _stays_inside(path, target):
                raise self._refuse_link(path)
            self._draft.link(path, target)
        for path in self._links:
            if self._draft.leads_out(path):  # One link may lead out through another.
                raise self._refuse_link(path)

    def _refuse_link(self, path: str) -> InputError:
        return self._refuse("has a link that leaves its folder", f"{path} leads to {self._links[path][:300]}.")


def _unpack_zip(file: IO[bytes], unpacker: _Unpacker, draft: Draft) -> None:
    with zipfile.ZipFile(file) as archive:
        size = sum(info.file_size for info in archive.infolist())
        unpacker.check_limits(size, len(archive.infolist()))
        draft.meter.begin("unpacking", size)
        for member in members.read_zip(archive):
            unpacker.add(member)


def _unpack_tar(file: IO[bytes], head: bytes, unpacker: _Unpacker, draft: Draft) -> None:
    draft.meter.begin("unpacking", os.fstat(file.fileno()).st_size, file.tell)
    with closing(members.read_tar(file, head)) as listed:
        for member in listed:
            unpacker.add(member)


def _explain_damage(label: str, head: bytes, error: Exception) -> InputError:
    cause = str(error) or "It ends too soon"
    if head.lstrip().startswith(b"<"):
        cause = "It is a web page"
    detail = f"{cause[0].upper()}{cause[1:]}. Nothing was added."
    return InputError(f"{label} is cut short, damaged or not an archive", detail, "download or copy it again")


def unpack(draft: Draft, archive: Path, label: str, profile: Profile) -> None:
    """Add the members of a zip or tar file to the draft. `label` names the archive in errors."""
    unpacker = _Unpacker(draft, label, archive.stat().st_size, profile)
    head = b""
    try:
        with archive.open("rb", buffering=CHUNK) as file:
            head = file.read(8)
            file.seek(0)
            if head.startswith(_ZIP_MAGIC):
                _unpack_zip(file, unpacker, draft)
            else:
                _unpack_tar(file, head, unpacker, draft)
    except NotImplementedError as error:  # Windows uses Deflate64 for large files.
        raise InputError(f"{label} cannot be unpacked here", f"{error}.", "unzip it, and add the folder") from None
    except members.DAMAGE as error:
        raise _explain_damage(label, head, error) from None
    except OSError as error:
        # gzip and bz2 raise OSError without a number, and a damaged zip file leads to an invalid seek.
        if error.errno not in (None, errno.EINVAL):
            raise
        raise _explain_damage(label, head, error) from None
    unpacker.make_links()
