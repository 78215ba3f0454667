"""The tensors in a PyTorch file, from the text of its pickle. Nothing that it names is imported or called."""

import io
import pickletools
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from computeai_hpc.spec.tensors import Tensor

_TYPES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_TYPES |= {"short": "int16", "char": "int8", "byte": "uint8"}
_LARGEST_PICKLE = 64 * 2**20
_MOST_VISITS = 1_000_000
_EMPTY: dict[str, Any] = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": list, "EMPTY_SET": list}


@dataclass
class _Call:
    """What the pickle would have built."""

    function: Any
    arguments: Any
    items: dict[Any, Any] = field(default_factory=dict)


class Stored(NamedTuple):
    tensor: Tensor
    key: str  # This names the member of the archive that holds its numbers.


def _set_items(target: Any, flat: list[Any]) -> None:
    items = target.items if isinstance(target, _Call) else target
    items.update((key, value) for key, value in zip(flat[::2], flat[1::2], strict=True) if isinstance(key, str | int))


def _outline(file: IO[bytes]) -> Any:
    stack, marks, memo = list[Any](), list[int](), dict[Any, Any]()
    for opcode, argument, _ in pickletools.genops(file):
        name, before = opcode.name, opcode.stack_before
        if name == "MARK":
            marks.append(len(stack))
            continue
        if name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
            continue
        marked = pickletools.markobject in before
        start = marks.pop() - before.index(pickletools.markobject) if marked else len(stack) - len(before)
        taken, result = stack[start:], argument
        del stack[start:]
        if name == "STOP":
            return taken[0]
        if name.endswith("GET"):
            result = memo[argument]
        elif name in _EMPTY:
            result = _EMPTY[name]()
        elif name.startswith("TUPLE") or name == "LIST":
            result = taken
        elif name == "STACK_GLOBAL":
            result = " ".join(taken)
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            result = _Call(*taken[:2])
        elif name.startswith(("SETITEM", "APPEND", "ADDITEMS", "BUILD", "BINPERSID")):
            result = taken[0]
            if name.startswith("SETITEM"):
                _set_items(result, taken[1:])
            elif name.startswith("APPEND") and isinstance(result, list):
                result += taken[1:]
            elif name == "BUILD" and isinstance(result, _Call) and isinstance(taken[1], dict):
                result.items |= taken[1]
        if opcode.stack_after:
            stack.append(result)
    raise ValueError("it is cut short")


def _tensors(root: Any) -> Iterator[Stored]:
    pending, seen = [("", root)], set[int]()
    for _ in range(_MOST_VISITS):
        if not pending:
            return
        path, value = pending.pop()
        function = value.function if isinstance(value, _Call) and isinstance(value.function, str) else ""
        if re.search(r"_rebuild_(q?tensor(_v\d)?)$", function):
            storage, _, shape, *rest = value.arguments
            kind = rest[3] if function.endswith("v3") else storage[1]
            dtype = kind.rpartition(" ")[2].removesuffix("Storage").lower()
            yield Stored(Tensor(path or "(the file)", _TYPES.get(dtype, dtype), list(map(int, shape))), storage[2])
        elif "_rebuild_parameter" in function:
            pending.append((path, value.arguments[0]))
        elif isinstance(value, _Call | dict | list) and id(value) not in seen:
            seen.add(id(value))
            items = (
                value.items
                if isinstance(value, _Call)
                else value
                if isinstance(value, dict)
                else dict(enumerate(value))
            )
            for key, item in reversed(items.items()):
                own = key in ("_modules", "_parameters", "_buffers")  # of a whole pickled module
                pending.append((path if own else f"{path}.{key}".lstrip(".")[:500], item))


def _index_of(archive: zipfile.ZipFile) -> str:
    return next(name for name in archive.namelist() if re.fullmatch(r"[^/]+/data\.pkl", name))


def in_archive(archive: zipfile.ZipFile) -> list[tuple[Tensor, str]]:
    """Return each tensor with the name of the member that holds its numbers."""
    index = _index_of(archive)
    with archive.open(index) as pickled:
        found = _tensors(_outline(io.BytesIO(pickled.read(_LARGEST_PICKLE))))
        return [(one.tensor, f"{index.removesuffix('.pkl')}/{one.key}") for one in found]


def tensors(path: Path) -> list[Tensor]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        if is_zip:
            with zipfile.ZipFile(file) as archive:
                return [tensor for tensor, _ in in_archive(archive)]
        # Before torch 1.6, a magic number, a version and the system come first.
        head = io.BytesIO(file.read(_LARGEST_PICKLE // 8))
        first = _outline(head)
        root = [_outline(head) for _ in range(3)][-1] if isinstance(first, int) else first
        return [one.tensor for one in _tensors(root)]
