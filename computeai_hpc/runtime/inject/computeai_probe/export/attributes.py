"""What a PyTorch model holds beside its state_dict, such as masks, caches and temperatures.

No checkpoint has these values. So an export is true for every checkpoint only if training has not changed what the
model's answers take from them.
"""

from __future__ import annotations

import enum
import functools
import sys
from typing import Any, Dict, Iterator, Tuple

from . import records, settings

Attributes = Dict[Tuple[str, str], Any]  # Each key is a submodule's name and an attribute's name.
ELSEWHERE = "."  # A setting's key has this in the place of a submodule's name.
PLAIN = (type(None), bool, int, float, str, enum.Enum)
OPAQUE = object()  # This stands for a value that was not copied.
# Each of these has a model in this attribute.
WRAPPERS = {"OptimizedModule": "_orig_mod", "DataParallel": "module", "DistributedDataParallel": "module"}
_MOST_BYTES = 64 * 2**20
_MOST_ITEMS = 1000
_DEEPEST = 3
_MODULES_OF_FUNCTIONS = ("torch", "torch.nn.functional", "torch._C._nn")


def count_bytes(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def is_dense_tensor(value: object) -> bool:
    """Return whether this is a tensor with plain numbers, and no weight or stand-in of a tracer."""
    torch = sys.modules["torch"]
    if not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter):
        return False
    tensor: Any = value
    has_own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (has_own_dispatch or tensor.is_meta or tensor.is_nested)


class ValueCopier:
    """Copies plain values, arrays and tensors to the CPU, up to a number of bytes in all."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._room = most_bytes

    def copy(self, value: Any, depth: int = _DEEPEST) -> Any:
        """Return a copy, or OPAQUE for any other kind of value and for one that does not fit."""
        if isinstance(value, PLAIN):
            return value
        if is_dense_tensor(value) and self._take_room(count_bytes(value)):
            return value.detach().as_subclass(sys.modules["torch"].Tensor).to("cpu", copy=True)
        if type(value).__name__ == "ndarray" and self._take_room(value.nbytes):
            return value.copy()
        if type(value) in (list, tuple, dict) and depth and len(value) <= _MOST_ITEMS:
            return self._copy_items(value, depth - 1)
        return OPAQUE

    def _copy_items(self, value: Any, depth: int) -> Any:
        is_mapping = isinstance(value, dict)
        items = [self.copy(item, depth) for item in (value.values() if is_mapping else value)]
        if any(item is OPAQUE for item in items):
            return OPAQUE
        return dict(zip(value, items)) if is_mapping else type(value)(items)

    def _take_room(self, size: int) -> bool:
        if size > self._room:
            return False
        self._room -= size
        return True


def _list_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the submodules, without wrappers and the metrics that a Lightning module keeps among them."""
    for name, module in model.named_modules():
        if type(module).__name__ not in WRAPPERS and not type(module).__module__.startswith("torchmetrics"):
            yield name, module


def find_settings(model: Any) -> dict[str, settings.ModelSetting]:
    return settings.find(_list_modules(model))


def copy_all(model: Any) -> Attributes:
    """Return a copy of the attributes, the unsaved buffers and the settings of a model and its submodules."""
    copier = ValueCopier()
    of_every_module = vars(sys.modules["torch"].nn.Module())
    found = {}
    for path, module in _list_modules(model):
        own = {name: value for name, value in vars(module).items() if name not in of_every_module}
        own.update({name: module._buffers.get(name) for name in sorted(module._non_persistent_buffers_set)})
        for name, value in own.items():
            found[path, name] = copier.copy(value)
    for label, setting in find_settings(model).items():
        found[ELSEWHERE, label] = copier.copy(setting.value)
    return found


def list_tensors(value: Any) -> Iterator[Any]:
    """Yield the tensors in a copied value."""
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from list_tensors(item)
    elif is_dense_tensor(value):
        yield value


def describe_value(value: Any) -> object:
    """Return what tells one copied value from another."""
    if isinstance(value, (list, tuple)):
        return [describe_value(item) for item in value]
    if isinstance(value, dict):
        return describe_value(list(value.items()))
    if is_dense_tensor(value):
        value = value.float().numpy() if value.is_floating_point() else value.numpy()
    if type(value).__name__ == "ndarray":
        import hashlib

        return hashlib.sha256(value.tobytes()).hexdigest()
    return value if isinstance(value, PLAIN) else None


def describe_structure(model: Any) -> str:
    """Return a digest of a model's layers, their code and their sizes."""
    parts = []
    for path, module in _list_modules(model):
        values = [value for name, value in vars(module).items() if name != "_compiled_call_impl"]
        functions = list(filter(None, map(_describe_function, values)))
        sizes = [(name, _shape_of(weight)) for name, weight in module._parameters.items()]
        parts.append((path, type(module).__qualname__, _describe_code(type(module).forward), functions, sizes))
    return records.digest(parts)


def name_program(structure: str, start: Attributes) -> str:
    """Return a name that two models share only if they compute the same from the same weights, in any attempt."""
    parts: list[object] = [structure]
    for (path, name), value in start.items():
        # Private values are a framework's bookkeeping, and a folder's name may have the date in it.
        is_incidental = name.startswith("_") or (isinstance(value, str) and "/" in value)
        if not is_incidental or is_dense_tensor(value):
            parts.append((path, name, describe_value(value)))
    return records.digest(parts)


def _describe_function(value: Any) -> object:
    """Return what tells one activation from another. A method that a framework puts on a module counts for nothing."""
    if type(value) is functools.partial:
        function = _describe_function(value.func)
        return function and (function, describe_value([value.args, value.keywords]))
    if settings.is_own_function(value):
        return _describe_code(value), describe_value(value.__defaults__)
    is_of_pytorch = callable(value) and getattr(value, "__module__", "") in _MODULES_OF_FUNCTIONS
    return is_of_pytorch and getattr(value, "__name__", None)


def _describe_code(function: Any) -> object:
    """Return what shows that a function was edited, as it may be before `resume --fresh-code`."""
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    return code and (code.co_code, code.co_names, [value for value in code.co_consts if isinstance(value, PLAIN)])


def _shape_of(weight: Any) -> tuple[int, ...]:
    is_unset = weight is None or sys.modules["torch"].nn.parameter.is_lazy(weight)
    return () if is_unset else tuple(weight.shape)
