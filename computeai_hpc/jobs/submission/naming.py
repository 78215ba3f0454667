"""Job ids, and names for jobs that were given none."""

import os
import time
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.spec.job import slug
from computeai_hpc.storage.workspace.layout import Workspace

_ADJECTIVES = (
    "amber brisk calm deft eager fair gentle hardy keen lucid mellow nimble plucky quiet rapid steady "
    "sunny swift tidy vivid warm wise young zesty bold clear crisp lively merry noble proud snug"
)
_NOUNS = (
    "alder badger birch cedar crane delta egret falcon fern finch heron ibis lark lynx maple marten "
    "moss newt oak otter pine plover quail raven reed robin sparrow stoat tern vole willow wren"
)
_LONGEST_STEM = 55  # The number must fit into the 64 characters of a name too.


def new_id() -> str:
    """Return a new job id. Ids sort by time, to the millisecond."""
    now = time.time()
    second = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
    millisecond = int(now % 1 * 1000)
    return f"{second}-{millisecond:03}{os.urandom(2).hex()}"


def find_free_name(wanted: str, workspace: Workspace) -> str:
    """Turn any text into a valid name that no job has, by adding a number if need be."""
    base = slug(wanted, keep=".+=@")
    if workspace.named(base) is None:
        return base
    return find_next_name(base, workspace)


def find_next_name(stem: str, workspace: Workspace) -> str:
    """Return STEM-N, with a higher N than any job has."""
    prefix = f"{stem[:_LONGEST_STEM]}-"
    suffixes = [name.removeprefix(prefix) for name in files.names_in(workspace.names) if name.startswith(prefix)]
    numbers = [int(suffix) for suffix in suffixes if suffix.isdecimal() and len(suffix) < 9]
    return f"{prefix}{max(numbers, default=1) + 1}"


def make_up(command: list[str], workspace: Workspace) -> str:
    """Return a name such as train-brisk-otter. Each time that the name is taken, the next try has one more digit."""
    stem = slug(_name_program(command))
    for digits in range(8):
        suffix = "".join(_choose(list("0123456789")) for _ in range(digits))
        name = f"{stem}-{_choose(_ADJECTIVES.split())}-{_choose(_NOUNS.split())}{suffix}"
        if workspace.named(name) is None:
            break
    return name


def _name_program(command: list[str]) -> str:
    """Return the name of the command's script, or else of its module, or else of its program."""
    for word in command:
        if word.endswith((".py", ".sh")):
            return Path(word).stem
    if "-m" in command[:-1]:
        return command[command.index("-m") + 1]
    return Path(command[0]).name if command else "job"


def _choose(words: list[str]) -> str:
    # The module `random` is not used, because the program that calls us may have seeded it.
    return words[os.urandom(1)[0] % len(words)]
