"""The paths in a project that a job's arguments name."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.jobs.planning import sweeps
from computeai_hpc.spec.arrays import Sweep
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.sweep import fill_command
from computeai_hpc.storage.snapshots import project_scan

_MOST_TASKS = 2000  # Of a larger sweep, only the first tasks' arguments are looked at.
# The next four match the names of options.
_WRITES = r"(?i)(?<![a-z])(out|output|save|export|dump|log|logging|report|results?|work|root|exp|run)s?(dir)?(?![a-z])"
_ONLY_WRITES = r"(?i)out|save|(?<![a-z])log"
_READS = (
    r"(?i)(?<![a-z])(resume|load|init|pretrained|from|weights?|eval|test|input|data|teacher|base|adapter|lora)(?![a-z])"
)
_CHECKPOINT_FOLDER = r"(?i)(ckpt|checkpoint)s?[-_.]?(dir|folder)"
# The next two match the names of files.
_DOES_NOT_TRAIN = r"(?i)(?!.*train).*(eval|test|infer|predict|generat|sampl|export|convert).*\.(py|sh)"
_ONE_SAVE = r"(adapter_|pytorch_)?model.*\.(safetensors|bin)|\.metadata|saved_model\.pb"


def locate_in_project(path: Path, project: Path) -> str | None:
    """Return a path relative to the project, or None if it is outside. A link at the path's end is not followed."""
    real = Path(os.path.realpath(path.parent), path.name)
    if path.name == "..":
        real = Path(os.path.realpath(path))
    if not real.is_relative_to(project):
        return None
    return str(real.relative_to(project))


def is_relative_path(value: str, folder: Path) -> bool:
    """Return whether an argument is the relative path of something that exists."""
    return bool(value) and not os.path.isabs(value) and os.path.exists(folder / value)


def _pair_with_options(words: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each value after the name of its option, which is empty for a positional argument."""
    option = ""
    for word in words:
        name, equals, value = word.partition("=")
        if equals and "/" not in name:
            yield name, value
        if word.startswith("-"):
            option = "" if equals else word
        else:
            yield option, word


def _list_commands(spec: JobSpec, sweep: Sweep | None, rows: bytes) -> Iterator[list[str]]:
    for role in spec.roles or []:
        yield role.command
    command = spec.command or []
    if sweep is None:
        yield command
        return
    for _, values in sweeps.list_task_values(sweep, rows, _MOST_TASKS):
        yield fill_command(command, values, sweep.appended)


def _is_input(option: str, path: Path, may_train: bool) -> bool:
    """Tell what the script is to read from where it is to write, and might resume an earlier run by accident."""
    if re.search(_READS, option) and not re.search(_ONLY_WRITES, option):
        return True
    if re.search(_WRITES, option):
        return False
    might_resume_from_it = may_train and path.is_dir() and project_scan.holds_saves(str(path))
    if not might_resume_from_it:
        return True
    is_one_save = any(re.fullmatch(_ONE_SAVE, name) for name in files.names_in(path))
    return is_one_save and not re.search(_CHECKPOINT_FOLDER, option)


def _may_train(command: list[str]) -> bool:
    return not any(re.fullmatch(_DOES_NOT_TRAIN, os.path.basename(word)) for word in command[:2])


def inputs(spec: JobSpec, folder: Path, project: Path, sweep: Sweep | None = None, rows: bytes = b"") -> set[str]:
    """Return the paths that the script is to read, relative to the project."""
    pairs: set[tuple[str, str]] = set()
    for words in _list_commands(spec, sweep, rows):
        pairs.update(_pair_with_options(words[1:]))
    may_train = _may_train(spec.command or [])
    found = set()
    for option, value in pairs:
        if not is_relative_path(value, folder) or not _is_input(option, folder / value, may_train):
            continue
        path = locate_in_project(folder / value, project)
        # The folder in which the user stands is named by ".", and that asks for none of its outputs.
        if path and not folder.is_relative_to(project / path):
            found.add(path)
    return found
