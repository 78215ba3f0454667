"""The metrics that go with a checkpoint: those of that very save, or none."""

import filecmp
import math
import os
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.metrics import merging, table
from computeai_hpc.runtime.metrics.merging import By
from computeai_hpc.runtime.metrics.rows import Row, Run
from computeai_hpc.runtime.metrics.sources import Source, Sources
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Goal, Metrics
from computeai_hpc.workspace.history import History

_NEAR = 0.1  # A save belongs to a row if it is within this share of the time to the next row.
_SHORTEST_GAP = 0.25  # The times of rows that are closer together than so many seconds tell nothing.
_MOST_COMPARED = 20
_COARSE_CLOCK = 1  # Lustre gives files whole seconds.


class _Stretch:
    """Rows that one attempt gave without going back in its count."""

    def __init__(self, attempt: int | None, rows: list[Row]) -> None:
        self.attempt = attempt
        self.rows = rows

    @cached_property
    def places(self) -> dict[By, dict[int, Row]]:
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
    def measurements(self) -> list[Row]:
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


class Scores:
    def __init__(
        self, history: History, logs: list[str], checkpoints: list[Checkpoint], is_running: bool = False
    ) -> None:
        self._history = history
        self._checkpoints = checkpoints
        rules = history.plan.checkpoints
        every = Sources(history, logs)
        self.source = table.choose(every, self._axis(), rules.keep_best)
        self.notes = table.notes_on(every, self.source)
        self.rows = table.of_source(history, self.source) if self.source else []
        self.names = self.source.names if self.source else set()
        self.goal = goals.goal_of(self.names, rules.goal)
        self._stretches = _stretches(self.source, len(history.attempts)) if self.source else []
        self._shift = self._shift_by_times()
        if self._shift is None:
            self._shift = self._shift_by_counts(is_running)

    def _axis(self) -> By | None:
        newest = max((one for one in self._checkpoints if one.order), key=lambda one: one.modified, default=None)
        if newest is None:
            return None
        return "step" if newest.epoch is None else "epoch"

    def _shift_by_times(self) -> int | None:
        """Return what turns a file's epoch into the logged one, since a script may print epoch + 1 and save epoch."""
        shifts = set()
        for checkpoint in sorted(self._checkpoints, key=lambda one: one.modified)[-_MOST_COMPARED:]:
            stretch = self._stretch_at(checkpoint.modified)
            row = self._row_near(stretch, checkpoint.modified) if stretch else None
            if row and row.epoch is not None and checkpoint.epoch is not None:
                shifts.add(row.epoch - checkpoint.epoch)
        return shifts.pop() if len(shifts) == 1 and shifts < {-1, 0, 1} else None

    def _shift_by_counts(self, is_running: bool) -> int | None:
        """Compare where the two counts begin and end. Return None if that does not settle it."""
        saved = {checkpoint.epoch for checkpoint in self._checkpoints if checkpoint.epoch is not None}
        saved |= self._history.first_epochs_saved
        # Many scripts evaluate their untrained model as epoch 0.
        rows = [row for row in (self.source.rows if self.source else []) if row.epoch is not None]
        logged = {row.epoch or 0 for row in list(filter(merging.is_training, rows)) or rows}
        if not saved or not logged:
            return 0
        if min(saved) == 0:
            # Others save their untrained model, and then end at the epoch that they printed last.
            return int(min(logged) == 1 and max(saved) < max(logged))
        if min(logged) != 0:
            return 0
        # A script that saves from its second epoch on looks the same, until its last epoch is one too high.
        if {1, 2} <= saved:
            return -1 if max(saved) >= max(logged) else 0
        is_periodic = len(saved) > 1 and math.gcd(*saved) > 1
        if max(saved) == max(logged) + 1 and not is_running:
            return -1
        return None if is_periodic or max(saved) > max(logged) else 0

    def _on_node_clock(self, modified: float) -> float:
        started = self._history.attempt_at(modified).started
        return modified - started.file_time + started.time

    def _stretch_at(self, modified: float) -> _Stretch | None:
        """Return the rows of the run that wrote a file, since another attempt or fold has the same epochs."""
        if not self._stretches:
            return None
        own = [one for one in self._stretches if one.attempt in (None, self._history.attempt_at(modified).number)]
        if len(own) < 2:
            return next(iter(own), None)
        if any(one.began is None for one in own):
            return None
        return next((one for one in reversed(own) if (one.began or 0) <= self._on_node_clock(modified)), None)

    def _place(self, checkpoint: Checkpoint) -> tuple[By, int] | None:
        in_fit = next((write.save for write in checkpoint.writes if write.save.call), None)
        if in_fit and self.source and self.source.label.startswith(in_fit.library or "\0"):
            return ("epoch" if in_fit.library == "Keras" else "step"), in_fit.step
        if checkpoint.epoch is not None and checkpoint.completed_epoch == checkpoint.epoch:
            return "epoch", checkpoint.epoch + (self._shift or 0)
        return None if checkpoint.step is None else ("step", checkpoint.step)

    def row_of(self, checkpoint: Checkpoint) -> Row | None:
        stretch, place = self._stretch_at(checkpoint.modified), self._place(checkpoint)
        if stretch is None or (self._shift is None and place and place[0] == "epoch"):
            return None
        if place:
            row = stretch.places[place[0]].get(place[1])
            return row and _without_final(row)
        if twin := self.twin_of(checkpoint.path, checkpoint):
            return self.row_of(twin)
        if checkpoint.order:
            return None
        if checkpoint.tier is Tier.PLAIN:
            return self.row_of_export(checkpoint.modified)
        row = self._row_of_unnumbered(stretch, checkpoint)
        return row and _without_final(row)

    def of(self, checkpoint: Checkpoint) -> Metrics:
        row = self.row_of(checkpoint)
        return row.values if row else {}

    def twin_of(self, path: str, checkpoint: Checkpoint | None = None) -> Checkpoint | None:
        """Find a numbered save of the same weights: one with the same bytes, or made with no step in between."""
        rounds = {write.round for write in (checkpoint.writes if checkpoint else ()) if write.round}
        rounds = {one for one in rounds if one.name.steps and not (checkpoint and checkpoint.tier is Tier.PLAIN)}
        for other in self._checkpoints:
            if other is checkpoint or not self._place(other):
                continue
            if _has_same_weights(path, other.path) or any(write.round in rounds for write in other.writes):
                return other
        return None

    def _row_of_unnumbered(self, stretch: _Stretch, checkpoint: Checkpoint) -> Row | None:
        rows = stretch.measurements
        if not stretch.times:
            return None
        is_best = checkpoint.tier is Tier.BEST
        is_after_all = self._on_node_clock(checkpoint.modified) >= stretch.times[-1]
        if not stretch.has_trained_on and (len(rows) == 1 if is_best else is_after_all):
            return rows[-1]
        return self._row_near(stretch, checkpoint.modified)

    def _row_near(self, stretch: _Stretch, modified: float) -> Row | None:
        """Find the measurement that a save with no number came just before or after."""
        times, saved = stretch.times, self._on_node_clock(modified)
        if len(times) < 2:
            return None
        nearest = stretch.nearest_to(saved)
        gaps = [later - time for time, later in pairwise(times)]
        # One long gap among short ones is of a launcher that was held up, so the usual gap counts too.
        gap = min(*gaps[max(0, nearest - 1) : nearest + 1], sorted(gaps)[(len(gaps) - 1) // 2])
        slack = _COARSE_CLOCK if modified.is_integer() else 0
        is_near = gap > _SHORTEST_GAP and abs(times[nearest] - saved) + slack < _NEAR * gap
        return stretch.measurements[nearest] if is_near else None

    def row_of_export(self, modified: float) -> Row | None:
        """Return the metrics of a model with a plain name, which was saved along the way or when training was over.

        At the end, a script may go back to its best weights first. So the last row counts only if it is the best too.
        """
        if not self.rows:
            return None
        stretch = self._stretch_at(modified)
        near = self._row_near(stretch, modified) if stretch else None
        if stretch and near and (near is not stretch.measurements[-1] or stretch.has_trained_on):
            return _without_final(near)
        if self._is_from_before_the_end(modified):
            return None
        last = table.Table(rows=self.rows).last
        held_out = self.goal if self.goal and goals.is_held_out(self.goal.metric) else None
        if held_out and held_out.rank(self.rows[-1].values) > held_out.rank(self.best_row(held_out).values):
            return Row(values={name: value for name, value in last.values.items() if name.startswith(goals.FINAL)})
        return self.rows[-1]

    def _is_from_before_the_end(self, modified: float) -> bool:
        before = self.rows[-2].time if len(self.rows) > 1 else None
        slack = _COARSE_CLOCK if modified.is_integer() else 0
        return before is not None and self._on_node_clock(modified) + slack < before

    def likeliest_row(self, goal: Goal, modified: float, is_followed_by_step: bool) -> Row | None:
        """Guess the row of a save whose own is not known. This may rank a task, and is never shown with its model."""
        stretch = self._stretch_at(modified)
        if stretch and stretch.times:
            return stretch.measurements[stretch.nearest_to(self._on_node_clock(modified))]
        # A script that trains on, and leaves its one file as it is, saves only when it has improved.
        return self.best_row(goal) if is_followed_by_step else None

    def best_row(self, goal: Goal, checkpoint: Checkpoint | None = None) -> Row:
        """Return the best row of the whole task, or of the run that wrote a checkpoint."""
        stretch = self._stretch_at(checkpoint.modified) if checkpoint else None
        rows = merging.table(stretch.rows, None) if stretch else self.rows
        return min(rows, key=lambda row: goal.rank(row.values), default=Row())

    def is_loss_finite(self, checkpoint: Checkpoint, exactly: bool = False) -> bool | None:
        """Judge the last loss that was logged at or before a checkpoint, or return None if there is none."""
        stretch, place = self._stretch_at(checkpoint.modified), self._place(checkpoint)
        if stretch is None:
            return None
        if place is None:
            row = self.row_of(checkpoint)
            return _is_finite(row) if row else None
        by, at = place
        for number, row in reversed(stretch.places[by].items()):
            if exactly and number < at:
                return None
            if number <= at and (is_finite := _is_finite(row)) is not None:
                return is_finite
        return None

    def was_diverged_at(self, modified: float) -> bool:
        """Say whether the loss ended as NaN, unless a file of this time is known to be from before that."""
        stretch = self._stretch_at(modified)
        rows = [row for row in (stretch.rows if stretch else self.rows) if _is_finite(row) is not None]
        if not rows or _is_finite(rows[-1]):
            return False
        last_finite = next((row for row in reversed(rows) if _is_finite(row)), None)
        if not (last_finite and last_finite.time and rows[-1].time):
            return True
        # Lines that reach a busy launcher together get one time, which is too late for all but the last.
        is_timed = rows[-1].time - last_finite.time > _SHORTEST_GAP
        return not (is_timed and self._on_node_clock(modified) < last_finite.time)


def _without_final(row: Row) -> Row:
    return Row(row.epoch, row.step, {name: x for name, x in row.values.items() if not name.startswith(goals.FINAL)})


def _is_finite(row: Row) -> bool | None:
    """Judge a row's losses. An empty validation set gives NaN too, so the training's count where there are any."""
    losses = list(filter(goals.is_loss, row.values))
    judged = list(filter(goals.is_whole_loss, losses)) or [x for x in losses if not goals.is_held_out(x)] or losses
    return all(row.values[name] is not None for name in judged) if judged else None


def _in_step(series: list[list[Run]]) -> list[list[Run]]:
    """Leave out the series that count steps, where the validation's count epochs and call them steps."""

    def last_step(runs: list[Run]) -> int:
        return max((row.step or 0 for run in runs for row in run.rows), default=0)

    held_out = [runs for runs in series if not any(merging.is_training(row) for run in runs for row in run.rows)]
    steps = {row.step for runs in held_out for run in runs for row in run.rows if row.step is not None}
    if not steps or max(steps) > len(steps):
        return series
    return [runs for runs in series if last_step(runs) <= max(steps) + 1]


def _stretches(source: Source, attempts: int) -> list[_Stretch]:
    found = defaultdict[tuple[int | None, int], list[Row]](list)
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
    return [_Stretch(attempt, rows) for (attempt, _), rows in found.items() if rows]


def _largest_file(path: str) -> str:
    if not os.path.isdir(path):
        return path
    weights = [entry.path for entry in os.scandir(path) if entry.name.endswith((".safetensors", "model.bin"))]
    return max(weights, key=os.path.getsize, default=path)


def _has_same_weights(path: str, other: str) -> bool:
    with suppress(OSError):
        ours, theirs = _largest_file(path), _largest_file(other)
        return os.path.isfile(ours) and (os.path.samefile(ours, theirs) or filecmp.cmp(ours, theirs, shallow=False))
    return False
