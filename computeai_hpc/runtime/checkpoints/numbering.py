"""What to add to a file's epoch to get the logged one. Scripts print epoch + 1 and save epoch, or the reverse.

Each function returns None where it cannot tell, since a wrong answer would have --keep-best delete the best file.
"""

import math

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
        row = timeline.row_near(checkpoint.modified) if checkpoint.epoch is not None else None
        if row and row.epoch is not None and any(map(goals.is_held_out, row.values)):
            shifts.add(row.epoch - (checkpoint.epoch or 0))
    return shifts.pop() if len(shifts) == 1 and shifts < {-1, 0, 1} else None


def by_counts(saved: set[int], rows: list[MetricsRow], has_completed: bool, has_saved_first: bool) -> int | None:
    """Compare where the two counts begin and end. `has_saved_first` says that epoch 0 is older than every row."""
    placed = [row for row in rows if row.epoch is not None]
    # Many scripts evaluate their untrained model as epoch 0.
    logged = {row.epoch or 0 for row in list(filter(merging.is_training, placed)) or placed}
    if not saved or not logged:
        return 0
    if min(saved) == 0 and min(logged) == 1:
        return _of_files_from_zero(saved, logged, has_completed, has_saved_first)
    if min(saved) != 0 and min(logged) == 0:
        return _of_rows_from_zero(saved, logged, has_completed)
    return 0


def _of_files_from_zero(saved: set[int], logged: set[int], has_completed: bool, has_saved_first: bool) -> int | None:
    # A script that saves its untrained model ends at the epoch that it printed last.
    if has_completed:
        return int(max(saved) < max(logged))
    return None if has_saved_first or max(saved) >= max(logged) else 1


def _of_rows_from_zero(saved: set[int], logged: set[int], has_completed: bool) -> int | None:
    # A script that saves from its second epoch on looks the same, until its last epoch is one too high.
    if {1, 2} <= saved:
        return -1 if max(saved) >= max(logged) else 0
    if has_completed and max(saved) == max(logged) + 1:
        return -1
    is_periodic = len(saved) > 1 and math.gcd(*saved) > 1
    return None if is_periodic or max(saved) > max(logged) else 0
