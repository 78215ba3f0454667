"""Record the numbers that a script gives to its training loop or its logger."""

from __future__ import annotations

import atexit
import json
import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

from . import events

FINAL = "final_"
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|eval(uation)?|dev|test)(?![a-z])")
_SECONDS_OPEN = 1
_file: IO[bytes] | None = None
_opened_at = 0.0


def _number(value: Any) -> float | None:
    """Return a scalar as a number, and None for pictures, text and tables."""
    if isinstance(value, (int, float)):
        return float(value)
    if not hasattr(value, "shape") or math.prod(value.shape) != 1:
        return None
    with suppress(TypeError, ValueError, RuntimeError):
        number = float(value.item() if hasattr(value, "item") else value)
        # A float32 has seven digits, and the rest would be noise.
        return number if "64" in str(value.dtype) else float(f"{number:.7g}")
    return None


def numbers(values: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """Return the scalars among these values. Those of an inner mapping get names such as "outer/inner"."""
    found = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            found.update(numbers(value, f"{prefix}{name}/"))
            continue
        number = _number(value)
        if number is not None:
            found[f"{prefix}{name}".lower()] = number
    return found


def on_split(values: dict[str, float], split: str) -> dict[str, float]:
    """Put a split before each name that has none."""
    return {name if _SPLIT.search(name) else f"{split}_{name}": value for name, value in values.items()}


def take_count(values: dict[str, float], *names: str) -> int | None:
    """Remove an epoch or a step from among the values, and return it."""
    counts = [values.pop(name) for name in names if name in values]
    return math.ceil(counts[0]) if counts and math.isfinite(counts[0]) else None


def as_limit(count: Any) -> int | None:
    """Return a loop's limit on epochs or steps, or None where it has none, which libraries write as -1."""
    return int(count) if isinstance(count, (int, float)) and 0 < count < 2**62 else None


def record(library: str, values: dict[str, float], **place: float | None) -> None:
    """Append one row to this rank's file. `place` is its epoch, step or batch, and the limits on those."""
    if not values:
        return
    finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
    line = json.dumps({**place, "values": finite, "time": time.time(), "library": library})
    with suppress(OSError):  # Training goes on when the disk is full.
        _opened().write(f"\n{line}".encode())


def _opened() -> IO[bytes]:
    """Keep the file open between quick steps. It is closed now and then, since that is when NFS shows it to others."""
    global _file, _opened_at
    if _file is None or time.monotonic() - _opened_at > _SECONDS_OPEN:
        earlier = _file
        _file = open(f"{os.path.dirname(events.FOLDER)}/seen-{events.rank()}.jsonl", "ab", buffering=0)  # noqa: SIM115
        _opened_at = time.monotonic()
        if earlier:
            earlier.close()
    return _file


def close() -> None:
    global _file
    if _file:
        with suppress(OSError):
            _file.close()
    _file = None


atexit.register(close)
