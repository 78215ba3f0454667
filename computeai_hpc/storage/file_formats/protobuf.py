"""Walk a protocol buffer by field numbers. The libraries would load a model's weights to reach its header."""

import mmap
import sys
from collections.abc import Iterator
from pathlib import Path


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value - (value >> 63 << 64), at
    raise ValueError("a number has no end")


class ProtobufMessage:
    def __init__(self, data: bytes | memoryview, most: int = sys.maxsize) -> None:
        """`most` bounds the work: it is for the fields and numbers of this message and all within it."""
        self._budget = [most]
        self._fields: dict[int, list[int | memoryview]] = {}
        self._parse(memoryview(data))

    def _spend(self) -> None:
        self._budget[0] -= 1
        if self._budget[0] < 0:
            raise ValueError("it has too many fields")

    def _parse(self, view: memoryview) -> None:
        at = 0
        while at < len(view):
            self._spend()
            key, at = _varint(view, at)
            value: int | memoryview
            if key < 8 or key & 7 not in (0, 1, 2, 5):
                raise ValueError("it is not a protocol buffer")
            if key & 7 == 0:
                value, at = _varint(view, at)
            else:
                length, at = _varint(view, at) if key & 7 == 2 else (8 if key & 7 == 1 else 4, at)
                if not 0 <= length <= len(view) - at:
                    raise ValueError("it is cut short")
                value, at = view[at : at + length], at + length
            self._fields.setdefault(key >> 3, []).append(value)

    @classmethod
    def from_file(cls, path: Path) -> "ProtobufMessage":
        with path.open("rb") as file:
            return cls(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))

    @staticmethod
    def field(number: int, value: bytes) -> bytes:
        """For a value of under 16 KB."""
        return bytes([number << 3 | 2, len(value) & 0x7F | 0x80, len(value) >> 7]) + value

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def blobs(self, number: int) -> list[memoryview]:
        return [value for value in self._fields.get(number, []) if isinstance(value, memoryview)]

    def each(self, number: int) -> Iterator["ProtobufMessage"]:
        for blob in self.blobs(number):
            inner = ProtobufMessage(b"")
            inner._budget = self._budget
            inner._parse(blob)
            yield inner

    def child(self, number: int) -> "ProtobufMessage":
        return next(self.each(number), ProtobufMessage(b""))

    def mapping(self, number: int) -> dict[str, "ProtobufMessage"]:
        return {item.text(1): item.child(2) for item in self.each(number)}

    def text(self, number: int) -> str:
        return b"".join(self.blobs(number)[-1:]).decode(errors="replace")

    def numbers(self, number: int) -> list[int]:
        """Packed or not."""
        found = []
        for value in self._fields.get(number, []):
            if isinstance(value, int):
                found.append(value)
                continue
            at = 0
            while at < len(value):
                self._spend()
                item, at = _varint(value, at)
                found.append(item)
        return found

    def number(self, number: int, default: int = 0) -> int:
        return next(reversed(self.numbers(number)), default)
