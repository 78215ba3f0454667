"""The files that an export leaves in the task's folder. runtime/registration/exports.py defines their fields."""

from __future__ import annotations

import functools
import os
from contextlib import suppress
from typing import Any

from .. import events

_DEFAULT_SECONDS = 120
MOST_BYTES = 2 * 2**30
CHANGED = "the script changed its layers after this save"


class NotExportedError(Exception):
    """The model cannot be exported. The text says why, and ends the sentence "It was not exported, since"."""


@functools.lru_cache(maxsize=None)
def allowed_seconds() -> int:
    """Return how long the exports of this process may take. It is 0 if none are wanted."""
    if not events.orders().get("exports"):
        return 0
    given = os.environ.get("COMPUTEAI_EXPORT_SECONDS", "")
    return int(given) if given.isdecimal() else _DEFAULT_SECONDS


def digest(value: object) -> str:
    import hashlib

    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:16]


def describe_error(error: BaseException) -> str:
    """Return the reason for a failed export, in one short line."""
    if isinstance(error, NotExportedError):
        return str(error)
    if type(error).__name__ == "GuardOnDataDependentSymNode":
        return "its code chooses a path by the values of tensors, which an export cannot follow"
    first_line = str(error).strip().partition("\n")[0]
    return f"tracing it failed with {type(error).__name__}: {first_line[:300].rstrip('.')}"


def _write(name: str, fields: dict[str, Any]) -> None:
    import json

    folder = events.orders()["exports"]
    os.makedirs(folder, exist_ok=True)
    draft = f"{folder}/.{name}-{os.getpid()}"
    with open(draft, "w", encoding="ascii") as file:
        json.dump(fields, file, allow_nan=False)
    os.replace(draft, f"{folder}/{name}.json")


_written_layouts: set[str] = set()


def write_layout(layout: dict[str, Any]) -> str:
    """Write a layout unless an earlier save had the same, and return its name."""
    name = f"layout-{layout.get('program', '')}-{digest(layout)}"
    if name not in _written_layouts:
        with suppress(OSError):  # Training goes on when the disk is full.
            _write(name, layout)
            _written_layouts.add(name)
    return name


def write_program(program: str, fields: dict[str, Any]) -> None:
    _write(f"program-{program}", fields)


def write_problem(program: str, problem: str) -> None:
    """Record why a model was not exported, unless an earlier attempt or program has exported it."""
    with suppress(OSError):
        if not is_exported(program):
            _write(f"problem-{program}", {"problem": problem})


def _list_names() -> list[str]:
    with suppress(FileNotFoundError):
        return os.listdir(events.orders()["exports"])
    return []


def is_exported(program: str) -> bool:
    return f"program-{program}.json" in _list_names()


def was_saved(program: str) -> bool:
    """Return whether any attempt of the task has saved the weights of this model."""
    return any(name.startswith(f"layout-{program}-") for name in _list_names())
