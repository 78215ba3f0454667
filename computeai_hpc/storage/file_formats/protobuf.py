"""Walk a protocol buffer by field numbers. The libraries would load a model's weights to reach its header."""

import mmap
import sys
from collections.abc import Iterator
from pathlib import Path

# A field's key is its number, followed by three bits for one of these wire types.
_VARINT = 0
_FIXED64 = 1
_LENGTH_DELIMITED = 2
_FIXED32 = 5
_FIXED_LENGTHS = {_FIXED64: 8, _FIXED32: 4}
_WIRE_TYPES = (_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32)
# A map is stored as repeated messages with these two fields.
MAP_KEY = 1
MAP_VALUE = 2


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    """Return the signed 64-bit number that begins at this place, and the place after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value - (value >> 63 << 64), at
    raise ValueError("a number has no end")


class ProtobufMessage:
    """A message whose inner messages are parsed only when they are asked for."""

    def __init__(self, data: bytes | memoryview, most: int = sys.maxsize) -> None:
        """Parse the top level. `most` bounds the fields and numbers read of this message and all within it."""
        self._budget = [most]  # It is a list so that the inner messages can share it.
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
            key, at = _read_varint(view, at)
            number = key >> 3
            wire_type = key & 7
            if number < 1 or wire_type not in _WIRE_TYPES:
                raise ValueError("it is not a protocol buffer")
            value: int | memoryview
            if wire_type == _VARINT:
                value, at = _read_varint(view, at)
            else:
                if wire_type == _LENGTH_DELIMITED:
                    length, at = _read_varint(view, at)
                else:
                    length = _FIXED_LENGTHS[wire_type]
                if not 0 <= length <= len(view) - at:
                    raise ValueError("it is cut short")
                value = view[at : at + length]
                at += length
            self._fields.setdefault(number, []).append(value)

    @classmethod
    def from_file(cls, path: Path) -> "ProtobufMessage":
        with path.open("rb") as file:
            return cls(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))

    @staticmethod
    def field(number: int, value: bytes) -> bytes:
        """Encode one field of bytes. The value must be under 16 KB, and the number under 16."""
        return bytes([number << 3 | _LENGTH_DELIMITED, len(value) & 0x7F | 0x80, len(value) >> 7]) + value

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def blobs(self, number: int) -> list[memoryview]:
        """Return the raw values of a field that is not a varint."""
        return [value for value in self._fields.get(number, []) if isinstance(value, memoryview)]

    def each(self, number: int) -> Iterator["ProtobufMessage"]:
        """Yield the messages of a repeated field."""
        for blob in self.blobs(number):
            inner = ProtobufMessage(b"")
            inner._budget = self._budget
            inner._parse(blob)
            yield inner

    def child(self, number: int) -> "ProtobufMessage":
        """Return the message in a field, or an empty one."""
        return next(self.each(number), ProtobufMessage(b""))

    def mapping(self, number: int) -> dict[str, "ProtobufMessage"]:
        """Return a field of the type map<string, message>."""
        return {item.text(MAP_KEY): item.child(MAP_VALUE) for item in self.each(number)}

    def text(self, number: int) -> str:
        return b"".join(self.blobs(number)[-1:]).decode(errors="replace")

    def numbers(self, number: int) -> list[int]:
        """Return the integers of a repeated field, whether it is packed or not."""
        found = []
        for value in self._fields.get(number, []):
            if isinstance(value, int):
                found.append(value)
                continue
            at = 0
            while at < len(value):
                self._spend()
                item, at = _read_varint(value, at)
                found.append(item)
        return found

    def number(self, number: int, default: int = 0) -> int:
        return next(reversed(self.numbers(number)), default)
