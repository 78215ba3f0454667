"""Tell whether a model's weights have become NaN, from the first numbers of its tensors."""

import math
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from computeai_hpc.common import log
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.file_formats import pytorch, weights

T = TypeVar("T")
_STRUCT_CODES = {"float64": "d", "float32": "f", "float16": "e", "bfloat16": "H"}
_NUMBERS_SAMPLED = 64
_TENSORS_SAMPLED = 48
_BFLOAT16_INFINITY = 0x7F80


def _sample_size(tensor: Tensor) -> int:
    return min(math.prod(tensor.shape), _NUMBERS_SAMPLED) * struct.calcsize(_STRUCT_CODES[tensor.dtype])


def _is_float_weight(tensor: Tensor) -> bool:
    if tensor.dtype not in _STRUCT_CODES or "optim" in tensor.name:
        return False
    return len(tensor.shape) > 1 or tensor.name.endswith("weight")


def _choose_weights(tensors: list[tuple[Tensor, T]]) -> list[tuple[Tensor, T]]:
    """Choose tensors from all over a model, and its last, since only its head may have been trained."""
    candidates = [(tensor, place) for tensor, place in tensors if _is_float_weight(tensor)]
    stride = len(candidates) // _TENSORS_SAMPLED + 1
    return candidates[::stride] + candidates[-4:]


def _read_samples(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the type and the first bytes of some of a file's weights."""
    if path.suffix == ".safetensors":
        with path.open("rb") as file:
            for tensor, start in _choose_weights(list(weights.in_safetensors(path))):
                file.seek(start)
                yield tensor.dtype, file.read(_sample_size(tensor))
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for tensor, name in _choose_weights(pytorch.in_archive(archive)):
                with archive.open(name) as member:
                    yield tensor.dtype, member.read(_sample_size(tensor))


def _is_mostly_nan(dtype: str, data: bytes) -> bool:
    numbers = [number for (number,) in struct.iter_unpack(f"<{_STRUCT_CODES[dtype]}", data)]
    if dtype == "bfloat16":  # The struct module lacks this type, so its bits are compared, without the sign.
        nan_count = sum(bits & 0x7FFF > _BFLOAT16_INFINITY for bits in numbers)
    else:
        nan_count = sum(map(math.isnan, numbers))
    return 2 * nan_count > len(numbers)


def in_model(path: Path) -> bool:
    """Return whether a PyTorch file, safetensors or a folder of those has NaN weights. Other formats give False."""
    if path.is_dir():
        shards = sorted([*path.glob("*.safetensors"), *path.glob("*model*.bin")])
        return any(map(in_model, shards[-2:]))
    try:
        return any(_is_mostly_nan(dtype, data) for dtype, data in _read_samples(path))
    except Exception as error:  # The readers raise nearly anything for a file of another format.
        log.debug("cannot look for NaN in %s: %r", path, error)
        return False
