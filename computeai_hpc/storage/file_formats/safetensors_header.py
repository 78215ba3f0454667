"""Read the header of a safetensors file: its length, and then JSON that describes each tensor."""

import json
import struct
from typing import IO, Any, NamedTuple

_LENGTH = struct.Struct("<Q")
_LARGEST_HEADER = 100 * 2**20


class SafetensorsHeader(NamedTuple):
    entries: dict[str, Any]  # Each tensor's name leads to its "dtype", "shape" and "data_offsets".
    data_start: int  # The offsets are counted from this place in the file.

    @property
    def file_size(self) -> int:
        """Return the size that the file has when it is whole."""
        ends = (entry["data_offsets"][1] for entry in self.entries.values())
        return self.data_start + max(ends, default=0)


def read_header(file: IO[bytes]) -> SafetensorsHeader:
    """Read from the start of a file. A damaged header may raise any error."""
    (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
    entries = json.loads(file.read(min(length, _LARGEST_HEADER)))
    entries.pop("__metadata__", None)
    return SafetensorsHeader(entries, _LENGTH.size + length)
