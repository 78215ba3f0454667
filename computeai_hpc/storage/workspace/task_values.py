"""The values that a sweep gives its tasks: from its grid, from its stored rows, or from a sampler."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from computeai_hpc.common.files import DamagedRecordError
from computeai_hpc.spec import sweep as parameters
from computeai_hpc.spec.arrays import Sweep
from computeai_hpc.storage.workspace.layout import JobFolder

if TYPE_CHECKING:
    from computeai_hpc.storage.workspace.search import SampledTrial


class TaskValues:
    """One reading of a job's values. A job that is no sweep has none, unless it has labels."""

    def __init__(self, folder: JobFolder, sweep: Sweep | None, damaged: set[Path], labels: list[str]) -> None:
        self._folder = folder
        self._sweep = sweep
        self._damaged = damaged
        self._labels = labels
        self.has_sampler = bool(sweep and sweep.draws and sweep.draws.learns)

    @cached_property
    def _rows(self) -> list[bytes]:
        return self._folder.rows.read_bytes().splitlines()

    @cached_property
    def _sampled(self) -> set[int]:
        return set(self._folder.search.list_trials()) if self.has_sampler else set()

    def read(self, task: int) -> dict[str, str]:
        """Return a task's values. Under a sampler they are empty until the task starts."""
        if self._labels:
            return dict(zip(self._labels, self._decode_row(task), strict=True))
        if not self.has_sampler:
            return self.read_row(task)
        trial = self.read_trial(task)
        return trial.values if trial else {}

    def read_row(self, task: int) -> dict[str, str]:
        """Return the values that a task was given at the submit. Raises DamagedRecordError."""
        sweep = self._sweep
        if sweep is None or not sweep.names:
            return {}
        row = self._decode_row(parameters.find_row(sweep, task)) if sweep.columns else []
        return parameters.values(sweep, task, row)

    def _decode_row(self, position: int) -> list[str]:
        try:
            row: list[str] = msgspec.json.decode(self._rows[position])
        except (FileNotFoundError, IndexError, msgspec.DecodeError):
            raise DamagedRecordError(self._folder.rows) from None
        return row

    def write_trial(self, task: int, trial: "SampledTrial") -> None:
        """Record a task's values or its result. Only that task's supervisor does this."""
        self._folder.search.write_trial(task, trial)
        self._sampled.add(task)

    def read_trial(self, task: int) -> "SampledTrial | None":
        """Return what a sampler has recorded of a task, if anything."""
        return self._folder.search.read_trial(task, self._damaged) if task in self._sampled else None
