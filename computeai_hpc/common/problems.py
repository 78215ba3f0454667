"""All that is wrong with a file, each under its field's path."""

from collections.abc import Collection
from typing import Any, TypeVar

import msgspec

from computeai_hpc.errors import InputError, nearest

T = TypeVar("T")
_MOST_SHOWN = 30
_KINDS: dict[Any, str] = {
    int: "a whole number",
    str: "text",
    list: "a list",
    dict: "a table of fields",
    bool: "true or false",
}


class Problems:
    def __init__(self, title: str) -> None:
        self._title = title
        self.found: dict[str, str] = {}

    def add(self, path: str, problem: str) -> None:
        self.found.setdefault(path, problem)

    def take(self, table: dict[str, Any], prefix: str, key: str, kind: type[T], default: T | None = None) -> T:
        """Removes it from the table. With no default it is required; what is wrong gives an empty value."""
        if (value := table.pop(key, None)) is None:
            if default is None:
                self.add(prefix + key, "it is missing")
            return kind() if default is None else default
        try:
            if isinstance(value, float):
                value = str(value) if kind is str else float(value)
            elif kind is str and type(value) is int:
                value = str(value)
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError:
            self.add(prefix + key, f"it must be {_KINDS[kind]}, not {str(value)[:40]!r}")
            return kind() if default is None else default

    def refuse_the_rest(self, table: dict[str, Any], prefix: str, known: Collection[str]) -> None:
        for key in table:
            meant = nearest(key, known)
            self.add(prefix + key, "there is no such field" + f"; perhaps {meant}" * bool(meant))

    def check(self) -> None:
        if self.found:
            lines = [f"{path}: {problem}" for path, problem in self.found.items()]
            more = [f"and {len(lines) - _MOST_SHOWN:,} more"] * (len(lines) > _MOST_SHOWN)
            raise InputError(self._title, "\n".join(lines[:_MOST_SHOWN] + more))
