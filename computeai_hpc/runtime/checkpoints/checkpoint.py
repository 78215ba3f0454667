"""One save: its files, its numbers, and what was seen of it."""

import os
import stat
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from computeai_hpc.errors import InputError
from computeai_hpc.runtime.checkpoints import flaws, folders, names
from computeai_hpc.runtime.checkpoints.name_patterns import DIGITS
from computeai_hpc.runtime.checkpoints.names import Shape, Tier
from computeai_hpc.runtime.checkpoints.scan import Found, ModelKey
from computeai_hpc.runtime.checkpoints.search import Search
from computeai_hpc.runtime.probe_events.writes import Write
from computeai_hpc.storage.workspace.records import ResumePoint

if TYPE_CHECKING:
    from computeai_hpc.runtime.checkpoints.series import Series

_STRIDE = 100  # Hardly anyone saves only every hundredth epoch.
_STEP_DIGITS = 6  # Nobody pads an epoch to so many digits.
_TIMESTAMP = 10**7  # No epoch is so high.


class CheckpointPart(NamedTuple):
    """A file, or a folder with all that it holds."""

    path: str
    model: ModelKey
    shape: Shape
    size: int
    modified: float
    inside: folders.Contents | None
    writes: list[Write]  # The saves of it, or of its files, that the probe saw.

    def digits(self, position: int) -> str:
        """Return one of the numbers in its name, as it is written."""
        return DIGITS.split(os.path.basename(self.path))[position]

    def number(self, position: int | None) -> int | None:
        return None if position is None else int(self.digits(position))

    @property
    def rank(self) -> int | None:
        return self.number(self.shape.rank)

    @property
    def holds(self) -> set[str]:
        """Return which of "weights" and "optimizer" the probe saw it hold."""
        return {what for write in self.writes for what in write.holds}

    @property
    def is_named_as_a_model(self) -> bool:
        return names.says_model(self.shape.template) or names.is_only_a_count(self.shape.template)


def read_part(search: Search, model: ModelKey, found: Found) -> CheckpointPart | None:
    """Look at a file or folder. Return None if it is gone, is not this task's, or turns out to be no checkpoint."""
    order, name, shape = found
    path = f"{model.folder}/{name}"
    try:
        size, modified, inside = _measure(path)
    except FileNotFoundError:  # The script prunes too.
        return None
    inner_names = list(inside or ())
    if not search.is_our_checkpoint(path, modified, inner_names):
        return None
    paths = [path, *(f"{path}/{name}" for name in inner_names)]
    writes = list(filter(None, map(search.writes.find, paths)))
    is_only_guessed = not (search.pattern or writes)
    if inside is not None and order and is_only_guessed and not folders.is_checkpoint(path, inside):
        return None
    return CheckpointPart(path, model, shape, size, modified, inside, writes)


def _measure(path: str) -> tuple[int, float, folders.Contents | None]:
    """Return the size and time of a file or folder, and a folder's contents."""
    status = os.lstat(path)
    inside = folders.contents(path) if stat.S_ISDIR(status.st_mode) else None
    if not inside:
        return status.st_size, status.st_mtime, inside
    sizes, times = zip(*inside.values(), strict=True)
    return sum(sizes), max(times), inside


def _read_trainer_epoch(path: str) -> int | None:
    """Return how many epochs the Trainer had done at a save, or None if it was in the middle of one."""
    from computeai_hpc.runtime.metrics import log_files

    with suppress(InputError, OSError):  # The check of the checkpoint reports that.
        done = log_files.trainer_state(path).get("epoch")
        if isinstance(done, int | float) and float(done).is_integer():
            return int(done)
    return None


def _prominence(part: CheckpointPart) -> tuple[object, ...]:
    """Return a key that sorts the file to hand to the script first. Scripts mostly write that one first."""
    holds = part.holds
    seen = ("weights" not in holds, part.shape.role == "ema", "optimizer" not in holds)
    guessed = (part.shape.role != "model", part.shape.tier, not part.is_named_as_a_model)
    return *seen, *guessed, part.rank or 0, part.modified, part.path


