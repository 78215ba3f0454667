"""Whether a checkpoint file is whole, by its container. Nothing is unpickled."""

import json
import os
import pickletools
import re
import struct
from collections import deque
from typing import IO, Any, NamedTuple

_ZIP, _HDF5, _PICKLE = b"PK\x03\x04", b"\x89HDF\r\n\x1a\n", b"\x80"
_LEGACY_TORCH = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ITEM_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
_ITEM_BYTES |= {"ComplexFloat": 8, "ComplexDouble": 16}
_NEVER_RAW = (".pt", ".pth", ".ckpt", ".tar", ".zip", ".pkl", ".pickle", "pytorch_model.bin")
_LARGEST_INDEX = 100 * 2**20


class IntegrityResult(NamedTuple):
    problem: str | None = None
    checked: bool = True  # False for a format that we do not know


def is_known(path: str) -> bool:
    """Say whether a file begins like one of the formats that we can check."""
    with open(path, "rb") as file:
        return file.read(8).startswith((_ZIP, _HDF5, _PICKLE)) or path.endswith((".safetensors", ".json"))


def check(path: str, checksums: bool = False) -> IntegrityResult:
    """Check a file's structure, and with `checksums` read all of a zip.

    Raises OSError where the file cannot be read, since that is no proof that it is torn.
    """
    with open(path, "rb") as file:
        head = file.read(64)
        file.seek(0)
        size = os.fstat(file.fileno()).st_size
        try:
            verdict = _check(path, file, head, size)
            if checksums and head.startswith(_ZIP) and not verdict.problem:
                return IntegrityResult(_zip_checksums(file))
            return verdict
        except ImportError:  # the environment that had h5py is gone
            return IntegrityResult(checked=False)
        except Exception as error:  # parsers of broken files raise nearly anything
            if isinstance(error, OSError) and error.errno not in (None, 22):
                raise
            return IntegrityResult("cut short or damaged")


def _check(path: str, file: IO[bytes], head: bytes, size: int) -> IntegrityResult:
    if size == 0:
        return IntegrityResult("empty")
    # The first bytes count for more than the name, since torch.save writes its own format under any name.
    if head.startswith(_HDF5):
        return IntegrityResult(_hdf5(path))
    if head.startswith(_ZIP) or _ZIP.startswith(head):
        return IntegrityResult(_zip(path, file))
    # A safetensors file begins with a length, which may look like a pickle's first bytes.
    if path.endswith(".safetensors") and _LEGACY_TORCH not in head[:24]:
        return IntegrityResult(_safetensors(file, size))
    if head.startswith(_PICKLE) and head[1:2] in (b"", b"\x02", b"\x03", b"\x04", b"\x05"):
        return IntegrityResult(_pickle(file, _LEGACY_TORCH in head[:24], size))
    # Other bytes under these names are another format, such as a compressed joblib file, and no sign of damage.
    if path.endswith((".h5", ".hdf5")) and (_HDF5.startswith(head) or not any(head)):
        return IntegrityResult(_hdf5(path))
    if path.endswith((".keras", ".npz")) and not any(head):
        return IntegrityResult(_zip(path, file))
    if path.endswith(".json") and size < _LARGEST_INDEX:
        json.load(file)
        return IntegrityResult()
    # A crash of the file server leaves zeros. A file of raw numbers may well begin with some.
    is_zeroed = len(head) == 64 and not any(head) and path.endswith(_NEVER_RAW)
    return IntegrityResult("holds only zeros") if is_zeroed else IntegrityResult(checked=False)


def _storages(file: IO[bytes]) -> dict[str, int]:
    """The bytes of each tensor storage that a torch pickle refers to, from its opcodes."""
    storages, memo = {}, dict[Any, Any]()
    recent = deque[Any](maxlen=7)
    for opcode, argument, _ in pickletools.genops(file):
        if opcode.name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = recent[-1]
        elif opcode.name == "BINPERSID":
            # ("storage", type, key, device, count[, view])
            values = [value for value in recent if value is not None]
            if len(values) >= 4 and isinstance(values[-1], int):
                kind = re.search(r"(\w+)Storage", str(values[-4]))
                storages[str(values[-3])] = values[-1] * _ITEM_BYTES.get(kind[1] if kind else "", 1)
        elif opcode.name != "FRAME":
            recent.append(memo.get(argument) if opcode.name in ("BINGET", "LONG_BINGET") else argument)
    return storages


def _zip(path: str, file: IO[bytes]) -> str | None:
    """An exception in mid-save, such as from a signal handler, still closes the zip, with members missing."""
    import zipfile

    with zipfile.ZipFile(file) as archive:
        members = set(archive.namelist())
        index = next((name for name in members if re.fullmatch(r"[^/]+/data\.pkl", name)), None)
        if path.endswith(".keras") and not index and not any(name.startswith("model.weights") for name in members):
            return "has no weights"
        if index and archive.getinfo(index).file_size < _LARGEST_INDEX:
            with archive.open(index) as pickled:
                if {f"{index[:-4]}/{key}" for key in _storages(pickled)} - members:
                    return "lacks some of its tensors"
        elif not members or (not index and any(re.fullmatch(r"[^/]+/version", name) for name in members)):
            return "has no contents"
    return None


def _zip_checksums(file: IO[bytes]) -> str | None:
    """Find holes, which a node that dies can leave in a file of the right size."""
    import zipfile

    with zipfile.ZipFile(file) as archive:
        # PyTorch can be told to write no checksums, and then leaves zeros.
        for member in (member for member in archive.infolist() if member.CRC):
            try:
                with archive.open(member) as data:
                    while data.read(2**20):
                        pass
            except zipfile.BadZipFile:
                return "fails its checksums"
    return None


class _Skipping:
    """Seeks over the large strings in a pickle, which hold its arrays."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size
        self.readline = file.readline

    def read(self, count: int) -> bytes:
        if count < 2**20:
            return self._file.read(count)
        # Zeros cost no memory until they are touched.
        return bytes(count) if self._file.seek(count, os.SEEK_CUR) <= self._size else b""


def _pickle(file: IO[bytes], is_torch: bool, size: int) -> str | None:
    stream: Any = _Skipping(file, size)
    if not is_torch:
        # joblib puts raw arrays between the opcodes; what can be seen is that the pickle ends.
        for _, argument, _ in pickletools.genops(stream):
            if isinstance(argument, str) and argument.startswith("joblib.numpy_pickle"):
                file.seek(-1, os.SEEK_END)
                return None if file.read() == b"." else "cut short"
        return None
    # Five pickles: a magic number, a version, the system, the object and its keys. Then each storage, after its length.
    storages = [_storages(stream) for _ in range(5)][3]
    return "cut short" if size < file.tell() + sum(8 + length for length in storages.values()) else None


def _safetensors(file: IO[bytes], size: int) -> str | None:
    (length,) = struct.unpack("<Q", file.read(8))
    header = json.loads(file.read(min(length, _LARGEST_INDEX)))
    end = max((entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"), default=0)
    return "cut short" if size < 8 + length + end else None


def _hdf5(path: str) -> str | None:
    import h5py

    datasets = []
    # Without a lock, which would make the script's next save fail.
    with h5py.File(path, "r", locking=False) as file:
        file.visititems(lambda _, item: datasets.append(item.shape) if isinstance(item, h5py.Dataset) else None)
    return None if datasets else "has no weights"
