"""What to add to a file's epoch to get the logged one. Scripts print epoch + 1 and save epoch, or the reverse.

Each function returns None where it cannot tell, since a wrong answer would have --keep-best delete the best file.
"""

import math
from collections.abc import Iterable

from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.timeline import Timeline
from computeai_hpc.runtime.metrics import merging
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.spec import goals

_MOST_COMPARED = 20


def by_times(checkpoints: list[Checkpoint], timeline: Timeline) -> int | None:
    """Compare each file with the evaluation that it was saved beside. A training line may be the next epoch's first."""
    shifts = set()
    for checkpoint in sorted(checkpoints, key=lambda one: one.modified)[-_MOST_COMPARED:]:
        if checkpoint.epoch is None:
            continue
        row = timeline.row_near(checkpoint.modified)
        if row and row.epoch is not None and any(map(goals.is_held_out, row.values)):
            shifts.add(row.epoch - checkpoint.epoch)
    if shifts in ({-1}, {0}, {1}):
        return shifts.pop()
    return None


def by_counts(saved: set[int], rows: list[MetricsRow], has_completed: bool, has_saved_first: bool) -> int | None:
    """Compare where the two counts begin and end. `has_saved_first` says that epoch 0 is older than every row."""
    # Many scripts evaluate their untrained model as epoch 0, so the training's rows count where there are any.
    logged = _epochs_in(filter(merging.is_training, rows)) or _epochs_in(rows)
    if not saved or not logged:
        return 0
    if min(saved) == 0 and min(logged) == 1:
        return _shift_files_from_zero(saved, logged, has_completed, has_saved_first)
    if min(saved) != 0 and min(logged) == 0:
        return _shift_rows_from_zero(saved, logged, has_completed)
    return 0


def _epochs_in(rows: Iterable[MetricsRow]) -> set[int]:
    return {row.epoch for row in rows if row.epoch is not None}


def _shift_files_from_zero(saved: set[int], logged: set[int], has_completed: bool, has_saved_first: bool) -> int | None:
    # A script that saves its untrained model ends at the epoch that it printed last.
    if has_completed:
        return int(max(saved) < max(logged))
    if has_saved_first or max(saved) >= max(logged):
        return None
    return 1


def _shift_rows_from_zero(saved: set[int], logged: set[int], has_completed: bool) -> int | None:
    # A script that saves from its second epoch on looks the same, until its last epoch is one too high.
    if {1, 2} <= saved:
        return -1 if max(saved) >= max(logged) else 0
    if has_completed and max(saved) == max(logged) + 1:
        return -1
    is_periodic = len(saved) > 1 and math.gcd(*saved) > 1
    if is_periodic or max(saved) > max(logged):
        return None
    return 0
