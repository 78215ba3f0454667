"""Find the rows of metrics that were logged when a file was saved."""

from collections import defaultdict
from functools import cached_property
from itertools import pairwise

from computeai_hpc.runtime.metrics import merging
from computeai_hpc.runtime.metrics.merging import By
from computeai_hpc.runtime.metrics.rows import SHORTEST_GAP, MetricsRow, MetricsRun
from computeai_hpc.runtime.metrics.sources import MetricsSource
from computeai_hpc.spec import goals
from computeai_hpc.storage.workspace.history import TaskRecords

_NEAR = 0.1  # A save belongs to a row if it is within this share of the time to the next row.


def time_slack(modified: float) -> float:
    """Return how much later a file may have been written than its time says. Lustre gives whole seconds."""
    return 1 if modified.is_integer() else 0


class MetricsSegment:
    """Rows that one attempt gave without going back in its count."""

    def __init__(self, attempt: int | None, rows: list[MetricsRow]) -> None:
        self.attempt = attempt
        self.rows = rows

    @cached_property
    def places(self) -> dict[By, dict[int, MetricsRow]]:
        """Return the row of each epoch and of each step. Steps that start again in each epoch are left out."""
        steps = [row for row in self.rows if row.step is not None]
        by_step = merging.table(steps, "step")
        is_unique = len({row.step for row in by_step}) == len(by_step)
        return {
            "epoch": {row.epoch or 0: row for row in merging.table(self.rows, "epoch")},
            "step": {row.step or 0: row for row in by_step} if is_unique else {},
        }

    @cached_property
    def began(self) -> float | None:
        return min((row.time for row in self.rows if row.time), default=None)

    @cached_property
    def measurements(self) -> list[MetricsRow]:
        """Return the rows that a save may go with: those of the evaluations, if there are any."""
        rows = merging.table(self.rows, None)
        return [row for row in rows if any(map(goals.is_held_out, row.values))] or rows

    @cached_property
    def times(self) -> list[float]:
        """Return the time of each measurement, or nothing unless all are known."""
        times = [row.time for row in self.measurements if row.time]
        return times if len(times) == len(self.measurements) else []

    @cached_property
    def has_trained_on(self) -> bool:
        """Return whether training went on after the last measurement."""
        last = self.measurements[-1]
        newest = merging.table(self.rows, None)[-1]
        if newest == last:
            return False
        # Lines that reach the launcher together have one time, so only their epochs or steps show their order.
        is_counted_later = _is_higher(newest.epoch, last.epoch) or _is_higher(newest.step, last.step)
        return is_counted_later or self.rows[-1].time != last.time

    def nearest_to(self, time: float) -> int:
        """Return the index of the measurement that is nearest in time, and of two as near the later one."""
        return min(reversed(range(len(self.times))), key=lambda at: abs(self.times[at] - time))


class Timeline:
    """Places a file's time among a task's rows of metrics."""

    def __init__(self, history: TaskRecords, source: MetricsSource | None) -> None:
        self._history = history
        self._segments = _cut_into_segments(source, len(history.attempts)) if source else []

    def on_node_clock(self, modified: float) -> float:
        """Convert a time of the file server's clock to that of the node, by which rows are timed."""
        started = self._history.attempt_at(modified).started
        return modified - started.file_time + started.time

    def segment_at(self, modified: float) -> MetricsSegment | None:
        """Return the rows of the run that wrote a file, since another attempt or fold has the same epochs."""
        if not self._segments:
            return None
        attempt = self._history.attempt_at(modified).number
        own = [one for one in self._segments if one.attempt in (None, attempt)]
        if len(own) < 2:
            return next(iter(own), None)
        if any(one.began is None for one in own):
            return None
        saved = self.on_node_clock(modified)
        return next((one for one in reversed(own) if (one.began or 0) <= saved), None)

    def row_near(self, modified: float) -> MetricsRow | None:
        """Find the measurement that a save came just before or after."""
        segment = self.segment_at(modified)
        if segment is None or len(segment.times) < 2:
            return None
        saved = self.on_node_clock(modified)
        nearest = segment.nearest_to(saved)
        gaps = [later - time for time, later in pairwise(segment.times)]
        # One long gap among short ones is of a launcher that was held up, so the usual gap counts too.
        median_gap = sorted(gaps)[(len(gaps) - 1) // 2]
        adjacent_gaps = gaps[max(0, nearest - 1) : nearest + 1]
        gap = min(median_gap, *adjacent_gaps)
        distance = abs(segment.times[nearest] - saved) + time_slack(modified)
        if gap > SHORTEST_GAP and distance < _NEAR * gap:
            return segment.measurements[nearest]
        return None

    def is_before_all_rows(self, modified: float) -> bool:
        """Return whether a file is clearly older than the first row of the run that wrote it."""
        segment = self.segment_at(modified)
        return bool(segment and segment.began and self.on_node_clock(modified) + SHORTEST_GAP < segment.began)


def _is_higher(count: int | None, other: int | None) -> bool:
    return count is not None and other is not None and count > other


def _drop_other_step_counts(series: list[list[MetricsRun]]) -> list[list[MetricsRun]]:
    """Leave out the series that count steps, where the validation's count epochs and call them steps."""
    held_out_steps: set[int] = set()
    for runs in series:
        if not any(merging.is_training(row) for run in runs for row in run.rows):
            held_out_steps |= _steps_in(runs)
    counts_epochs = held_out_steps and max(held_out_steps) <= len(held_out_steps)
    if not counts_epochs:
        return series
    return [runs for runs in series if max(_steps_in(runs), default=0) <= max(held_out_steps) + 1]


def _steps_in(runs: list[MetricsRun]) -> set[int]:
    return {row.step for run in runs for row in run.rows if row.step is not None}


def _cut_into_segments(source: MetricsSource, attempts: int) -> list[MetricsSegment]:
    found = defaultdict[tuple[int | None, int], list[MetricsRow]](list)
    for runs in _drop_other_step_counts(source.series):
        if attempts > 1 and any(run.attempt is None for run in runs):
            # A file does not say which attempt wrote a row.
            found[None, 0] += merging.surviving(runs)
            continue
        counts = defaultdict[int | None, int](int)
        for run in runs:
            for rows in merging.split_at_restarts(run):
                found[run.attempt, counts[run.attempt]] += rows
                counts[run.attempt] += 1
    return [MetricsSegment(attempt, rows) for (attempt, _), rows in found.items() if rows]
