"""Tell from the epochs and steps that a script prints whether it went on or began again."""

from computeai_hpc.runtime.metrics import table
from computeai_hpc.storage.workspace.attempts import AttemptRecords

Position = tuple[int, int]  # This is an epoch and a step, each -1 where it is not known.
_MOST_ROWS = 2000
_MOST_POSITIONS = 4


def went_on(attempts: list[AttemptRecords], has_loaded: bool) -> bool | None:
    """Compare the beginning of the last attempt with that of the first. Return None while it is too early to say."""
    *earlier, current = attempts
    at_first = next((positions for positions in map(_read_first_positions, earlier) if len(positions) > 1), [])
    # Scripts print a line for step 0 before they load, and repeat the epoch that they saved in.
    needed = 3 if has_loaded else 2
    # An attempt has gone on if it is at least one position ahead of where the first attempt then was.
    pairs = list(zip(_read_first_positions(current), at_first[1:], strict=False))[:needed]
    if any(position >= one_ahead for position, one_ahead in pairs):
        return True
    if len(pairs) < needed:
        return None
    return False


def _read_first_positions(attempt: AttemptRecords) -> list[Position]:
    """Return the first few positions that an attempt has printed, each further than the one before."""
    found: list[Position] = []
    for row in table.first_rows(attempt, _MOST_ROWS):
        if row.epoch is None and row.step is None:
            continue
        epoch = -1 if row.epoch is None else row.epoch
        step = -1 if row.step is None else row.step
        if not found or (epoch, step) > found[-1]:
            found.append((epoch, step))
        if len(found) == _MOST_POSITIONS:
            break
    return found
