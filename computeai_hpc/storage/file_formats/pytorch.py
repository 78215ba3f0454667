"""The tensors in a PyTorch file, from the outline of its pickle. PyTorch itself is not needed."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.file_formats import pickles
from computeai_hpc.storage.file_formats.pickles import PickledCall

if TYPE_CHECKING:
    from zipfile import ZipFile

_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_DTYPES |= {"short": "int16", "char": "int8", "byte": "uint8"}
_ITEM_BYTES = {"float64": 8, "int64": 8, "float32": 4, "int32": 4, "float16": 2, "bfloat16": 2, "int16": 2}
_ITEM_BYTES |= {"complexfloat": 8, "complexdouble": 16}
_MODULE_CONTAINERS = ("_modules", "_parameters", "_buffers")  # A state_dict leaves these out of its names.
_LARGEST_PICKLE = 64 * 2**20
_MOST_VISITS = 1_000_000
_LONGEST_NAME = 500


class StoredTensor(NamedTuple):
    tensor: Tensor
    key: str  # This names the member of the archive that holds its numbers.


def tensors(path: Path) -> list[Tensor]:
    """Return the tensors of a file that torch.save wrote, in either of its formats."""
    import zipfile  # Each rank imports this module, and few of them open a zip.

    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        if is_zip:
            with zipfile.ZipFile(file) as archive:
                return [tensor for tensor, _ in in_archive(archive)]
        head = io.BytesIO(file.read(_LARGEST_PICKLE // 8))
    root = pickles.read_outline(head).root
    if isinstance(root, int):
        # Before torch 1.6, a magic number, a version and the system's description come before the object.
        for _ in range(3):
            root = pickles.read_outline(head).root
    return [stored.tensor for stored in _find_tensors(root)]


def in_archive(archive: ZipFile) -> list[tuple[Tensor, str]]:
    """Return each tensor with the name of the member that holds its numbers."""
    pickle_name = find_pickle(archive.namelist())
    if pickle_name is None:
        raise ValueError("it is a zip file that PyTorch did not write")
    with archive.open(pickle_name) as member:
        outline = pickles.read_outline(io.BytesIO(member.read(_LARGEST_PICKLE)))
    return [(stored.tensor, member_name(pickle_name, stored.key)) for stored in _find_tensors(outline.root)]


def find_pickle(members: Iterable[str]) -> str | None:
    """Return the member of a PyTorch archive that holds the pickled object."""
    return next((name for name in members if re.fullmatch(r"[^/]+/data\.pkl", name)), None)


def member_name(pickle_name: str, storage_key: str) -> str:
    """Return the member of a PyTorch archive that holds the numbers of one storage."""
    return f"{pickle_name.removesuffix('.pkl')}/{storage_key}"


def read_storage_sizes(file: IO[bytes]) -> dict[str, int]:
    """Read one pickle, and return the bytes of each storage that it refers to, by the storage's key."""
    sizes = {}
    for persistent_id in pickles.read_outline(file).persistent_ids:
        match persistent_id:
            case ["storage", storage_class, key, _device, int(count), *_]:
                sizes[str(key)] = count * _ITEM_BYTES.get(_dtype(str(storage_class)), 1)
    return sizes


def _dtype(pickled_name: str) -> str:
    """Return "float32" for a name such as "torch FloatStorage" or "torch float32"."""
    word = pickled_name.rpartition(" ")[2].removesuffix("Storage").lower()
    return _DTYPES.get(word, word)


def _find_tensors(root: Any) -> Iterator[StoredTensor]:
    pending = [("", root)]
    visited: set[int] = set()
    for _ in range(_MOST_VISITS):
        if not pending:
            return
        name, value = pending.pop()
        function = _function_name(value)
        if re.search(r"_rebuild_(q?tensor(_v\d)?)$", function):
            yield _describe_tensor(name, value)
        elif "_rebuild_parameter" in function:
            pending.append((name, value.arguments[0]))
        elif isinstance(value, PickledCall | dict | list) and id(value) not in visited:
            visited.add(id(value))
            pending += [(_child_name(name, key), child) for key, child in reversed(_children(value).items())]


def _function_name(value: Any) -> str:
    if isinstance(value, PickledCall) and isinstance(value.function, str):
        return value.function
    return ""


def _describe_tensor(name: str, call: PickledCall) -> StoredTensor:
    storage, _offset, shape, *others = call.arguments
    _, storage_class, key, *_ = storage
    # Version 3 has an untyped storage, and names the type after the strides, requires_grad and the hooks.
    pickled_type = others[3] if call.function.endswith("v3") else storage_class
    return StoredTensor(Tensor(name or "(the file)", _dtype(pickled_type), list(map(int, shape))), key)


def _children(value: PickledCall | dict[Any, Any] | list[Any]) -> dict[Any, Any]:
    if isinstance(value, PickledCall):
        return value.items
    if isinstance(value, dict):
        return value
    return dict(enumerate(value))


def _child_name(parent: str, key: object) -> str:
    if key in _MODULE_CONTAINERS:
        return parent
    return f"{parent}.{key}".lstrip(".")[:_LONGEST_NAME]
