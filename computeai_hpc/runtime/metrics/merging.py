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
    """Return whether a row has a number of the training, and not only those of an evaluation."""
    qualities = list(filter(goals.is_quality, row.values))
    return not all(map(goals.is_held_out, qualities or row.values))


def _compare(row: MetricsRow, other: MetricsRow) -> float | None:
    """Return a positive number if `row` stands after `other`, or None if the two cannot be compared."""
    if row.epoch is not None and other.epoch is not None and row.epoch != other.epoch:
        return row.epoch - other.epoch
    if row.step is not None and other.step is not None:
        return row.step - other.step
    if row.epoch is None or other.epoch is None:
        return None
    if row.progress is None or other.progress is None:
        return 0
    return row.progress - other.progress


def follows(row: MetricsRow, other: MetricsRow) -> bool:
    """Return whether `row` stands after `other`, or is the evaluation of the same place."""
    order = _compare(row, other)
    if order == 0:
        return is_training(other) and not is_training(row)
    return order is not None and order > 0


def _first_places(rows: list[MetricsRow], count: int) -> list[MetricsRow]:
    """Return a row for each of the first epochs or steps. The training's rows count, where there are any."""
    found: list[MetricsRow] = []
    has_training = any(map(is_training, rows))
    for row in filter(is_training, rows) if has_training else rows:
        if row.has_place and (not found or _compare(row, found[-1])):
            found.append(row)
        if len(found) == count:
            break
    return found


def _join_runs(earlier: list[MetricsRow], later: list[MetricsRow]) -> list[MetricsRow]:
    """Drop the earlier rows from where the later ones begin."""
    starts = _first_places(later, 2)
    if not starts:
        return earlier + later
    if _has_false_start(starts, _first_places(earlier, 2)):
        false_start = starts.pop(0)
        later = [row for row in later if _compare(row, false_start) != 0]
    start = starts[0]
    repeats_its_start = is_training(start)

    def is_taken_back(row: MetricsRow) -> bool:
        order = _compare(row, start)
        return order is not None and (order > 0 or (order == 0 and repeats_its_start))

    return [row for row in earlier if not is_taken_back(row)] + later


def _has_false_start(starts: list[MetricsRow], earlier_starts: list[MetricsRow]) -> bool:
    """Return whether a run printed a line for step 0 before it loaded its checkpoint, and then jumped ahead."""
    if len(starts) < 2 or len(earlier_starts) < 2:
        return False
    return _compare(starts[0], earlier_starts[0]) == 0 and (_compare(starts[1], earlier_starts[1]) or 0) > 0


def split_at_restarts(run: MetricsRun) -> list[list[MetricsRow]]:
    """Cut a run where its count goes back: to its beginning for another fold, or in a file after a resume."""
    rows = [row for row in adrift.placed(run.rows) if row.values]
    has_training = any(map(is_training, rows))
    if not has_training and rows and rows[-1] in rows[:-1]:  # A script may end by repeating its best row.
        rows.pop()
    splitter = _RestartSplitter(spans_attempts=run.attempt is None)
    for row in rows:
        splitter.add(row, is_counted=not has_training or is_training(row))
    return splitter.segments


class _RestartSplitter:
    def __init__(self, spans_attempts: bool) -> None:
        self.segments: list[list[MetricsRow]] = [[]]
        self._spans_attempts = spans_attempts
        self._counts: list[int] = []  # The rising epochs or steps of the last segment.

    def add(self, row: MetricsRow, is_counted: bool) -> None:
        count = row.step if row.epoch is None else row.epoch
        if is_counted and count is not None:
            if self._is_restart(row, count):
                self.segments.append([])
                self._counts = []
            if not self._counts or count > self._counts[-1]:
                self._counts.append(count)
        self.segments[-1].append(row)

    def _is_restart(self, row: MetricsRow, count: int) -> bool:
        if not self._counts or count >= self._counts[-1]:
            return False
        previous = self.segments[-1][-1]
        if (row.epoch is None) != (previous.epoch is None):  # An epoch cannot be compared with a step.
            return False
        # The ranks that share one log may be an epoch apart.
        is_back_at_beginning = count <= self._counts[0] and len(self._counts) > 2
        return is_back_at_beginning or self._spans_attempts


def surviving(runs: Iterable[MetricsRun]) -> list[MetricsRow]:
    """Return the rows of runs that follow one another, without those that a later run has done again."""
    rows: list[MetricsRow] = []
    for run in runs:
        for segment in split_at_restarts(run):
            rows = _join_runs(rows, segment)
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


def _merge_rows(rows: list[MetricsRow], key: Callable[[MetricsRow], tuple[float, ...]]) -> list[MetricsRow]:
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
    return _merge_rows(placed, lambda row: (row.epoch or 0,))


def _by_step(rows: list[MetricsRow]) -> list[MetricsRow]:
    placed = [msgspec.structs.replace(row, progress=None) for row in rows if row.step is not None]
    if _counts_steps_per_epoch(placed):
        return _merge_rows(placed, lambda row: (row.epoch or 0, row.step or 0))
    return _merge_rows(placed, lambda row: (row.step or 0,))


def _counts_steps_per_epoch(rows: list[MetricsRow]) -> bool:
    """Return whether the steps begin anew in each epoch, so that a step alone names no row."""
    places = [(row.epoch, row.step or 0) for row in rows if row.epoch is not None]
    goes_back = any(
        later_epoch == epoch + 1 and later_step <= step for (epoch, step), (later_epoch, later_step) in pairwise(places)
    )
    repeated_steps = len(set(places)) - len({step for _, step in places})
    return goes_back and repeated_steps > 1


def _by_progress(rows: list[MetricsRow]) -> list[MetricsRow]:
    return _merge_rows([row for row in rows if row.progress is not None], lambda row: (row.progress or 0,))


def _within_one_epoch(rows: list[MetricsRow]) -> list[MetricsRow]:
    """Make a curve of the steps, or else of the batches. What was measured after the epoch comes last."""
    if all(row.step is None for row in rows):
        rows = [msgspec.structs.replace(row, step=row.batch) for row in rows]
    curve = _by_step(rows)
    rest = [row for row in rows if row.step is None]
    if not curve:
        curve = _by_progress(rest)
        rest = [row for row in rest if row.progress is None]
    if len(curve) < 2:
        return []
    return curve + _by_epoch(rest)


def table(rows: list[MetricsRow], by: By | None) -> list[MetricsRow]:
    """Return one row for each epoch or step. By default that is each epoch, if there are several."""
    rows = [row for row in rows if row.values]
    if by == "epoch":
        return _by_epoch(rows)
    if not any(row.has_place for row in rows):
        return [MetricsRow(None, number, row.values, time=row.time) for number, row in enumerate(rows)]
    if _has_several_epochs(rows):
        return _by_step(rows) if by == "step" else _by_epoch(rows)
    return _tabulate_one_epoch(rows, by)


def _has_several_epochs(rows: list[MetricsRow]) -> bool:
    return len({row.epoch for row in rows} - {None}) > 1


def _tabulate_one_epoch(rows: list[MetricsRow], by: By | None) -> list[MetricsRow]:
    if by == "step":
        return _within_one_epoch(rows) or _by_step(rows)
    return _within_one_epoch(rows) or _by_epoch(rows) or _by_step(rows)
