"""Turn Python's values into what a user would type, so that the command line's own checks and errors apply."""

import math
import numbers
import os
import shlex
import time
from collections.abc import Collection, Iterable, Mapping, Set
from datetime import timedelta
from itertools import islice
from typing import Any

from computeai_hpc.common.problems import FieldError, convert_value
from computeai_hpc.common.text import is_url, resolve_path
from computeai_hpc.common.units import parse_duration
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec import sweep
from computeai_hpc.spec.job import COMMA_LISTS, Count, JobSpec, Switch, Texts, options, parse_variables
from computeai_hpc.spec.tasks import MAX_TASKS

_UNITS = {"TIME": ("m", "s"), "SIZE": ("G", "M")}  # These are suggested for a bare number.


def _make_error(option: str, value: object, wanted: str, fix: str = "") -> InputError:
    return InputError(f"{option} cannot take {repr(value)[:60]}", f"It must be {wanted}.", fix)


def to_text(value: Any, option: str) -> str:
    """Return a text, a number, a path, a job or a version as one word."""
    if getattr(value, "shape", None) == () and not isinstance(value, numbers.Number):
        value = value.item()  # This is a tensor of one number, or NumPy's bool.
    if isinstance(value, str | bytes | os.PathLike):
        text = os.fsdecode(value)
    elif isinstance(value, numbers.Number):
        text = str(value)
    elif hasattr(value, "reference"):
        text = value.reference
    else:
        raise _make_error(option, value, "text, a number or a path")
    if "\0" in text:
        raise InputError(f"{option} holds a NUL character, which no command can be given")
    return "".join(text)  # This makes plain text of an enum's member, or of NumPy's text.


def to_text_or_none(value: object, option: str) -> str | None:
    return None if value is None else to_text(value, option)


def _is_several(value: object) -> bool:
    is_scalar = getattr(value, "shape", None) == ()
    return isinstance(value, Iterable) and not isinstance(value, str | bytes) and not is_scalar


def _list_items(value: Any, option: str) -> list[object]:
    """Return the items of a list or the like. Any other value, such as a text, is the only item."""
    if isinstance(value, Mapping | Set):
        raise _make_error(option, value, "a list, in the order that you mean")
    if not _is_several(value):
        return [value]
    items = list(islice(value, MAX_TASKS + 1))  # An iterator may be endless.
    if len(items) > MAX_TASKS:
        raise InputError(f"{option} has over {MAX_TASKS:,} values, which is the limit")
    return items


def to_texts(value: object, option: str) -> list[str]:
    """Return the values of an option that can be repeated. None is no value."""
    if value is None:
        return []
    return [to_text(item, option) for item in _list_items(value, option)]


def to_words(value: object, option: str) -> list[str]:
    """Return the words of a command, which is given as a list or as one line."""
    if not isinstance(value, str):
        return to_texts(value, option)
    try:
        return shlex.split(to_text(value, option))
    except ValueError as error:
        raise InputError(f"{option} cannot be split into words", f"{error}.", "a list of words") from None


def to_folder(value: object, option: str) -> str:
    """Return the full path of a folder on this machine."""
    path = resolve_path(to_text(value, option), os.getcwd())
    if is_url(path):
        raise _make_error(option, value, "a folder on this machine")
    return path


def to_quantity(value: object, option: str, kind: str = "TIME") -> str:
    """Return a time or a size. A bare number is refused, since Slurm's minutes and megabytes are not Python's habit."""
    if isinstance(value, timedelta) and kind == "TIME":
        return f"{value.total_seconds():.6f}".rstrip("0").rstrip(".") + "s"
    if isinstance(value, numbers.Number):
        fix = " or ".join(f'{option}="{value}{unit}"' for unit in _UNITS[kind])
        raise InputError(f"{option}={value} has no unit", fix=fix)
    return to_text(value, option)


