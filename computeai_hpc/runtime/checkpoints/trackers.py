"""The files in which projects name their latest whole checkpoint."""

import os
import re
from pathlib import Path

from computeai_hpc.common import files

NAMES = (
    "latest",  # DeepSpeed
    "latest.txt",  # nanotron
    "latest_checkpointed_iteration.txt",  # Megatron and verl
    "last_checkpoint",  # Detectron2 and MMEngine
)
_LONGEST = 4096


class Tracker:
    """A file in which a project names its latest whole checkpoint."""

    def __init__(self, path: str) -> None:
        self.folder = os.path.dirname(path)
        self._text = os.path.basename(files.read_text(Path(path), most=_LONGEST).strip().rstrip("/"))

    def names(self, name: str, order: tuple[int, ...]) -> bool:
        """Return whether it names this checkpoint in its folder, in full or by its number."""
        return self._text == name or (self._text.isdecimal() and order[-1:] == (int(self._text),))


def tensorflow_numbers(folder: str) -> list[int]:
    """Return the numbers of the checkpoints that TensorFlow's `checkpoint` file names."""
    path = Path(folder, "checkpoint")
    text = files.read_text(path) if path.is_file() else ""
    return [int(number) for number in re.findall(r'_paths?: ".*?(\d+)\D*"$', text, re.MULTILINE)]
