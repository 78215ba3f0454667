"""Make one table of the rows of several runs, without those that a later run has taken back."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Literal

import msgspec

from computeai_hpc.runtime.metrics import adrift
from computeai_hpc.runtime.metrics.rows import MetricsRow, MetricsRun
from computeai_hpc.spec import goals

By = Literal["epoch", "step"]


def is_training(row: MetricsRow) -> bool:
    qualities = list(filter(goals.is_quality, row.values))
    return not all(map(goals.is_held_out, qualities or row.values))


def _order(row: MetricsRow, other: MetricsRow) -> float | None:
    """Return a positive number if `row` stands after `other`, or None if the two cannot be compared."""
    if row.epoch is not None and other.epoch is not None and row.epoch != other.epoch:
        return row.epoch - other.epoch
    if row.step is not None and other.step is not None:
        return row.step - other.step
    if row.epoch is None or other.epoch is None:
        return None
    return 0 if row.progress is None or other.progress is None else row.progress - other.progress


def follows(row: MetricsRow, other: MetricsRow) -> bool:
    """Say whether `row` stands after `other`, or is the evaluation of the same place."""
    order = _order(row, other)
    if order == 0:
        return is_training(other) and not is_training(row)
    return order is not None and order > 0


def _first_places(rows: list[MetricsRow], count: int) -> list[MetricsRow]:
    found: list[MetricsRow] = []
    for row in filter(is_training, rows) if any(map(is_training, rows)) else rows:
        if (row.epoch, row.step) != (None, None) and (not found or _order(row, found[-1])):
            found.append(row)
        if len(found) == count:
            break
    return found


def _joined(earlier: list[MetricsRow], later: list[MetricsRow]) -> list[MetricsRow]:
    """Drop the earlier rows from where the later ones begin."""
    own, old = _first_places(later, 2), _first_places(earlier, 2)
    if not own:
        return earlier + later
    # A script may print a line for step 0 before it loads its checkpoint.
    if len(own) == len(old) == 2 and _order(own[0], old[0]) == 0 and (_order(own[1], old[1]) or 0) > 0:
        later = [row for row in later if _order(row, own[0]) != 0]
        own = own[1:]
    repeats = is_training(own[0])

    def is_taken_back(row: MetricsRow) -> bool:
        order = _order(row, own[0])
        return order is not None and (order > 0 or (order == 0 and repeats))

    return [row for row in earlier if not is_taken_back(row)] + later


def stretches(run: MetricsRun) -> list[list[MetricsRow]]:
    """Cut a run where its count goes back: to its beginning for another fold, or in a file after a resume."""
    found: list[list[MetricsRow]] = [[]]
    places: list[int] = []
    rows = [row for row in adrift.placed(run.rows) if row.values]
    has_training = any(map(is_training, rows))
    if not has_training and rows[-1:] and rows[-1] in rows[:-1]:  # A script may end by repeating its best row.
        rows.pop()
    for row in rows:
        place = row.step if row.epoch is None else row.epoch
        is_comparable = bool(found[-1]) and (row.epoch is None) == (found[-1][-1].epoch is None)
        if place is None or (has_training and not is_training(row)):
            found[-1].append(row)
            continue
        if places and is_comparable and place < places[-1]:
            # The ranks that share one log may be an epoch apart.
            has_begun_again = place <= places[0] and len(places) > 2
            if has_begun_again or run.attempt is None:
                found.append([])
                places = []
        if not places or place > places[-1]:
            places.append(place)
        found[-1].append(row)
    return found


def surviving(runs: Iterable[MetricsRun]) -> list[MetricsRow]:
    rows: list[MetricsRow] = []
    for run in runs:
        for stretch in stretches(run):
            rows = _joined(rows, stretch)
    return rows


def by_metric(runs: list[MetricsRun]) -> list[list[MetricsRun]]:
    """Give each metric runs of its own, for a source where one counts steps and another counts epochs as steps."""
    series = defaultdict[str, list[MetricsRun]](list)
    for run in runs:
        own = defaultdict[str, list[MetricsRow]](list)
        for row in run.rows:
            for name, value in row.values.items():
                own[name].append(msgspec.structs.replace(row, values={name: value}))
        for name, rows in own.items():
            series[name].append(MetricsRun(rows, run.attempt))
    return list(series.values())


def _grouped(rows: list[MetricsRow], key: Callable[[MetricsRow], tuple[float, ...]]) -> list[MetricsRow]:
    """Make one row for each key, with the last value of each metric."""
    merged: dict[tuple[float, ...], MetricsRow] = {}
    for row in rows:
        earlier = merged.get(key(row), MetricsRow())
        merged[key(row)] = MetricsRow(
            earlier.epoch if row.epoch is None else row.epoch,
            earlier.step if row.step is None else row.step,
            earlier.values | row.values,
            progress=row.progress,
            time=row.time,
        )
    return [merged[place] for place in sorted(merged)]


def _by_epoch(rows: list[MetricsRow]) -> list[MetricsRow]:
    placed = [msgspec.structs.replace(row, progress=None) for row in rows if row.epoch is not None]
    return _grouped(placed, lambda row: (row.epoch or 0,))


def _by_step(rows: list[MetricsRow]) -> list[MetricsRow]:
    placed = [msgspec.structs.replace(row, progress=None) for row in rows if row.step is not None]
    both = [(row.epoch, row.step or 0) for row in placed if row.epoch is not None]
    restarts = any(later[0] > row[0] and later[1] <= row[1] and later[0] - row[0] == 1 for row, later in pairwise(both))
    if restarts and len({step for _, step in both}) < len(set(both)) - 1:
        return _grouped(placed, lambda row: (row.epoch or 0, row.step or 0))
    return _grouped(placed, lambda row: (row.step or 0,))


def _within_one_epoch(rows: list[MetricsRow]) -> list[MetricsRow]:
    """Make a curve of the steps, or else of the batches. What was measured after the epoch comes last."""
    if all(row.step is None for row in rows):
        rows = [msgspec.structs.replace(row, step=row.batch) for row in rows]
    curve = _by_step(rows)
    rest = [row for row in rows if row.step is None]
    if not curve:
        curve = _grouped([row for row in rest if row.progress is not None], lambda row: (row.progress or 0,))
        rest = [row for row in rest if row.progress is None]
    return curve + _by_epoch(rest) if len(curve) > 1 else []


def table(rows: list[MetricsRow], by: By | None) -> list[MetricsRow]:
    """Return one row for each epoch or step. By default that is each epoch, if there are several."""
    rows = [row for row in rows if row.values]
    if all(row.step is None and row.epoch is None for row in rows):
        return [MetricsRow(None, number, row.values, time=row.time) for number, row in enumerate(rows) if by != "epoch"]
    has_several_epochs = len({row.epoch for row in rows} - {None}) > 1
    if by == "epoch" or (by is None and has_several_epochs):
        return _by_epoch(rows)
    if has_several_epochs:
        return _by_step(rows)
    if by == "step":
        return _within_one_epoch(rows) or _by_step(rows)
    return _within_one_epoch(rows) or _by_epoch(rows) or _by_step(rows)
