"""Notice while a task runs that its loss has become NaN."""

import os
import time
from collections.abc import Iterable

from computeai_hpc.runtime.metrics import sources
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.spec import goals
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Loss

_TIME_RATIO = 50  # Reading takes one part of the time in so many.
_SOONEST = 2  # These two bound the seconds between looks.
_LATEST = 60
_LARGEST_WHILE_RUNNING = 2**22


def _judge_losses(rows: Iterable[MetricsRow]) -> Loss | None:
    """Return the state of the losses after the last row, or None if there is no loss."""
    first_nan_rows: dict[str, MetricsRow] = {}
    has_loss = False
    for row in rows:
        for name in filter(goals.is_loss, row.values):
            has_loss = True
            if row.values[name] is None:
                first_nan_rows.setdefault(name, row)
            else:
                first_nan_rows.pop(name, None)
    for name, row in first_nan_rows.items():
        return Loss(not_finite=name, epoch=row.epoch, step=row.step)
    return Loss() if has_loss else None


def find_bad_loss(history: TaskRecords, attempt: AttemptRecords, logs: list[str]) -> Loss | None:
    """Return the state of the loss, from the first source that has a loss."""
    found = (
        _judge_losses(sources.recorded(attempt.folder, "logged"))
        or _judge_losses(sources.recorded(attempt.folder, "seen"))
        or _judge_losses(sources.printed(attempt))
    )
    if found or not logs:
        return found
    in_files = sources.Sources(history, logs).best(lambda source: source.kind != "printed")
    return _judge_losses(in_files.rows) if in_files else None


class LossWatch:
    """Reads a running task's loss from time to time."""

    def __init__(self, history: TaskRecords, attempt: AttemptRecords) -> None:
        self._history = history
        self._attempt = attempt
        self._known = history.loss
        self._born = time.monotonic()
        self._due = self._born + _SOONEST

    def find_change(self, logs: list[str], is_running: bool) -> Loss | None:
        """Return the state of the loss, if that has changed."""
        began = time.monotonic()
        if is_running and began < self._due:
            return None
        if is_running:
            logs = [path for path in logs if os.path.getsize(path) < _LARGEST_WHILE_RUNNING]
        found = find_bad_loss(self._history, self._attempt, logs)
        # Each look costs the file server a few calls, so they become rarer as the job gets older.
        self._due = began + max(_TIME_RATIO * (time.monotonic() - began), min(began - self._born, _LATEST))
        if found is None or found == self._known:
            return None
        self._known = found
        return found
