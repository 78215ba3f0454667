"""The names, types and shapes of the arrays in a file."""

import math
import os
import re
import zipfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from computeai_hpc.common import extras, log
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.file_formats import hdf5_superblock, safetensors_header

_SAFETENSORS_TYPES = {"F": "float", "I": "int", "U": "uint", "BF": "bfloat", "BOOL": "bool"}
_KERAS_NAMES = {"model_config", "layer_names", "layers", "vars"}
# HDF5 stores the names of groups and attributes between zero bytes, and those of the root near its start.
_KERAS_NAME_BYTES = re.compile(rb"\0(model_config|model_weights|layer_names|layers|vars)\0")
_HDF5_HEAD = 2**20
# A setting of a GGUF file is a number of one of these types and widths, a string, or else an array.
_GGUF_NUMBER_WIDTHS = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_GGUF_STRING = 8
_GGUF_TENSOR_TYPES = {0: "float32", 1: "float16", 30: "bfloat16"}
_GGUF_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "quantised": 1}  # The last is the least that it can be.
_GGUF_LONGEST_NAME = 4096
_GGUF_MOST_DIMENSIONS = 8


def _read_npy_header(name: str, file: IO[bytes]) -> Tensor:
    from numpy.lib import format as npy

    if npy.read_magic(file) == (1, 0):
        shape, _, dtype = npy.read_array_header_1_0(file)
    else:
        shape, _, dtype = npy.read_array_header_2_0(file)
    return Tensor(name, str(dtype), list(shape))


def npy(path: Path) -> Iterator[Tensor]:
    with path.open("rb") as file:
        yield _read_npy_header(path.stem, file)


def npz(path: Path) -> Iterator[Tensor]:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                yield _read_npy_header(name.removesuffix(".npy"), member)


def require_h5py() -> None:
    """Raise an error that names the extra to install, unless h5py is there."""
    extras.require("h5py", "hdf5", "reading an HDF5 file")


def hdf5(path: Path) -> Iterator[Tensor]:
    """Yield the datasets of an HDF5 file, and its groups and links with the types "group" and "link"."""
    require_h5py()
    import h5py

    def visit(group: h5py.Group, prefix: str, parents: list[h5py.Group]) -> Iterator[Tensor]:
        for name in group:
            # Any other link may lead to another file, so it is not followed.
            if not isinstance(group.get(name, getlink=True), h5py.HardLink):
                yield Tensor(prefix + name, "link", [])
                continue
            item = group[name]
            if isinstance(item, h5py.Dataset):
                dtype = "string" if h5py.check_string_dtype(item.dtype) else str(item.dtype)
                yield Tensor(prefix + name, dtype, list(item.shape or ()))
            elif isinstance(item, h5py.Group) and item not in parents:
                yield Tensor(f"{prefix}{name}/", "group", [])
                yield from visit(item, f"{prefix}{name}/", [*parents, item])

    with h5py.File(path, "r", locking=False) as file:
        yield from visit(file, "", [file["/"]])


def is_keras(path: Path) -> bool:
    """Return whether an HDF5 file holds a Keras model or its weights. A job asks this, so h5py may be missing."""
    with log.on_error(f"cannot read {path} as an HDF5 file", OSError):
        if find_spec("h5py") is None:
            return _has_keras_name_bytes(path)
        import h5py

        with h5py.File(path, "r", locking=False) as file:
            return bool(_KERAS_NAMES & {*file.attrs, *file})
    return False


def _has_keras_name_bytes(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HDF5_HEAD)
    return head.startswith(hdf5_superblock.SIGNATURE) and _KERAS_NAME_BYTES.search(head) is not None


def safetensors(path: Path) -> Iterator[Tensor]:
    return (tensor for tensor, _ in in_safetensors(path))


def in_safetensors(path: Path) -> Iterator[tuple[Tensor, int]]:
    """Yield each tensor with the place in the file where its numbers begin."""
    with path.open("rb") as file:
        header = safetensors_header.read_header(file)
    if path.stat().st_size < header.file_size:
        raise ValueError("it is cut short")
    for name, entry in header.entries.items():
        letters = entry["dtype"].rstrip("0123456789")
        bits = entry["dtype"].removeprefix(letters)
        dtype = _SAFETENSORS_TYPES.get(letters, letters.lower()) + bits
        yield Tensor(name, dtype, list(map(int, entry["shape"]))), header.data_start + entry["data_offsets"][0]


def gguf(path: Path) -> Iterator[Tensor]:
    with path.open("rb") as file:
        reader = _GgufReader(file)
        if file.read(4) != b"GGUF" or reader.read_number(4) < 2:
            raise ValueError("it does not begin as GGUF 2 or later does")
        tensor_count = reader.read_number(8)
        setting_count = reader.read_number(8)
        for _ in range(setting_count):
            reader.skip_setting()
        described = [reader.read_tensor() for _ in range(tensor_count)]
        data_size = max((end for _, end in described), default=0)
        if file.tell() + data_size > path.stat().st_size:
            raise ValueError("it is cut short")
    yield from (tensor for tensor, _ in described)


class _GgufReader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read_number(self, width: int) -> int:
        data = self._file.read(width)
        if len(data) < width:
            raise ValueError("it is cut short")
        return int.from_bytes(data, "little")

    def skip_setting(self) -> None:
        self._skip_values(_GGUF_STRING, count=1)  # This is the setting's name.
        self._skip_values(self.read_number(4), count=1)

    def _skip_values(self, value_type: int, count: int) -> None:
        if value_type in _GGUF_NUMBER_WIDTHS:
            self._file.seek(_GGUF_NUMBER_WIDTHS[value_type] * count, os.SEEK_CUR)
            return
        for _ in range(count):
            if value_type == _GGUF_STRING:
                self._file.seek(self.read_number(8), os.SEEK_CUR)
            else:
                item_type = self.read_number(4)
                self._skip_values(item_type, count=self.read_number(8))

    def read_tensor(self) -> tuple[Tensor, int]:
        """Return the next tensor, and the offset that its numbers must reach at least."""
        name_length = min(self.read_number(8), _GGUF_LONGEST_NAME)
        name = self._file.read(name_length).decode(errors="replace")
        dimensions = min(self.read_number(4), _GGUF_MOST_DIMENSIONS)
        shape = [self.read_number(8) for _ in range(dimensions)]
        dtype = _GGUF_TENSOR_TYPES.get(self.read_number(4), "quantised")
        offset = self.read_number(8)
        return Tensor(name, dtype, shape[::-1]), offset + math.prod(shape) * _GGUF_BITS[dtype] // 8
