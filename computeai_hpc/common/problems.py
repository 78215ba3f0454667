"""Check the keys and values of a file that a person wrote.

`match_fields` and `convert_value` hold the rules for every such file. `Problems` collects all mistakes under their
fields' paths, and `TomlFile` in spec/toml.py raises the first mistake with its line.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec

from computeai_hpc.errors import InputError, nearest

T = TypeVar("T")
_MOST_SHOWN = 30
_TYPE_NAMES: dict[Any, str] = {
    int: "a whole number",
    str: "text",
    list: "a list",
    dict: "a table of fields",
    bool: "true or false",
}


class FieldError(Exception):
    """A key or a value is wrong. The caller knows where it stands in the file."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix


def match_fields(table: Mapping[str, Any], fields: Collection[str]) -> tuple[dict[str, Any], dict[str, FieldError]]:
    """Return a table's values by field name, and the mistakes by key. A dash in a key stands for an underscore."""
    values = {}
    mistakes = {}
    for key, value in table.items():
        field = key.replace("-", "_")
        if f"{field}_" in fields:  # The key is a word that Python reserves.
            field += "_"
        if field not in fields:
            mistakes[key] = FieldError(f'unknown key "{key}"', _suggest_key(key, fields))
        elif field in values:
            mistakes[key] = FieldError(f'"{key}" is given twice', "keep one spelling")
        else:
            values[field] = value
    return values, mistakes


def _suggest_key(key: str, fields: Collection[str]) -> str:
    fields = [field.removesuffix("_") for field in fields]
    meant = nearest(key.replace("-", "_").lstrip("_"), fields)
    if meant is None:
        return f"one of {', '.join(sorted(fields))}"
    if "_" in key:
        return meant
    return meant.replace("_", "-")


def convert_value(value: Any, kind: Any) -> Any:
    """Return a value as the type `kind`, as leniently as a command line would read it. Raise FieldError otherwise."""
    if kind in (str, str | None) and _is_unquoted_text(value):
        return str(value)
    if kind == list[str] | None and isinstance(value, str):
        return [value]
    # The items of a bare list or table are converted later, and their numbers must keep their spelling until then.
    plain = value if kind in (list, dict) and isinstance(value, kind) else _with_plain_floats(value)
    try:
        return msgspec.convert(plain, kind, strict=False)
    except msgspec.ValidationError as error:
        raise FieldError(_explain_wrong_type(value, kind, str(error))) from None


def _is_unquoted_text(value: object) -> bool:
    """Return whether a parser has read text such as 4, 1.5 or 04:00:00 as a number, a time or a date."""
    return isinstance(value, float) or type(value).__name__ in ("int", "time", "date")


def _with_plain_floats(value: Any) -> Any:
    """Replace the subclasses of float, which msgspec refuses."""
    if isinstance(value, dict):
        return {key: _with_plain_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_plain_floats(item) for item in value]
    if isinstance(value, float):
        return float(value)
    return value


def _explain_wrong_type(value: object, kind: Any, message: str) -> str:
    for simple, name in _TYPE_NAMES.items():
        if kind in (simple, simple | None):
            return f"it must be {name}, not {str(value)[:40]!r}"
    return message.replace(" | null", "")


class Problems:
    """All that is wrong with a file, each under its field's path."""

    def __init__(self, title: str) -> None:
        self._title = title
        self.found: dict[str, str] = {}

    def add(self, path: str, problem: str) -> None:
        """Record a problem, unless the field has one already."""
        self.found.setdefault(path, problem)

    def match_fields(self, table: Mapping[str, Any], prefix: str, fields: Collection[str]) -> dict[str, Any]:
        """Return a table's values by field name, and record each key that is no field."""
        values, mistakes = match_fields(table, fields)
        for key, mistake in mistakes.items():
            self.add(prefix + key, f"{mistake.problem}. Try: {mistake.fix}")
        return values

    def convert(self, path: str, value: Any, kind: type[T], default: T | None = None) -> T:
        """Return a value as the type `kind`. Without a default, the value is required.

        A missing or wrong value gives the default or an empty value, so that the rest of the file is checked too.
        """
        fallback = kind() if default is None else default
        if value is None:
            if default is None:
                self.add(path, "it is missing")
            return fallback
        try:
            converted: T = convert_value(value, kind)
        except FieldError as error:
            self.add(path, error.problem)
            return fallback
        return converted

    def take(self, table: dict[str, Any], prefix: str, key: str, kind: type[T], default: T | None = None) -> T:
        """Remove a key from the table, and return its converted value. The keys that remain were never read."""
        return self.convert(prefix + key, table.pop(key, None), kind, default)

    def check(self) -> None:
        """Raise one error that lists the problems, if there are any."""
        if not self.found:
            return
        lines = [f"{path}: {problem}" for path, problem in self.found.items()]
        if len(lines) > _MOST_SHOWN:
            lines[_MOST_SHOWN:] = [f"and {len(lines) - _MOST_SHOWN:,} more"]
        raise InputError(self._title, "\n".join(lines))
