"""Find the client's declared methods, and read their types. The proxy and the agent both work from these."""

import ast
import inspect
import pkgutil
import sys
from collections.abc import Callable
from functools import cache, cached_property
from types import ModuleType
from typing import Any, get_args, get_type_hints

import msgspec

from computeai_hpc.client import Client
from computeai_hpc.common.rpc import find_declaration
from computeai_hpc.errors import InputError

AnyMethod = Callable[..., Any]
WATCHER = "watcher"
DRY_RUN = "dry_run"
TOPICS = [name for name, member in vars(Client).items() if isinstance(member, cached_property)]


def list_public_methods(topic: type) -> dict[str, AnyMethod]:
    """Return the public methods of a topic's class by name, with those that it inherits."""
    members = inspect.getmembers(topic, inspect.isfunction)
    return {name: method for name, method in members if not name.startswith("_")}


def find_declared_method(client: Client, topic: str, name: str) -> AnyMethod:
    """Return a bound method of the client, if it is declared with `remote`. Otherwise raise InputError."""
    if topic in TOPICS:
        api = getattr(client, topic)
        if find_declaration(list_public_methods(type(api)).get(name)):
            method: AnyMethod = getattr(api, name)
            return method
    raise refuse_call(topic, name)


def refuse_call(topic: str, name: str) -> InputError:
    """Return the error for a method that a laptop may not call."""
    return InputError(f"{topic}.{name} cannot be called over SSH", fix="log in to the cluster, and run this there")


def read_types(method: AnyMethod) -> dict[str, Any]:
    """Return the types of a method's parameters by name, and its result's type as "return"."""
    return _read_function_types(getattr(method, "__func__", method))


@cache
def _read_function_types(function: AnyMethod) -> dict[str, Any]:
    types = _read_annotations(function)
    seen: set[type] = set()
    for name, kind in types.items():
        if name != WATCHER:
            _resolve_fields(kind, seen)
    return types


def _resolve_fields(kind: object, seen: set[type]) -> None:
    """Import what the fields of each record within a type refer to, so that msgspec can read their annotations."""
    parts = get_args(kind)
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct | tuple) and kind not in seen:
        seen.add(kind)
        parts = tuple(_read_annotations(kind).values())
    for part in parts:
        _resolve_fields(part, seen)


def _read_annotations(owner: AnyMethod | type) -> dict[str, Any]:
    """Evaluate the annotations of a function or a class.

    To start faster, modules import some types only under `if TYPE_CHECKING`. Each such import is carried out here,
    when an annotation turns out to need it.
    """
    module = sys.modules[owner.__module__]
    while True:
        try:
            return get_type_hints(owner)
        except NameError as error:
            deferred = _list_deferred_imports(module)
            if error.name not in deferred or hasattr(module, error.name):
                raise
            setattr(module, error.name, pkgutil.resolve_name(deferred[error.name]))


@cache
def _list_deferred_imports(module: ModuleType) -> dict[str, str]:
    """Return the full name of everything that a module imports under `if TYPE_CHECKING`, by its name there."""
    found = {}
    for block in ast.parse(inspect.getsource(module)).body:
        if not isinstance(block, ast.If):
            continue
        for statement in block.body:
            if isinstance(statement, ast.ImportFrom):
                for alias in statement.names:
                    found[alias.asname or alias.name] = f"{statement.module}.{alias.name}"
    return found
