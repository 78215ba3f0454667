"""Tell from the epochs and steps that a script prints whether it went on or began again."""

from computeai_hpc.runtime.metrics import table
from computeai_hpc.storage.workspace.history import AttemptRecords

Position = tuple[int, int]
_ROWS = 2000
_POSITIONS = 4


def _first_positions(attempt: AttemptRecords) -> list[Position]:
    found: list[Position] = []
    for row in table.first_rows(attempt, _ROWS):
        if row.epoch is None and row.step is None:
            continue
        position = (-1 if row.epoch is None else row.epoch, -1 if row.step is None else row.step)
        if not found or position > found[-1]:
            found.append(position)
        if len(found) == _POSITIONS:
            break
    return found


def went_on(attempts: list[AttemptRecords], has_loaded: bool) -> bool | None:
    """Compare the beginning of the last attempt with that of the first. Return None while it is too early to say."""
    *earlier, now = attempts
    first = next((found for found in map(_first_positions, earlier) if len(found) > 1), [])
    own = _first_positions(now)
    # Scripts print a line for step 0 before they load, and repeat the epoch that they saved in.
    patience = 3 if has_loaded else 2
    pairs = list(zip(own, first[1:], strict=False))[:patience]
    if any(position >= next_of_first for position, next_of_first in pairs):
        return True
    return False if len(pairs) == patience else None
