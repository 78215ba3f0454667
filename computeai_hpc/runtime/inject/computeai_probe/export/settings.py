"""Find the values that a model's code reads from elsewhere: global variables, closures and objects of options.

Two models of one class may differ only in these, and training may change them. So they count among its attributes.
"""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any, Iterable, Iterator, NamedTuple

_DEEPEST = 3  # This reaches cfg.model.head.scale.


class ModelSetting(NamedTuple):
    holder: Any
    key: str
    value: Any

    def replace(self, value: Any) -> None:
        if value is self.value:  # An enumeration refuses even the value that it has.
            return
        if isinstance(self.holder, dict):
            self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


def _is_installed(path: str) -> bool:
    return any(folder in path for folder in ("/site-packages/", "/dist-packages/", "/lib/python3"))


def is_own_function(value: Any) -> bool:
    """Return whether this is a function of the script's, and not of a library."""
    return type(value) is FunctionType and not _is_installed(value.__code__.co_filename)


def _list_code(code: CodeType) -> Iterator[CodeType]:
    """Yield some code, and that of the functions and comprehensions within it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _list_code(inner)


@functools.lru_cache(maxsize=None)
def _list_names(code: CodeType) -> list[str]:
    """Return the attributes and keys that some code may read."""
    values = (value for part in _list_code(code) for value in (*part.co_names, *part.co_consts))
    return sorted({value for value in values if isinstance(value, str)})


@functools.lru_cache(maxsize=None)
def _list_globals(code: CodeType) -> list[str]:
    steps = (step for part in _list_code(code) for step in dis.get_instructions(part))
    return sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})


def _list_functions(module: Any) -> list[Any]:
    """Return a module's `forward`, with the methods and functions of the script's own that it may call."""
    forward = inspect.unwrap(type(module).forward)
    is_layer = type(forward) is not FunctionType or forward.__globals__.get("__name__", "").startswith("torch.")
    functions = [] if is_layer else [forward]
    holders = (module, *type(module).__mro__)
    for function in functions:
        named = [vars(holder).get(name) for name in _list_names(function.__code__) for holder in holders]
        named += [member.fget for member in named if type(member) is property]
        named += map(function.__globals__.get, _list_globals(function.__code__))
        for other in (inspect.unwrap(value) for value in named if type(value) is FunctionType):
            if is_own_function(other) and other not in functions:
                functions.append(other)
    return functions


def _read_fields(value: Any) -> Any:
    """Return the fields of what may hold options."""
    torch = sys.modules["torch"]
    kind = type(value)
    if issubclass(kind, dict):
        return value
    if kind.__module__ == "omegaconf.dictconfig":
        return vars(value)["_content"] or {}
    if issubclass(kind, tuple):
        return dict(zip(getattr(kind, "_fields", ()), value))
    if issubclass(kind, (torch.nn.Module, torch.Tensor, FunctionType)) or not kind.__dictoffset__:
        return {}
    if issubclass(kind, ModuleType):
        file = vars(value).get("__file__")
        return vars(value) if file and not _is_installed(file) else {}
    return getattr(value, "__dict__", {})


def _walk(
    label: str, setting: ModelSetting, names: set[str], depth: int = _DEEPEST
) -> Iterator[tuple[str, ModelSetting]]:
    """Yield those fields of a value that the code names, or else the whole value."""
    if type(setting.value).__module__ == "omegaconf.nodes":  # OmegaConf keeps each value in a node of its own.
        setting = ModelSetting(vars(setting.value), "_val", vars(setting.value)["_val"])
    fields = _read_fields(setting.value) if depth and not isinstance(setting.value, enum.Enum) else {}
    holder = setting.value if isinstance(setting.value, type) else fields
    keys = sorted(filter(fields.__contains__, names))
    if not keys:
        yield label, setting
    for key in keys:
        yield from _walk(f"{label}.{key}", ModelSetting(holder, key, fields[key]), names, depth - 1)


def _list_variables(function: Any) -> Iterator[tuple[str, ModelSetting]]:
    """Yield the variables outside a function that it reads."""
    scope = function.__globals__
    for name in filter(scope.__contains__, _list_globals(function.__code__)):
        yield f"{function.__module__}.{name}", ModelSetting(scope, name, scope[name])
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            yield f"{function.__qualname__}.{name}", ModelSetting(cell, "cell_contents", cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue


def find(modules: Iterable[tuple[str, Any]]) -> dict[str, ModelSetting]:
    """Return the settings of a model's named modules, by labels that each have a dot."""
    found: dict[str, ModelSetting] = {}
    of_every_module = set(vars(sys.modules["torch"].nn.Module()))
    for path, module in modules:
        functions = _list_functions(module)
        names = {name for function in functions for name in _list_names(function.__code__)}
        own = vars(module)
        # A property, such as Lightning's `hparams`, keeps its value under a private name.
        keys = sorted(key for key in own.keys() - of_every_module if key in names or key.lstrip("_") in names)
        roots = [(".".join(filter(None, ("self", path, key))), ModelSetting(own, key, own[key])) for key in keys]
        roots += [pair for function in filter(is_own_function, functions) for pair in _list_variables(function)]
        for label, setting in roots:
            found.update(_walk(label, setting, names))
    return found