class Checkpoint:
    """The files of one save: often one, else a part for each rank, or a model and its optimizer."""

    def __init__(self, series: "Series", index: int, order: tuple[int, ...], parts: list[CheckpointPart]) -> None:
        self.series = series
        self.index = index  # The newest of its series has 0.
        self.order = order
        self.parts = sorted(parts, key=_prominence)
        self.main = self.parts[0]
        self.path = self.main.path.removesuffix(".index")  # TensorFlow is given the prefix.
        self.modified = max(part.modified for part in parts)
        self.writes = [write for part in parts for write in part.writes]
        self.holds = {what for part in parts for what in part.holds}

    @property
    def tier(self) -> Tier:
        return self.series.tier

    @property
    def lineage(self) -> str:
        """Return a name that this model's checkpoints share, also across the folders of a script's starts."""
        return f"{names.lineage(self.main.model.folder)}/{self.main.model.name}"

    @cached_property
    def earlier(self) -> list["Checkpoint"]:
        """Return the two saves before it, the later one first."""
        if not self.order:
            return []
        # A few may have the same number, where a script has started over.
        candidates = self.series.slice(self.index + 1, self.index + 9)
        return list(islice((other for other in candidates if other.order < self.order), 2))

    @cached_property
    def _counts_steps(self) -> bool:
        """Return whether a number with no word is a step: that of ckpt_10000.pt is, and that of ckpt_3.pt is not."""
        shape = self.main.shape
        if not shape.is_bare or len(self.order) != 1:
            return False
        if len(self.main.digits(shape.order[0])) >= _STEP_DIGITS:
            return True
        if self.order[0] < _STRIDE:
            return False
        if self.earlier:
            return self.order[0] - self.earlier[0].order[0] >= _STRIDE
        return self.order[0] >= 10 * _STRIDE - 1

    @property
    def epoch(self) -> int | None:
        """Return the epoch in its name."""
        if not self.order:
            return None
        epoch = self.main.number(self.main.shape.epoch)
        if epoch is None or epoch >= _TIMESTAMP or self._counts_steps:
            return None
        return epoch

    @cached_property
    def listed_epoch(self) -> int | None:
        """Return the epoch that users call it by: the one in its name, or the one that the Trainer had just ended."""
        if self.epoch is not None or "trainer_state.json" not in (self.main.inside or ()):
            return self.epoch
        return _read_trainer_epoch(f"{self.path}/trainer_state.json")

    @property
    def step(self) -> int | None:
        if self._counts_steps and self.order[0] < _TIMESTAMP:
            return self.order[0]
        return self.main.number(self.main.shape.step)

    @property
    def completed_epoch(self) -> int | None:
        """Return the last epoch that is done. A script that saves several times in an epoch names the one under way."""
        if len(self.order) < 2 or self.epoch is None or not self.earlier:
            return self.epoch
        epochs = [save.epoch for save in (self, *self.earlier)]
        if len(set(epochs)) == len(epochs):  # No epoch has two saves.
            return self.epoch
        return self.epoch - 1 if self.epoch else None

    @property
    def paths(self) -> list[str]:
        return [path for part in self.parts for path in list_paths(part)]

    @property
    def size(self) -> int:
        data_files = [path for part in self.parts for path in list_paths(part)[1:]]
        return sum(part.size for part in self.parts) + sum(map(os.path.getsize, data_files))

    @cached_property
    def flaw(self) -> flaws.Flaw | None:
        """Return what is wrong with it, which opens its files. Raises OSError where one cannot be read."""
        return flaws.find_flaw(self)

    @property
    def problem(self) -> str | None:
        return self.flaw.text if self.flaw else None

    def point(self) -> ResumePoint:
        """Return what a script is given to resume from this checkpoint."""
        own = [part for part in self.parts if part.model == self.main.model and not part.shape.total]
        shards = {part.rank: part.path for part in own if part.rank is not None}
        return ResumePoint(
            path=self.path, epoch=self.completed_epoch, step=self.step, modified=self.modified, shards=shards
        )


def list_paths(part: CheckpointPart) -> list[str]:
    """Return a part's path, and then those of the data files that TensorFlow keeps beside an index."""
    if not part.path.endswith(".index"):
        return [part.path]
    folder, prefix = os.path.split(part.path.removesuffix(".index"))
    return [part.path, *(f"{folder}/{name}" for name in os.listdir(folder) if name.startswith(f"{prefix}.data-"))]
