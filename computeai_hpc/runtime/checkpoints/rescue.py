"""Before a script starts: move torn checkpoints out of its sight, and put intact copies back."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from computeai_hpc.runtime.checkpoints.catalog import Catalog, Checkpoint, Choice
from computeai_hpc.runtime.checkpoints.names import COPY_SUFFIX
from computeai_hpc.runtime.checkpoints.scan import Scan


def destination(path: str, roots: list[Path], folder: Path) -> Path:
    root = next((root for root in roots if Path(path).is_relative_to(root)), Path(path).parent)
    target = folder / Path(path).relative_to(root)
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def move(checkpoint: Checkpoint, roots: list[Path], folder: Path) -> list[str]:
    moved = []
    for path in checkpoint.paths:
        target = destination(path, roots, folder)
        while target.exists():
            target = target.with_name(target.name + "~")
        moved.append(str(shutil.move(path, target)))
    return moved


def _restore(scan: Scan) -> bool:
    """Moved rather than copied, so that it happens once and needs no space."""
    lost = [copy for copy in scan.copies if not os.path.lexists(copy.removesuffix(COPY_SUFFIX))]
    ours = [copy for copy in lost if scan.is_ours(copy, os.path.getmtime(copy))]
    for copy in ours:
        os.rename(copy, copy.removesuffix(COPY_SUFFIX))
    return bool(ours)


def choose(look: Callable[[], Scan], roots: list[Path], aside: Path) -> tuple[Choice, list[str]]:
    """Where to resume, and what was set aside."""
    set_aside = []
    while True:  # a second round finds what was restored
        scan = look()
        choice = Catalog(scan).choose()
        for checkpoint in choice.torn:
            set_aside += move(checkpoint, roots, aside)
        if not _restore(scan):
            return choice, set_aside
