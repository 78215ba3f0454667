"""Unpack an archive into a draft, trusting nothing in it."""

import bz2
import gzip
import io
import lzma
import os
import re
import stat
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.units import format_size, parse_size
from computeai_hpc.errors import InputError
from computeai_hpc.registry.sources import tar
from computeai_hpc.registry.sources.tar import Member
from computeai_hpc.storage.versions import folders
from computeai_hpc.storage.versions.draft import CHUNK, Draft

SUFFIX = re.compile(r"\.(zip|tgz|txz|tbz2?|(?<!\.pth\.)tar(\.(gz|xz|bz2))?)$", re.I)
_CODECS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}
_RATIO_FROM = 256 * 2**20
_LONGEST_PATH, _DEEPEST = 3000, 200
# Most names need no more checks than this: no dots, underscores or accents where they would matter.
_PLAIN = re.compile(
    rb"(?:\./)?((?:[A-Za-z0-9][\w.+=, -]{0,200}+/){0,12}+[A-Za-z0-9][\w.+=, -]{0,200}+)(?<!\.db)(?<!\.ini)"
)
_UNIX, _UTF8_FLAG, _ENCRYPTED_FLAG = 3, 0x800, 1


class _Unpacking:
    def __init__(self, draft: Draft, label: str, packed: int, profile: Profile) -> None:
        self._draft, self._label, self._profile, self._packed = draft, label, profile, packed
        self._most = parse_size(profile.archive_max_size, "archive_max_size")
        self._room, self._size, self._count = draft.room(), 0, 0
        self._safe = min(self._most, self._room, max(_RATIO_FROM, packed * profile.archive_max_ratio))
        self._links: dict[str, str] = {}
        self._spelt: dict[str, bytes] = {}  # for names that are not ASCII

    def _refuse(self, what: str, detail: str, fix: str = "--no-extract, to store it as it is") -> InputError:
        return InputError(f"{self._label} {what}", f"{detail}\nNothing was added.", fix)

    def check_limits(self, size: int, count: int) -> None:
        profile, fix = self._profile, "raise that setting, if you trust the archive"
        if count > profile.archive_max_files:
            raise self._refuse("has too many files", f"archive_max_files is {profile.archive_max_files:,}.", fix)
        if size <= self._safe:
            return
        grows = f"unpacks to {format_size(size)} or more"
        if size > self._most:
            raise self._refuse(grows, f"archive_max_size is {profile.archive_max_size}.", fix)
        self._draft.check_room(size, self._label, self._room)
        detail = f"It is {format_size(self._packed)} itself, and archive_max_ratio is {profile.archive_max_ratio}."
        raise self._refuse(grows, detail, fix)

    def _path(self, raw: bytes) -> str:
        """Empty for what is to be left out."""
        if plain := _PLAIN.fullmatch(raw):
            return plain[1].decode()
        text = os.fsdecode(raw)
        parts = [part for part in text.split("/") if part not in ("", ".")]
        if re.match(r"/|[A-Za-z]:/", text) or ".." in re.split(r"[/\\]", text):
            raise self._refuse("has a path that leaves its folder", f"It is {text[:300]}.")
        if (
            len(raw) > _LONGEST_PATH
            or len(parts) > _DEEPEST
            or "\0" in text
            or any(len(os.fsencode(p)) > 255 for p in parts)
        ):
            raise self._refuse("has a path that no file system can hold", f"It begins {text[:100]}.")
        if any(map(folders.is_litter, parts)):
            return ""
        # macOS stores é as e and an accent, which a name typed in a script would not match.
        path = unicodedata.normalize("NFC", "/".join(parts))
        if not raw.isascii() and self._spelt.setdefault(path, spelling := os.fsencode("/".join(parts))) != spelling:
            raise self._refuse("has two names that differ only in how an accent is stored", f"They read {path}.")
        return path

    def add(self, member: Member) -> None:
        self._size, self._count = self._size + member.size, self._count + 1
        self.check_limits(self._size, self._count)
        draft, path = self._draft, self._path(member.name)
        if not path:
            return
        self._links.pop(path, None)  # as with tar, the last of one name counts
        if member.kind == "file":
            draft.put(path, member.size, member.read, str(self._count), member.executable)
        elif member.kind == "folder":
            draft.folder(path)
        elif member.kind == "link":
            self._links[path] = unicodedata.normalize("NFC", os.fsdecode(member.target))
        elif member.kind == "hard link":
            original = draft.entries.get(self._path(member.target))
            if original is None:
                raise self._refuse("has a hard link to a file that it does not hold", f"It is {path}.")
            if original.path != path:
                draft.duplicate(path, original)
        else:
            raise self._refuse(f"has a {member.kind}", f"It is {path}.", "unpack it yourself, and add the folder")

    def finish(self) -> None:
        """Links come last, so that nothing is ever written through one."""
        for path in self._links:
            self._draft.folder(path.rpartition("/")[0])
        for path, target in self._links.items():
            self._check_link(path, not target or "\0" in target or len(target) > _LONGEST_PATH)
            self._check_link(
                path, os.path.normpath(os.path.join(os.path.dirname(path), target)).split("/")[0] in ("", "..")
            )
            self._draft.link(path, target)
        for path in self._links:  # one link may lead out through another
            self._check_link(path, self._draft.leads_out(path))

    def _check_link(self, path: str, leads_out: bool) -> None:
        if leads_out:
            raise self._refuse("has a link that leaves its folder", f"{path} leads to {self._links[path][:300]}.")


