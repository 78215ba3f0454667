"""Check whether a checkpoint file is whole, from the structure of its container. Nothing is unpickled."""

import errno
import json
import os
import re
from typing import IO, NamedTuple

from computeai_hpc.storage.file_formats import hdf5_superblock, pickles, pytorch, safetensors_header

_ZIP = b"PK\x03\x04"
_HDF5 = hdf5_superblock.SIGNATURE
_PICKLE = b"\x80"
_PICKLE_PROTOCOLS = (b"", b"\x02", b"\x03", b"\x04", b"\x05")  # A file that is cut short may end before this byte.
_LEGACY_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_NEVER_RAW_NUMBERS = (".pt", ".pth", ".ckpt", ".tar", ".zip", ".pkl", ".pickle", "pytorch_model.bin")
_HEAD = 64
_LARGEST_INDEX = 100 * 2**20


class IntegrityResult(NamedTuple):
    problem: str | None = None
    checked: bool = True  # This is False where a torn file could pass, as in a format that we do not know.


_WHOLE = IntegrityResult()
_UNCHECKED = IntegrityResult(checked=False)
_CUT_SHORT = IntegrityResult("cut short")


def is_known(path: str) -> bool:
    """Return whether a file begins like one of the formats that we can check."""
    with open(path, "rb") as file:
        return file.read(8).startswith((_ZIP, _HDF5, _PICKLE)) or path.endswith((".safetensors", ".json"))


def check(path: str, checksums: bool = False) -> IntegrityResult:
    """Check a file's structure, and with `checksums` read all of a zip.

    Raises OSError where the file cannot be read, since that is no proof that it is torn.
    """
    with open(path, "rb") as file:
        head = file.read(_HEAD)
        file.seek(0)
        size = os.fstat(file.fileno()).st_size
        if size == 0:
            return IntegrityResult("empty")
        try:
            result = _check_by_signature(path, file, head, size) or _check_by_suffix(path, file, head, size)
            if checksums and head.startswith(_ZIP) and not result.problem:
                return _check_zip_checksums(file)
            return result
        except ImportError:  # A broken install is no sign of a broken file.
            return _UNCHECKED
        except Exception as error:  # Parsers of broken files raise nearly anything.
            # EINVAL comes from a seek to a damaged offset. Any other number is a fault of the file system.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            return IntegrityResult("cut short or damaged")


def _check_by_signature(path: str, file: IO[bytes], head: bytes, size: int) -> IntegrityResult | None:
    """Check the format that a file's first bytes show. They outrank its name, since torch.save accepts any name."""
    if head.startswith(_HDF5):
        return _check_hdf5(path, file, size)
    if head.startswith(_ZIP) or _ZIP.startswith(head):
        return _check_zip(path, file)
    is_legacy_torch = _LEGACY_TORCH_MAGIC in head[:24]
    # A safetensors file begins with a length, which may look like a pickle's first bytes.
    if path.endswith(".safetensors") and not is_legacy_torch:
        return _check_size(size, safetensors_header.read_header(file).file_size)
    if not head.startswith(_PICKLE) or head[1:2] not in _PICKLE_PROTOCOLS:
        return None
    if is_legacy_torch:
        return _check_legacy_torch(file, size)
    return _check_pickle(file, size)


def _check_by_suffix(path: str, file: IO[bytes], head: bytes, size: int) -> IntegrityResult:
    """Check a file that has no known signature.

    Zeros are a sign of damage, since a crash of the file server leaves them. Other bytes are most likely another
    format, such as a compressed joblib file.
    """
    is_zeroed = not any(head)
    if path.endswith((".h5", ".hdf5")) and (is_zeroed or _HDF5.startswith(head)):
        return _check_hdf5(path, file, size)
    if path.endswith((".keras", ".npz")) and is_zeroed:
        return _check_zip(path, file)
    if path.endswith(".json") and size < _LARGEST_INDEX:
        json.load(file)
        return _WHOLE
    # A file of raw numbers may well begin with zeros.
    if is_zeroed and len(head) == _HEAD and path.endswith(_NEVER_RAW_NUMBERS):
        return IntegrityResult("holds only zeros")
    return _UNCHECKED


