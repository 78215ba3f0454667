"""The paths in a project that a job's arguments name."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from computeai_hpc.common import files
from computeai_hpc.spec import sweep
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Sweep
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.snapshots import project_scan

_MOST_TASKS = 2000
_WRITES = r"(?i)(?<![a-z])(out|output|save|export|dump|log|logging|report|results?|work|root|exp|run)s?(dir)?(?![a-z])"
_ONLY_WRITES = r"(?i)out|save|(?<![a-z])log"
_READS = (
    r"(?i)(?<![a-z])(resume|load|init|pretrained|from|weights?|eval|test|input|data|teacher|base|adapter|lora)(?![a-z])"
)
_DOES_NOT_TRAIN = r"(?i)(?!.*train).*(eval|test|infer|predict|generat|sampl|export|convert).*\.(py|sh)"
_ONE_SAVE = r"(adapter_|pytorch_)?model.*\.(safetensors|bin)|\.metadata|saved_model\.pb"


def relative(path: Path, project: Path) -> str | None:
    path = Path(os.path.realpath(path.parent), path.name) if path.name != ".." else Path(os.path.realpath(path))
    return str(path.relative_to(project)) if path.is_relative_to(project) else None


def _values(words: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each value with the name of its option, which is empty for a positional one."""
    option = ""
    for word in words:
        name, equals, value = word.partition("=")
        if equals and "/" not in name:
            yield name, value
        if word.startswith("-"):
            option = "" if equals else word
        else:
            yield option, word


def _commands(spec: JobSpec, tasks: Sweep | None, rows: bytes) -> Iterator[list[str]]:
    yield from (role.command for role in spec.roles or [])
    if tasks is None:
        yield spec.command or []
        return
    lines = rows.split(b"\n", _MOST_TASKS)
    for task in islice(TaskSet(tasks.tasks), _MOST_TASKS):
        row = msgspec.json.decode(lines[sweep.row_of(tasks, task)]) if tasks.columns else []
        given = {sweep.TASK: str(task)} | sweep.values(tasks, task, row)
        yield sweep.fill_command(spec.command or [], given, tasks.appended)


def _is_input(option: str, path: Path, programs: list[str]) -> bool:
    """Tell what the script is to read from where it is to write, and might resume an earlier run by accident."""
    if re.search(_READS, option) and not re.search(_ONLY_WRITES, option):
        return True
    if re.search(_WRITES, option):
        return False
    may_train = not any(re.fullmatch(_DOES_NOT_TRAIN, program) for program in programs)
    if not (may_train and path.is_dir() and project_scan.holds_saves(str(path))):
        return True
    is_one_save = any(re.fullmatch(_ONE_SAVE, name) for name in files.names_in(path))
    return is_one_save and not re.search(r"(?i)(ckpt|checkpoint)s?[-_.]?(dir|folder)", option)


def inputs(spec: JobSpec, folder: Path, project: Path, tasks: Sweep | None = None, rows: bytes = b"") -> set[str]:
    """Return those that the script reads, relative to the project."""
    values = {pair for words in _commands(spec, tasks, rows) for pair in _values(words[1:])}
    programs = [os.path.basename(word) for word in (spec.command or [])[:2]]
    found = set()
    for option, value in values:
        path = folder / value
        if value and not os.path.isabs(value) and os.path.exists(path) and _is_input(option, path, programs):
            found.add(relative(path, project))
    # The folder in which the user stands is named by ".", and that asks for none of its outputs.
    return {path for path in found if path and not folder.is_relative_to(project / path)}
