"""Read the tensors of a PyTorch checkpoint without running any code that it names. Runs in the user's Python.

torch.load either runs such code, or refuses a checkpoint that has a whole model or an argparse.Namespace in it.
"""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any, Collection, Iterator

import computeai_inject

_MODULE_CONTAINERS = ("_modules", "_parameters", "_buffers")  # A state_dict leaves these out of its names.
_STORAGE_TYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
_STORAGE_TYPES.update({"Short": "int16", "Char": "int8", "Byte": "uint8", "ComplexFloat": "complex64"})
_SAFETENSORS_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
_SAFETENSORS_TYPES.update({"I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8"})


class Unbuilt:
    """Stands for the object that a pickle would have built. Each class or function that it names gets a subclass."""

    pickled_name = ""
    arguments: "tuple[Any, ...]"
    entries: "dict[Any, Any]"

    def __new__(cls, *arguments: Any, **_: Any) -> "Unbuilt":
        made = super().__new__(cls)
        made.arguments = arguments
        made.entries = {}
        return made

    def __call__(self, *_: Any) -> "Unbuilt":
        return Unbuilt()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.entries.update(state)

    def extend(self, _: Any) -> None:
        """Drop the items of a list of the script's own class."""

    append = add = extend


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("Unbuilt", (Unbuilt,), {"pickled_name": name})

    def persistent_load(self, reference: Any) -> Any:
        return reference


def _list_tensors(root: Any) -> "Iterator[tuple[str, Unbuilt]]":
    """Yield the tensors of a pickle, named as storage/file_formats/pytorch.py names them."""
    pending = [("", root)]
    visited = set()
    while pending:
        name, value = pending.pop()
        function = value.pickled_name if isinstance(value, Unbuilt) else ""
        if function.startswith("_rebuild_tensor"):
            yield name, value
        elif function.startswith("_rebuild_parameter"):
            pending.append((name, value.arguments[0]))
        elif isinstance(value, (Unbuilt, dict, list, tuple)) and id(value) not in visited:
            visited.add(id(value))
            pending += [(_name_child(name, key), child) for key, child in reversed(_list_children(value))]


def _list_children(value: Any) -> "list[tuple[Any, Any]]":
    entries = value.entries if isinstance(value, Unbuilt) else value
    return list(entries.items() if isinstance(entries, dict) else enumerate(entries))


def _name_child(parent: str, key: Any) -> str:
    return parent if key in _MODULE_CONTAINERS else f"{parent}.{key}".lstrip(".")


def _from_bytes(numbers: bytes, type_name: str) -> Any:
    import torch

    dtype = computeai_inject.load("computeai_graph").find_constant(type_name, torch.dtype)
    return torch.frombuffer(bytearray(numbers), dtype=dtype) if numbers else torch.empty(0, dtype=dtype)


def _read_archive(path: Path, wanted: "Collection[str]") -> "dict[str, Any]":
    found = {}
    storages = {}  # A recurrent layer's weights, and tied ones, share a storage.
    with zipfile.ZipFile(path) as archive:
        pickled = next(name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
        with archive.open(pickled) as member:
            root = _InertUnpickler(member).load()
        for name, call in _list_tensors(root):
            if name not in wanted:
                continue
            (_, storage_class, key, *_), offset, shape, strides, *others = call.arguments
            # Version 3 has an untyped storage, and names the type after requires_grad and the hooks.
            word = (others[2] if call.pickled_name.endswith("v3") else storage_class).pickled_name
            word = word.replace("Storage", "")
            if key not in storages:
                with archive.open(f"{pickled[: -len('.pkl')]}/{key}") as member:
                    member._expected_crc = None  # type: ignore[attr-defined]  # PyTorch may leave checksums out.
                    storages[key] = _from_bytes(member.read(), _STORAGE_TYPES.get(word, word.lower()))
            found[name] = storages[key].as_strided(shape, strides, offset).contiguous()
    return found


def _read_safetensors(path: Path, wanted: "Collection[str]") -> "dict[str, Any]":
    found = {}
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        numbers_start = file.tell()
        for name in filter(header.__contains__, wanted):
            start, end = header[name]["data_offsets"]
            file.seek(numbers_start + start)
            flat = _from_bytes(file.read(end - start), _SAFETENSORS_TYPES[header[name]["dtype"]])
            found[name] = flat.reshape(header[name]["shape"])
    return found


def read_tensors(path: Path, wanted: "Collection[str]") -> "dict[str, Any]":
    """Return these tensors of a checkpoint by name, or raise ValueError if one is missing."""
    read = _read_safetensors if path.suffix == ".safetensors" else _read_archive
    found = read(path, wanted)
    for name in wanted:
        if name not in found:
            raise ValueError(f'{path} lacks the tensor "{name}"')
    return found