def _check_size(size: int, expected: int) -> IntegrityResult:
    return _CUT_SHORT if size < expected else _WHOLE


def _check_zip(path: str, file: IO[bytes]) -> IntegrityResult:
    """Check that a zip has all of its members. An exception in mid-save still closes the zip, with some missing."""
    import zipfile  # Each rank imports this module, and few of them check a file.

    with zipfile.ZipFile(file) as archive:
        members = set(archive.namelist())
        pickle_name = pytorch.find_pickle(members)
        if pickle_name is None:
            return _check_members(path, members)
        if archive.getinfo(pickle_name).file_size >= _LARGEST_INDEX:
            return _WHOLE
        with archive.open(pickle_name) as pickled:
            needed = {pytorch.member_name(pickle_name, key) for key in pytorch.read_storage_sizes(pickled)}
    return IntegrityResult("lacks some of its tensors") if needed - members else _WHOLE


def _check_members(path: str, members: set[str]) -> IntegrityResult:
    """Check a zip that has no pickle of PyTorch's."""
    if path.endswith(".keras") and not any(name.startswith("model.weights") for name in members):
        return IntegrityResult("has no weights")
    is_pytorch_archive = any(re.fullmatch(r"[^/]+/version", name) for name in members)
    if is_pytorch_archive or not members:
        return IntegrityResult("has no contents")
    return _WHOLE


def _check_zip_checksums(file: IO[bytes]) -> IntegrityResult:
    """Find holes, which a node that dies can leave in a file of the right size."""
    import zipfile

    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.CRC:  # PyTorch can be told to write no checksums, and then leaves zeros.
                continue
            try:
                with archive.open(member) as data:
                    while data.read(2**20):
                        pass
            except zipfile.BadZipFile:
                return IntegrityResult("fails its checksums")
    return _WHOLE


def _check_pickle(file: IO[bytes], size: int) -> IntegrityResult:
    return _WHOLE if pickles.has_an_end(pickles.skip_arrays(file, size)) else _CUT_SHORT


def _check_legacy_torch(file: IO[bytes], size: int) -> IntegrityResult:
    """Check the format of PyTorch before 1.6: five pickles, and then each storage after 8 bytes for its length."""

    stream = pickles.skip_arrays(file, size)
    for _ in range(3):  # These are a magic number, a version and a description of the system.
        pickles.read_outline(stream)
    storage_sizes = pytorch.read_storage_sizes(stream)
    pickles.read_outline(stream)  # This lists the storages' keys.
    return _check_size(size, file.tell() + sum(8 + length for length in storage_sizes.values()))


def _check_hdf5(path: str, file: IO[bytes], size: int) -> IntegrityResult:
    superblock = hdf5_superblock.read_superblock(file)
    if superblock is None:
        return _check_hdf5_datasets(path)
    if size < superblock.end_of_file:
        return _CUT_SHORT
    # A file that was flushed and then left open can be read, except that HDF5 refuses one of version 3.
    is_readable_while_open = size == superblock.end_of_file and superblock.version < 3
    if superblock.is_open_for_writing and not is_readable_while_open:
        return IntegrityResult("was not closed by its writer")
    return _check_hdf5_datasets(path)


def _check_hdf5_datasets(path: str) -> IntegrityResult:
    """Walk an HDF5 file, which an exception in mid-save may have closed with no datasets. This needs h5py."""
    try:
        import h5py
    except ImportError:
        return _UNCHECKED

    shapes = []

    def note_dataset(_name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset):
            shapes.append(item.shape)

    # A lock would make the script's next save fail.
    with h5py.File(path, "r", locking=False) as file:
        file.visititems(note_dataset)
    return _WHOLE if shapes else IntegrityResult("has no weights")
