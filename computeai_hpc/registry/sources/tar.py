"""The members of a tar stream. Python's tarfile takes longer to list 100,000 files than tar does to extract them."""

import struct
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

_BLOCK = 512
_END = bytes(_BLOCK)
_HEADER = struct.Struct("100s8s16x12s12x8sc100s8s80x155s12x")
_LONGEST_EXTENSION = 2**20
Kind = Literal["file", "folder", "link", "hard link", "special file", "sparse file"]
_KINDS: dict[bytes, Kind] = {
    b"0": "file", b"\0": "file", b"7": "file", b"1": "hard link", b"2": "link", b"5": "folder", b"D": "folder",
    b"S": "sparse file",
}  # fmt: skip


class Member(NamedTuple):
    name: bytes
    kind: Kind
    size: int
    executable: bool
    target: bytes
    read: Callable[[int], bytes]


def _number(field: bytes) -> int:
    try:
        return int(field.rstrip(b"\0 ") or b"0", 8)
    except ValueError:
        if field[0] == 0x80:  # too large for octal
            return int.from_bytes(field[1:])
        raise ValueError("a header is not a tar file's") from None


def _checksum(block: bytes) -> int:
    # Adler's low half is the sum of the bytes, for as few as 256 of them. The field itself counts as spaces.
    add = zlib.adler32
    return (add(block[:148], 0) & 0xFFFF) + (add(block[156:384], 0) & 0xFFFF) + (add(block[384:], 0) & 0xFFFF) + 8 * 32


@lru_cache(16)
def _is_executable(mode: bytes) -> bool:
    return bool(_number(mode) & 0o100)


def _pax(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    while data.strip(b"\0"):
        length = int(data.partition(b" ")[0])
        key, equals, value = data[: max(0, length - 1)].partition(b" ")[2].partition(b"=")
        if not equals:
            raise ValueError("an extended header is damaged")
        yield key, value
        data = data[length:]


class TarReader:
    """Raises EOFError for a stream that ends early, and ValueError for a damaged one."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._left = 0  # of the member's bytes and their padding

    def _take(self, count: int) -> bytes:
        if len(data := self._read(count)) < count:
            raise EOFError
        self._left -= count
        return data

    def __iter__(self) -> Iterator[Member]:
        extended: dict[bytes, bytes] = {}
        while (block := self._take(_BLOCK)) != _END:
            name, mode, length, checksum, flag, target, magic, prefix = _HEADER.unpack(block)
            if _number(checksum) != _checksum(block):
                raise ValueError("a header's checksum is wrong")
            size = 0 if flag in b"125" else int(extended[b"size"]) if b"size" in extended else _number(length)
            if size < 0 or (flag in b"xgLK" and size > _LONGEST_EXTENSION):
                raise ValueError("a header's size is impossible")
            self._left = size + -size % _BLOCK
            if flag == b"x":
                extended.update(_pax(self._take(size)))
            elif flag in b"LK":
                extended[b"path" if flag == b"L" else b"linkpath"] = self._take(size).rstrip(b"\0")
            elif flag not in b"gV":
                name = name.partition(b"\0")[0]
                if prefix[0] and magic == b"ustar\x0000":
                    name = prefix.partition(b"\0")[0] + b"/" + name
                kind = _KINDS.get(flag, "special file")
                target = target.partition(b"\0")[0] if kind != "file" else b""
                if extended:
                    kind = "sparse file" if any(key.startswith(b"GNU.sparse") for key in extended) else kind
                    name, target, extended = extended.get(b"path", name), extended.get(b"linkpath", target), {}
                kind = "folder" if name.endswith(b"/") and kind == "file" else kind
                yield Member(name, kind, size, _is_executable(mode), target, self._take)
            while self._left > 0:
                self._take(min(self._left, 2**20))