def _zip_name(info: zipfile.ZipInfo) -> bytes:
    """macOS writes its names' bytes without saying that they are UTF-8; PowerShell writes backslashes."""
    as_stored = info.create_system == _UNIX and not info.flag_bits & _UTF8_FLAG
    return (info.filename.encode("cp437") if as_stored else info.filename.encode()).replace(b"\\", b"/")


def _of_zip(file: IO[bytes], unpacking: _Unpacking, draft: Draft) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        listed = archive.infolist()
        unpacking.check_limits(size := sum(info.file_size for info in listed), len(listed))
        draft.meter.begin("unpacking", size)
        for info in listed:
            if info.flag_bits & _ENCRYPTED_FLAG:
                raise NotImplementedError("It is encrypted")
            name, mode = _zip_name(info), info.external_attr >> 16 if info.create_system == _UNIX else 0
            with archive.open(info) as member:

                def read(count: int, member: IO[bytes] = member) -> bytes:
                    if len(data := member.read(count)) < count:
                        raise EOFError
                    return data

                kind: tar.Kind = "folder" if name.endswith(b"/") else "link" if stat.S_ISLNK(mode) else "file"
                target = member.read(_LONGEST_PATH + 1) if kind == "link" else b""
                yield Member(name, kind, info.file_size, bool(mode & 0o100), target, read)


def _of_tar(file: IO[bytes], head: bytes, draft: Draft) -> Iterator[Member]:
    # By content, since browsers unpack a .tar.gz once and keep its name.
    codec = next((codec for magic, codec in _CODECS.items() if head.startswith(magic)), None)
    with ExitStack() as stack:
        stream = stack.enter_context(io.BufferedReader(codec(file), 2**17)) if codec else file
        draft.meter.begin("unpacking", os.fstat(file.fileno()).st_size, file.tell)
        yield from tar.TarReader(stream.read)
        stream.read(CHUNK)  # the checksum of the compressed stream follows the padding


def unpack(draft: Draft, archive: Path, label: str, profile: Profile) -> None:
    unpacking = _Unpacking(draft, label, archive.stat().st_size, profile)
    try:
        with archive.open("rb", buffering=CHUNK) as file:
            head, _ = file.read(8), file.seek(0)
            is_zip = head.startswith((b"PK\x03\x04", b"PK\x05\x06"))
            for member in _of_zip(file, unpacking, draft) if is_zip else _of_tar(file, head, draft):
                unpacking.add(member)
    except NotImplementedError as error:  # Windows uses Deflate64 for large files
        raise InputError(f"{label} cannot be unpacked here", f"{error}.", "unzip it, and add the folder") from None
    except (EOFError, ValueError, OSError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno not in (None, 22):
            raise
        cause = "It is a web page." if head.lstrip()[:1] == b"<" else f"{str(error) or 'It ends too soon'}."
        title, fix = f"{label} is cut short, damaged or not an archive", "download or copy it again"
        raise InputError(title, f"{cause[0].upper()}{cause[1:]} Nothing was added.", fix) from None
    unpacking.finish()