def to_kind(value: Any, option: str, kind: Any) -> Any:
    """Return a value as a whole number, a switch or the like, by the rules of job.toml."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    try:
        return convert_value(value, kind)
    except FieldError as error:
        raise InputError(f"{option} has the wrong kind of value: {error.problem}") from None


def to_choice(value: Any, option: str, choices: Collection[str]) -> Any:
    """Return a value that is None or one of the choices, and refuse any other."""
    if value is not None and value not in choices:
        raise _make_error(option, value, f"one of {', '.join(choices)}")
    return value


def _to_cell(value: Any) -> Any:
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool):
        return int(value)
    if value is None or isinstance(value, int | float):
        return value
    return to_text(value, "values")


def to_bindings(values: object) -> list[Any] | dict[str, Any]:
    """Return the values for the placeholders of an SQL statement."""
    if isinstance(values, Mapping):
        return {to_text(name, "values"): _to_cell(value) for name, value in values.items()}
    return list(map(_to_cell, _list_items(values, "values")))


def to_deadline(timeout: float | str | timedelta | None) -> float:
    """Return when a wait ends, by time.monotonic. As everywhere in Python, a number is seconds."""
    if timeout is None:
        return math.inf
    if isinstance(timeout, str):
        return time.monotonic() + parse_duration(timeout, "timeout")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else to_kind(timeout, "timeout", float)
    if not seconds >= 0:
        raise _make_error("timeout", timeout, "at least 0, or None for no limit")
    return time.monotonic() + float(seconds)


def _to_variables(value: object) -> dict[str, str]:
    if isinstance(value, Mapping):
        return {to_text(name, "env"): to_text(item, f'env["{name}"]') for name, item in value.items()}
    return parse_variables(to_texts(value, "env"))


def _to_sweep_value(value: object, option: str) -> str:
    """Return one value of a parameter. A list becomes [1,2], which Hydra, JSON and Python all read."""
    if not _is_several(value):
        return to_text(value, option)
    return f"[{','.join(_to_sweep_value(item, option) for item in _list_items(value, option))}]"


def _to_axis(name: str, values: object) -> str:
    """Return one --sweep. A text is as on the command line, and each item of a list is one value, whatever it holds."""
    option = f'sweep["{name}"]'
    sweep.check_name(name.removeprefix("--"), "sweep")
    if isinstance(values, str):
        return f"{name}={to_text(values, option)}"
    if isinstance(values, range) and values and values.step > 0:
        stride = f"..{values.step}" if values.step > 1 else ""
        return f"{name}={values[0]}..{values[-1]}{stride}"
    texts = [_to_sweep_value(value, option) for value in _list_items(values, option)]
    if not texts:
        raise InputError(f"{option} has no values")
    return sweep.spell_axis(name, texts)


def _to_sweep(value: object) -> list[str]:
    if not isinstance(value, Mapping):
        return to_texts(value, "sweep")
    return [_to_axis(to_text(name, "sweep"), values) for name, values in value.items()]


def _to_field(name: str, value: object) -> object:
    kind, flag = options()[name]
    if name == "env":
        return _to_variables(value) or None
    if name == "sweep":
        return _to_sweep(value) or None
    if name in COMMA_LISTS:
        return ",".join(to_texts(value, name))
    if kind == Texts:
        return to_texts(value, name) or None
    if kind in (Count, Switch):
        return to_kind(value, name, kind)
    if flag.metavar in _UNITS:
        return to_quantity(value, name, flag.metavar)
    return to_text(value, name)


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a keyword that is none of these options."""
    for name in given:
        if name in known:
            continue
        if name.removeprefix("no_") in known:
            fix = f"{name.removeprefix('no_')}=False"
        else:
            fix = nearest(name, known) or f'args=["--{name.replace("_", "-")}", ...], if it is your script\'s option'
        raise InputError(f'there is no option "{name}" here', fix=fix)


def make_spec(given: Mapping[str, object], command: list[str] | None = None) -> JobSpec:
    """Return the JobSpec for those of the keywords that are its fields. None means that an option is not given."""
    known = options()
    fields: dict[str, Any] = {
        name: _to_field(name, value) for name, value in given.items() if name in known and value is not None
    }
    return JobSpec(command=command or None, **fields)
