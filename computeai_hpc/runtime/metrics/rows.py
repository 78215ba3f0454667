"""A row of metrics, and the run that it belongs to."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from computeai_hpc.spec.goals import Metrics

SHORTEST_GAP = 0.25  # The times of rows that are closer together than so many seconds tell nothing.


class MetricsRow(msgspec.Struct, frozen=True, omit_defaults=True):
    epoch: int | None = None
    step: int | None = None
    values: Metrics = {}
    batch: int | None = None  # This is counted within its epoch.
    progress: float | None = None  # The share of its epoch that was done.
    time: float | None = None  # This is by the node's clock.
    library: str | None = None  # The probe took it from this.
    max_epochs: int | None = None  # These two are the limits of that library's training loop.
    max_steps: int | None = None
    is_adrift: bool = False  # It named no epoch, and may be of the one that the next line names.
    thinned: int = 0  # So many bytes of the log came too quickly to be read line by line.

    @property
    def place(self) -> tuple[int | None, int | None]:
        return self.epoch, self.step

    @property
    def has_place(self) -> bool:
        """Return whether it names an epoch or a step."""
        return self.epoch is not None or self.step is not None

    @property
    def epochs_done(self) -> float | None:
        """Return the epoch, or for a row within it the point that the epoch had reached."""
        if self.epoch is None or self.progress is None:
            return self.epoch
        return round(max(self.epoch - 1, 0) + self.progress, 6)


class MetricsRun(NamedTuple):
    """The rows that one attempt, or one file, holds."""

    rows: list[MetricsRow]
    attempt: int | None = None  # None where several attempts may have added to it.


def finite(value: float) -> float | None:
    """Return a number, or None for NaN and infinity, which JSON cannot hold."""
    return value if math.isfinite(value) else None


def make_row(numbers: Mapping[str, float]) -> MetricsRow:
    """Make a row of a record that may name its epoch and step."""
    values = {name: finite(value) for name, value in numbers.items()}
    epoch = _pop_first(values, "epoch", "epochs", "train/epoch")
    step = _pop_first(values, "step", "global_step", "train/global_step", "iteration", "iter")
    return MetricsRow(
        epoch=None if epoch is None else math.ceil(epoch),
        step=None if step is None else int(step),
        values=values,
    )


def _pop_first(values: Metrics, *names: str) -> float | None:
    """Remove all of these names from the values, and return the first finite number among them."""
    numbers = [values.pop(name, None) for name in names]
    return next((number for number in numbers if number is not None), None)


def make_trainer_row(row: MetricsRow, epochs_done: float) -> MetricsRow:
    """Place a row of the Trainer, whose epoch 0.0 or 0.5 is in the first."""
    epoch = max(1, math.ceil(epochs_done))
    return msgspec.structs.replace(row, epoch=epoch, progress=round(epochs_done - epoch + 1, 6))
