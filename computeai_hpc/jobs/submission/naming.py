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


def new_id() -> str:
    """Sorts by time, to the millisecond."""
    now = time.time()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 1000):03}{os.urandom(2).hex()}"


def free(wanted: str, workspace: Workspace) -> str:
    """For callers whose names may repeat, or hold anything."""
    base = slug(wanted, keep=".+=@")
    if workspace.named(base) is None:
        return base
    numbers = (name.removeprefix(f"{base}-") for name in files.names_in(workspace.names) if name.startswith(f"{base}-"))
    return f"{base}-{max((int(number) for number in numbers if number.isdecimal() and len(number) < 9), default=1) + 1}"


def made_up(command: list[str], workspace: Workspace) -> str:
    module = [command[at + 1] for at, word in enumerate(command[:-1]) if word == "-m"]
    scripts = [Path(word).stem for word in command if word.endswith((".py", ".sh"))]
    stem = slug(next(iter(scripts + module), Path(command[0]).name) if command else "job")
    for digits in range(8):
        first, second, *rest = os.urandom(10)
        suffix = "".join(str(byte % 10) for byte in rest[:digits])
        name = f"{stem}-{_ADJECTIVES.split()[first % 32]}-{_NOUNS.split()[second % 32]}{suffix}"
        if workspace.named(name) is None:
            break
    return name
