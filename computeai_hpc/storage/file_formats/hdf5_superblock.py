"""Read the superblock of an HDF5 file, which shows without h5py whether the file was written to its end.

The layout is in section II.A of the HDF5 File Format Specification.
"""

from typing import IO, NamedTuple

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SMALLEST_USER_BLOCK = 512
_LONGEST = 128
_VERSION_AT = 8
_OPEN_FOR_WRITING = 0b101  # These are the flags of a plain writer and of an SWMR writer.


class _SuperblockLayout(NamedTuple):
    """The places of the fields that are read."""

    address_size_at: int
    flags_at: int
    addresses_at: int  # The third address from here is that of the file's end.


_LAYOUTS = {
    0: _SuperblockLayout(address_size_at=13, flags_at=20, addresses_at=24),
    1: _SuperblockLayout(address_size_at=13, flags_at=20, addresses_at=28),
    2: _SuperblockLayout(address_size_at=9, flags_at=11, addresses_at=12),
    3: _SuperblockLayout(address_size_at=9, flags_at=11, addresses_at=12),
}


class Superblock(NamedTuple):
    version: int
    end_of_file: int  # This is the file's size as of the last flush.
    is_open_for_writing: bool  # The writer clears the flag when it closes the file.


def read_superblock(file: IO[bytes]) -> Superblock | None:
    """Return the superblock, or None if its version is unknown. Raises ValueError if it is missing or cut short."""
    block = _find(file)
    version = _read_number(block, _VERSION_AT, 1)
    layout = _LAYOUTS.get(version)
    if layout is None:
        return None
    address_size = _read_number(block, layout.address_size_at, 1)
    end_of_file = _read_number(block, layout.addresses_at + 2 * address_size, address_size)
    flags = _read_number(block, layout.flags_at, 1)
    return Superblock(version, end_of_file, bool(flags & _OPEN_FOR_WRITING))


def _find(file: IO[bytes]) -> bytes:
    """Return the bytes from the signature on. A user block of 512, 1024, 2048 or more bytes may come first."""
    offset = 0
    while True:
        file.seek(offset)
        block = file.read(_LONGEST)
        if block.startswith(SIGNATURE):
            return block
        if not block:
            raise ValueError("it has no HDF5 superblock")
        offset = max(2 * offset, _SMALLEST_USER_BLOCK)


def _read_number(block: bytes, at: int, size: int) -> int:
    if len(block) < at + size:
        raise ValueError("it is cut short")
    return int.from_bytes(block[at : at + size], "little")
