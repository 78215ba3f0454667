"""Place the evaluations of a script that prints one before it has named any epoch.

That first one is either of the untrained model, or of the epoch that the next line sums up. All the others follow suit.
"""

from itertools import pairwise

import msgspec

from computeai_hpc.runtime.metrics.rows import SHORTEST_GAP, MetricsRow


def _seconds(row: MetricsRow, later: MetricsRow) -> float:
    return later.time - row.time if row.time and later.time else 0


def _shortest_gap(rows: list[MetricsRow], from_adrift: bool) -> float:
    """Return the least time from an evaluation to the next row that names an epoch, or else the other way round."""
    changes = [(row, later) for row, later in pairwise(rows) if row.is_adrift != later.is_adrift]
    return min((_seconds(row, later) for row, later in changes if row.is_adrift == from_adrift), default=0)


def _come_first(rows: list[MetricsRow]) -> bool:
    """Return whether each evaluation is printed before the line that names its epoch."""
    # The training lies in the longer gap, and nothing lies between an evaluation and its own summary.
    if _shortest_gap(rows, from_adrift=True) > SHORTEST_GAP:
        return False
    if _shortest_gap(rows, from_adrift=False) > SHORTEST_GAP:
        return True
    last_named = max((at for at, row in enumerate(rows) if not row.is_adrift), default=0)
    return not any(row.values.keys() & rows[0].values.keys() for row in rows[last_named + 1 :])


def placed(rows: list[MetricsRow]) -> list[MetricsRow]:
    """Return the rows with an epoch for each evaluation that is adrift. One of the untrained model is dropped."""
    if not any(row.is_adrift for row in rows):
        return rows
    if not _come_first(rows):
        return [row for row in rows if row.epoch is not None or not row.is_adrift]
    return _give_next_epoch(rows)


def _give_next_epoch(rows: list[MetricsRow]) -> list[MetricsRow]:
    """Give each evaluation that named no epoch that of the next row."""
    found: list[MetricsRow] = []
    waiting: list[MetricsRow] = []
    for row in rows:
        if row.is_adrift:
            waiting.append(row)
            continue
        found += [msgspec.structs.replace(one, epoch=row.epoch) for one in waiting if row.epoch is not None]
        found.append(row)
        waiting = []
    return found
