"""Tell whether a model's weights have become NaN, from the first numbers of its tensors."""

import math
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.file_formats import pytorch, weights

T = TypeVar("T")
_FORMATS = {"float64": "d", "float32": "f", "float16": "e", "bfloat16": "H"}
_NUMBERS = 64
_TENSORS = 48
_BFLOAT16_INFINITY = 0x7F80


def _size(tensor: Tensor) -> int:
    return min(math.prod(tensor.shape), _NUMBERS) * struct.calcsize(_FORMATS[tensor.dtype])


def _some_weights(tensors: list[tuple[Tensor, T]]) -> list[tuple[Tensor, T]]:
    """Choose tensors from all over a model, and its last, since only its head may have been trained."""
    floats = [(tensor, where) for tensor, where in tensors if tensor.dtype in _FORMATS and "optim" not in tensor.name]
    own = [(tensor, where) for tensor, where in floats if len(tensor.shape) > 1 or tensor.name.endswith("weight")]
    return own[:: len(own) // _TENSORS + 1] + own[-4:]


def _samples(path: Path) -> Iterator[tuple[str, bytes]]:
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            for tensor, start in _some_weights(list(weights.in_safetensors(path))):
                file.seek(start)
                yield tensor.dtype, file.read(_size(tensor))
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for tensor, name in _some_weights(pytorch.in_archive(archive)):
                with archive.open(name) as member:
                    yield tensor.dtype, member.read(_size(tensor))


def _is_mostly_nan(dtype: str, data: bytes) -> bool:
    numbers = [number for (number,) in struct.iter_unpack(f"<{_FORMATS[dtype]}", data)]
    if dtype == "bfloat16":
        return 2 * sum(bits & 0x7FFF > _BFLOAT16_INFINITY for bits in numbers) > len(numbers)
    return 2 * sum(map(math.isnan, numbers)) > len(numbers)


def in_model(path: Path) -> bool:
    """Look into a PyTorch file, safetensors, or a folder of those. For other formats the answer is no."""
    if path.is_dir():
        return any(map(in_model, sorted([*path.glob("*.safetensors"), *path.glob("*model*.bin")])[-2:]))
    try:
        return any(_is_mostly_nan(dtype, data) for dtype, data in _samples(path))
    except Exception:  # The readers raise nearly anything for a file of another format.
        return False
