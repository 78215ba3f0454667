"""A task's parameters: its sweep's values, the options in its command, and those that the probe saw it parse."""

import os
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

import msgspec

from computeai_hpc.common import files
from computeai_hpc.spec import shell_words
from computeai_hpc.spec.values import Value, parse_value
from computeai_hpc.storage.workspace.history import TaskRecords

Source = Literal["sweep", "given", "seen"]

_NAME = r"[^\W\d][\w./@-]*"
_OPTION = re.compile(rf"--?(?P<name>{_NAME})(=(?P<value>.*))?", re.S)
_OVERRIDE = re.compile(rf"\+{{0,2}}(?P<name>{_NAME})=(?P<value>.*)", re.S)  # This is how Hydra is given a value.
_PARSED = msgspec.json.Decoder(dict[str, str | None])


class TaskParameter(NamedTuple):
    name: str
    value: Value
    source: Source


def read_parameters(task: TaskRecords) -> list[TaskParameter]:
    """Return each parameter once. A sweep's value wins, and then what the script made of its own arguments."""
    swept = _normalise(task.records.parameters(task.index))
    given = _normalise(parse_arguments(list_script_arguments(task.argv)))
    sources: dict[str, Source] = dict.fromkeys(given, "given")
    sources |= dict.fromkeys(swept, "sweep")
    values = swept | given | _normalise(_read_seen(task)) | swept
    return [TaskParameter(name, value, sources.get(name, "seen")) for name, value in values.items()]


def _normalise(texts: Mapping[str, str | None]) -> dict[str, Value]:
    """Spell names as argparse does, and so that SQL needs no quotes for them, and read the numbers."""
    return {name.replace("-", "_"): _read_value(text) for name, text in texts.items()}


def _read_value(text: str | None) -> Value:
    if text is None:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    # An argument need not be UTF-8, which SQLite's text must be.
    return parse_value(text.encode(errors="replace").decode())


def _read_seen(task: TaskRecords) -> dict[str, str | None]:
    """Return what the script parsed when it last got so far, unless `resume` may have changed its arguments since."""
    for attempt in reversed(task.list_attempts(task.number)):
        parsed = list(files.each_line(attempt.folder.parsed_options, _PARSED))
        if parsed:
            return {name: value for options in parsed for name, value in options.items()}
    return {}


def list_script_arguments(argv: list[str]) -> list[str]:
    """Return the words that follow a command's script or module, which leaves out those of Python or torchrun."""
    if not argv or shell_words.code_position(argv) is not None:
        return []
    is_python = os.path.basename(argv[0]).startswith(("python", "torchrun"))
    for position, word in enumerate(argv):
        if is_python and word in ("-m", "-c"):
            return argv[position + 2 :]
        if word.endswith((".py", ".sh")):
            return argv[position + 1 :]
    return argv[1:]


def parse_arguments(words: list[str]) -> dict[str, str]:
    """Return the values of --name VALUE, --name=VALUE and name=VALUE. An option with no value is True."""
    values = {}
    open_name = None  # The words that follow may be this option's values.
    taken: list[str] = []
    for word in words:
        named = _OPTION.fullmatch(word)
        if not named and (open_name is None or taken):
            named = _OVERRIDE.fullmatch(word)
        if named:
            taken = []
            open_name = named["name"] if named["value"] is None else None
            values[named["name"]] = "True" if open_name else named["value"]
        elif open_name and word != "--" and _are_values_of_one_option([*taken, word]):
            taken.append(word)
            values[open_name] = word if len(taken) == 1 else f"[{','.join(taken)}]"
        else:
            open_name = None
    return values


def _are_values_of_one_option(words: list[str]) -> bool:
    """Return whether the words are one value, or a list of numbers. Any other second word is likely a positional."""
    return len(words) == 1 or all(isinstance(parse_value(word), int | float) for word in (words[0], words[-1]))
