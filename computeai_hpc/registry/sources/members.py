"""Read the members of a zip or tar archive in one form, with the standard library.

A reader raises EOFError for an archive that ends early. DAMAGE has the other errors of a damaged archive.
"""

import bz2
import gzip
import io
import lzma
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import IO, Any, Literal, NamedTuple, Self

from computeai_hpc.storage.versions.draft import CHUNK

DAMAGE = (EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
LONGEST_PATH = 3000
MemberKind = Literal["file", "folder", "link", "hard link", "special file", "sparse file"]

_ZIP_MADE_ON_UNIX = 3
_ZIP_ENCRYPTED_FLAG = 1
_ZIP_UTF8_FLAG = 0x800
_TAR_NAME = slice(0, 100)
_TAR_MAGIC = slice(257, 265)
_TAR_PREFIX = slice(345, 500)
_TAR_VOLUME_LABEL = b"V"
_TAR_KINDS: dict[bytes, MemberKind] = {
    tarfile.REGTYPE: "file",
    tarfile.AREGTYPE: "file",
    tarfile.CONTTYPE: "file",
    tarfile.LNKTYPE: "hard link",
    tarfile.SYMTYPE: "link",
    tarfile.DIRTYPE: "folder",
    b"D": "folder",  # GNU tar writes this in an incremental backup.
}
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}


class Member(NamedTuple):
    name: bytes
    kind: MemberKind
    size: int
    executable: bool
    target: bytes  # This is where a link leads.
    read: Callable[[int], bytes]  # This returns exactly so many bytes, until the next member is taken.


def _read_exactly(file: IO[bytes], count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise EOFError
    return data


def _read_zip_name(info: zipfile.ZipInfo) -> bytes:
    """Return a name's bytes. macOS writes UTF-8 without saying so, and PowerShell writes backslashes."""
    is_raw = info.create_system == _ZIP_MADE_ON_UNIX and not info.flag_bits & _ZIP_UTF8_FLAG
    return info.filename.encode("cp437" if is_raw else "utf-8").replace(b"\\", b"/")


def read_zip(archive: zipfile.ZipFile) -> Iterator[Member]:
    """Yield the members of a zip file. Raise NotImplementedError for one that Python cannot unpack."""
    for info in archive.infolist():
        if info.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise NotImplementedError("It is encrypted")
        name = _read_zip_name(info)
        mode = info.external_attr >> 16 if info.create_system == _ZIP_MADE_ON_UNIX else 0
        with archive.open(info) as file:
            kind: MemberKind = "file"
            target = b""
            if name.endswith(b"/"):
                kind = "folder"
            elif stat.S_ISLNK(mode):
                kind = "link"
                target = file.read(LONGEST_PATH + 1)
            yield Member(name, kind, info.file_size, bool(mode & stat.S_IXUSR), target, partial(_read_exactly, file))


class _StrictTarInfo(tarfile.TarInfo):
    """A header that must be whole. Left alone, tarfile takes a cut or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            info = super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise  # A block of zeros is the real end.
        except (tarfile.HeaderError, IndexError, RecursionError) as error:
            raise ValueError(f"a header cannot be read ({error})") from None
        if info.size < 0:
            raise ValueError("a header's size is impossible")
        return info


class _BoundedReader(io.BufferedReader):
    """Refuses a huge read, since tarfile takes a long name into memory at whatever size its header claims."""

    last_read = b""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= CHUNK:
            raise ValueError("a header's size is impossible")
        self.last_read = super().read(size)
        return self.last_read


def _correct_gnu_name(name: bytes, header: bytes) -> bytes:
    """Remove a false prefix. GNU's incremental backups keep times where POSIX has one, and tarfile takes it as that."""
    if header[_TAR_MAGIC] == tarfile.POSIX_MAGIC:
        return name
    prefix = header[_TAR_PREFIX].partition(b"\0")[0]
    own_name = header[_TAR_NAME].partition(b"\0")[0]
    if prefix and name.rstrip(b"/") == prefix + b"/" + own_name.rstrip(b"/"):
        return own_name
    return name


def _describe_tar_member(info: tarfile.TarInfo, header: bytes, read: Callable[[int], bytes]) -> Member:
    kind = _TAR_KINDS.get(info.type, "special file")
    if info.issparse():
        kind = "sparse file"
    elif kind == "file" and info.name.endswith("/"):
        kind = "folder"
    size = 0 if info.isdir() or info.issym() or info.islnk() else info.size
    name = _correct_gnu_name(info.name.encode(errors="surrogateescape"), header)
    target = info.linkname.encode(errors="surrogateescape")
    return Member(name, kind, size, bool(info.mode & stat.S_IXUSR), target, read)


def _decompress(file: IO[bytes], head: bytes) -> Any:
    """Choose a decompressor by content, since browsers unpack a .tar.gz once and keep its name."""
    for magic, decompress in _DECOMPRESSORS.items():
        if head.startswith(magic):
            return decompress(file)
    return file


def read_tar(file: IO[bytes], head: bytes) -> Generator[Member, None, None]:
    """Yield the members of a tar file, which may be compressed. `head` has the file's first bytes."""
    with (
        _BoundedReader(_decompress(file, head), 2**17) as stream,
        tarfile.TarFile(fileobj=stream, tarinfo=_StrictTarInfo, encoding="utf-8") as archive,
    ):
        read = partial(_read_exactly, stream)  # The stream stands at a member's data once its header has been read.
        while (info := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header in memory.
            if info.type != _TAR_VOLUME_LABEL:
                yield _describe_tar_member(info, stream.last_read, read)
        stream.read(CHUNK)  # The checksum of a compressed stream follows the padding.
