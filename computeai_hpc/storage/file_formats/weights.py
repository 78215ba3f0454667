"""The names, types and shapes of the arrays in a file."""

import json
import math
import os
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from computeai_hpc.spec.tensors import Tensor

_LARGEST_HEADER = 100 * 2**20
_SAFETENSORS = {"F": "float", "I": "int", "U": "uint", "BF": "bfloat", "BOOL": "bool"}
_GGUF_WIDTHS = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_GGUF_TYPES = {0: "float32", 1: "float16", 30: "bfloat16"}


def _npy(name: str, file: IO[bytes]) -> Tensor:
    from numpy.lib import format as npy

    header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = header(file)
    return Tensor(name, str(dtype), list(shape))


def npy(path: Path) -> Iterator[Tensor]:
    with path.open("rb") as file:
        yield _npy(path.stem, file)


def npz(path: Path) -> Iterator[Tensor]:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                yield _npy(name.removesuffix(".npy"), member)


def hdf5(path: Path) -> Iterator[Tensor]:
    import h5py

    def visit(group: h5py.Group, prefix: str, above: list[h5py.Group]) -> Iterator[Tensor]:
        for name in group:
            if not isinstance(group.get(name, getlink=True), h5py.HardLink):  # may lead to any other file
                yield Tensor(prefix + name, "link", [])
            elif isinstance(item := group[name], h5py.Dataset):
                yield Tensor(
                    prefix + name,
                    "string" if h5py.check_string_dtype(item.dtype) else str(item.dtype),
                    list(item.shape or ()),
                )
            elif isinstance(item, h5py.Group) and item not in above:
                yield Tensor(f"{prefix}{name}/", "group", [])
                yield from visit(item, f"{prefix}{name}/", [*above, item])

    with h5py.File(path, "r", locking=False) as file:
        yield from visit(file, "", [file["/"]])


def is_keras(path: Path) -> bool:
    import h5py

    with suppress(OSError), h5py.File(path, "r", locking=False) as file:
        return bool({"model_config", "layer_names", "layers", "vars"} & {*file.attrs, *file})
    return False


def safetensors(path: Path) -> Iterator[Tensor]:
    return (tensor for tensor, _ in in_safetensors(path))


def in_safetensors(path: Path) -> Iterator[tuple[Tensor, int]]:
    """Yield each tensor with the place in the file where its numbers begin."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(min(length, _LARGEST_HEADER)))
    header.pop("__metadata__", None)
    if path.stat().st_size < 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0):
        raise ValueError("it is cut short")
    for name, entry in header.items():
        letters = entry["dtype"].rstrip("0123456789")
        dtype = _SAFETENSORS.get(letters, letters.lower()) + entry["dtype"].removeprefix(letters)
        yield Tensor(name, dtype, list(map(int, entry["shape"]))), 8 + length + entry["data_offsets"][0]


def gguf(path: Path) -> Iterator[Tensor]:
    def number(width: int) -> int:
        if len(data := file.read(width)) < width:
            raise ValueError("it is cut short")
        return int.from_bytes(data, "little")

    def skip(kind: int, count: int = 1) -> None:
        if kind in _GGUF_WIDTHS:
            file.seek(_GGUF_WIDTHS[kind] * count, os.SEEK_CUR)
            return
        for _ in range(count):
            file.seek(number(8), os.SEEK_CUR) if kind == 8 else skip(number(4), number(8))

    with path.open("rb") as file:
        if file.read(4) != b"GGUF" or number(4) < 2:
            raise ValueError("it does not begin as GGUF 2 or later does")
        count, settings = number(8), number(8)
        for _ in range(settings):
            skip(8)
            skip(number(4))
        tensors, end = [], 0
        for _ in range(count):
            name = file.read(min(number(8), 4096)).decode(errors="replace")
            shape = [number(8) for _ in range(min(number(4), 8))]
            dtype, offset = _GGUF_TYPES.get(number(4), "quantised"), number(8)
            tensors.append(Tensor(name, dtype, shape[::-1]))
            end = max(end, offset + math.prod(shape) * (1 if dtype == "quantised" else int(dtype[-2:])) // 8)
        if file.tell() + end > path.stat().st_size:
            raise ValueError("it is cut short")
    yield from tensors
