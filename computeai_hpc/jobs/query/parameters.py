"""A task's parameters: its sweep's values, the options in its command, and those that the probe saw it parse."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Literal, NamedTuple

import msgspec

from computeai_hpc.common import files
from computeai_hpc.jobs.results import redaction
from computeai_hpc.spec import script_arguments, shell_words, sweep
from computeai_hpc.spec.values import Value, parse_value
from computeai_hpc.storage.workspace.history import TaskRecords

Source = Literal["sweep", "given", "seen"]

_PARSED = msgspec.json.Decoder(dict[str, str | None])


class TaskParameter(NamedTuple):
    name: str
    value: Value
    source: Source


def read_parameters(task: TaskRecords) -> list[TaskParameter]:
    """Return each parameter once. A sweep's value wins, and then what the script made of its own arguments."""
    swept = _normalise(task.records.parameters(task.index))
    if task.plan.program.calls_function:
        # The command's arguments are the worker's, and not the function's.
        return [TaskParameter(name, value, "sweep") for name, value in swept.items()]
    given = _normalise(_read_given(task))
    sources: dict[str, Source] = dict.fromkeys(given, "given")
    sources |= dict.fromkeys(swept, "sweep")
    own = given | _normalise(_read_seen(task))
    values = swept | {name: value for name, value in own.items() if name not in swept}
    return [TaskParameter(name, _hide_secret(name, value), sources.get(name, "seen")) for name, value in values.items()]


def _hide_secret(name: str, value: Value) -> Value:
    """Hide a key or a password, since a query's rows are often saved and passed on."""
    return redaction.show_setting(name, value) if isinstance(value, str) else value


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


def _read_given(task: TaskRecords) -> dict[str, str]:
    """Return the options in a task's command, without those whose values a sampler has yet to draw."""
    arguments = read_arguments(task.argv)
    if not task.records.values.has_sampler or task.records.parameters(task.index):
        return arguments
    return {name: text for name, text in arguments.items() if not sweep.placeholders(text)}


def _read_seen(task: TaskRecords) -> dict[str, str | None]:
    """Return what the script parsed when it last got so far, unless `resume` may have changed its arguments since."""
    for attempt in reversed(task.list_attempts(task.number)):
        parsed = list(files.each_line(attempt.folder.parsed_options, _PARSED))
        if parsed:
            return {name: value for options in parsed for name, value in options.items()}
    return {}


def read_arguments(command: list[str]) -> dict[str, str]:
    """Return the script's values of --name VALUE, --name=VALUE and name=VALUE. An option with no value is True."""
    if shell_words.code_position(command) is not None:
        return {}
    settings = script_arguments.list_settings(command[script_arguments.find_arguments(command) :])
    return {script_arguments.as_key(name): _join_values(values) for name, values in settings if name}


def _join_values(words: list[str]) -> str:
    """Return a list of numbers as one value. Any other word after the first is likely a positional argument."""
    numbers = list(takewhile(lambda word: isinstance(parse_value(word), int | float), words))
    if len(numbers) > 1:
        return f"[{','.join(numbers)}]"
    return words[0] if words else "True"
