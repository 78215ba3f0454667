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


def slack_of(modified: float) -> float:
    """Return how much later a file may have been written than its time says. Lustre gives whole seconds."""
    return 1 if modified.is_integer() else 0


class Stretch:
    """Rows that one attempt gave without going back in its count."""

    def __init__(self, attempt: int | None, rows: list[MetricsRow]) -> None:
        self.attempt = attempt
        self.rows = rows

    @cached_property
    def places(self) -> dict[By, dict[int, MetricsRow]]:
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
        """Say whether training went on after the last measurement."""
        last = self.measurements[-1]
        return self.rows[-1].time != last.time and merging.table(self.rows, None)[-1] != last

    def nearest_to(self, time: float) -> int:
        return min(reversed(range(len(self.times))), key=lambda at: abs(self.times[at] - time))


class Timeline:
    def __init__(self, history: TaskRecords, source: MetricsSource | None) -> None:
        self._history = history
        self._stretches = _stretches(source, len(history.attempts)) if source else []

    def on_node_clock(self, modified: float) -> float:
        started = self._history.attempt_at(modified).started
        return modified - started.file_time + started.time

    def stretch_at(self, modified: float) -> Stretch | None:
        """Return the rows of the run that wrote a file, since another attempt or fold has the same epochs."""
        if not self._stretches:
            return None
        own = [one for one in self._stretches if one.attempt in (None, self._history.attempt_at(modified).number)]
        if len(own) < 2:
            return next(iter(own), None)
        if any(one.began is None for one in own):
            return None
        return next((one for one in reversed(own) if (one.began or 0) <= self.on_node_clock(modified)), None)

    def row_near(self, modified: float) -> MetricsRow | None:
        """Find the measurement that a save came just before or after."""
        stretch = self.stretch_at(modified)
        if stretch is None or len(stretch.times) < 2:
            return None
        saved = self.on_node_clock(modified)
        nearest = stretch.nearest_to(saved)
        gaps = [later - time for time, later in pairwise(stretch.times)]
        # One long gap among short ones is of a launcher that was held up, so the usual gap counts too.
        gap = min(*gaps[max(0, nearest - 1) : nearest + 1], sorted(gaps)[(len(gaps) - 1) // 2])
        is_near = gap > SHORTEST_GAP and abs(stretch.times[nearest] - saved) + slack_of(modified) < _NEAR * gap
        return stretch.measurements[nearest] if is_near else None

    def is_before_all_rows(self, modified: float) -> bool:
        stretch = self.stretch_at(modified)
        return bool(stretch and stretch.began and self.on_node_clock(modified) + SHORTEST_GAP < stretch.began)


def _in_step(series: list[list[MetricsRun]]) -> list[list[MetricsRun]]:
    """Leave out the series that count steps, where the validation's count epochs and call them steps."""

    def last_step(runs: list[MetricsRun]) -> int:
        return max((row.step or 0 for run in runs for row in run.rows), default=0)

    held_out = [runs for runs in series if not any(merging.is_training(row) for run in runs for row in run.rows)]
    steps = {row.step for runs in held_out for run in runs for row in run.rows if row.step is not None}
    if not steps or max(steps) > len(steps):
        return series
    return [runs for runs in series if last_step(runs) <= max(steps) + 1]


def _stretches(source: MetricsSource, attempts: int) -> list[Stretch]:
    found = defaultdict[tuple[int | None, int], list[MetricsRow]](list)
    for runs in _in_step(source.series):
        if attempts > 1 and any(run.attempt is None for run in runs):
            # A file does not say which attempt wrote a row.
            found[None, 0] += merging.surviving(runs)
            continue
        counts = defaultdict[int | None, int](int)
        for run in runs:
            for rows in merging.stretches(run):
                found[run.attempt, counts[run.attempt]] += rows
                counts[run.attempt] += 1
    return [Stretch(attempt, rows) for (attempt, _), rows in found.items() if rows]
