"""The metrics that go with a checkpoint: those of that very save, or none."""

import filecmp
import os
from contextlib import suppress

from computeai_hpc.runtime.checkpoints import numbering
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.checkpoints.timeline import Stretch, Timeline, slack_of
from computeai_hpc.runtime.metrics import merging, table
from computeai_hpc.runtime.metrics.merging import By
from computeai_hpc.runtime.metrics.rows import SHORTEST_GAP, MetricsRow
from computeai_hpc.runtime.metrics.sources import Sources
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Goal, Metrics
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Outcome


class Scores:
    def __init__(
        self, history: TaskRecords, logs: list[str], checkpoints: list[Checkpoint], has_completed: bool = False
    ) -> None:
        """`has_completed` is for the supervisor, which knows that before it is recorded."""
        self._checkpoints = checkpoints
        rules = history.plan.checkpoints
        every = Sources(history, logs)
        self.source = table.choose(every, self._axis(), rules.keep_best)
        self.notes = table.notes_on(every, self.source)
        self.rows = table.read_source(history, self.source) if self.source else []
        self.names = self.source.names if self.source else set()
        self.goal = goals.goal_of(self.names, rules.goal)
        self._timeline = Timeline(history, self.source)
        has_completed |= history.ending is not None and history.ending.outcome is Outcome.DONE
        self._shift = self._find_shift(history.first_epochs_saved, has_completed)

    def _find_shift(self, first_epochs: set[int], has_completed: bool) -> int | None:
        shift = numbering.by_times(self._checkpoints, self._timeline)
        if shift is not None:
            return shift
        saved = {one.epoch for one in self._checkpoints if one.epoch is not None} | first_epochs
        firsts = (one.modified for one in self._checkpoints if one.epoch == 0)
        has_saved_first = any(map(self._timeline.is_before_all_rows, firsts))
        return numbering.by_counts(saved, self.source.rows if self.source else [], has_completed, has_saved_first)

    def _axis(self) -> By | None:
        newest = max((one for one in self._checkpoints if one.order), key=lambda one: one.modified, default=None)
        if newest is None:
            return None
        return "step" if newest.epoch is None else "epoch"

    def _place(self, checkpoint: Checkpoint) -> tuple[By, int] | None:
        in_fit = next((write.save for write in checkpoint.writes if write.save.call), None)
        if in_fit and self.source and self.source.label.startswith(in_fit.library or "\0"):
            return ("epoch" if in_fit.library == "Keras" else "step"), in_fit.step
        if checkpoint.epoch is not None and checkpoint.completed_epoch == checkpoint.epoch:
            return "epoch", checkpoint.epoch + (self._shift or 0)
        return None if checkpoint.step is None else ("step", checkpoint.step)

    def row_of(self, checkpoint: Checkpoint) -> MetricsRow | None:
        stretch, place = self._timeline.stretch_at(checkpoint.modified), self._place(checkpoint)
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

    def _row_of_unnumbered(self, stretch: Stretch, checkpoint: Checkpoint) -> MetricsRow | None:
        rows = stretch.measurements
        if not stretch.times:
            return None
        is_best = checkpoint.tier is Tier.BEST
        is_after_all = self._timeline.on_node_clock(checkpoint.modified) >= stretch.times[-1]
        if not stretch.has_trained_on and (len(rows) == 1 if is_best else is_after_all):
            return rows[-1]
        return self._timeline.row_near(checkpoint.modified)

    def row_of_export(self, modified: float) -> MetricsRow | None:
        """Return the metrics of a model with a plain name, which was saved along the way or when training was over.

        At the end, a script may go back to its best weights first. So the last row counts only if it is the best too.
        """
        if not self.rows:
            return None
        stretch = self._timeline.stretch_at(modified)
        near = self._timeline.row_near(modified)
        if stretch and near and (near is not stretch.measurements[-1] or stretch.has_trained_on):
            return _without_final(near)
        if self._is_from_before_the_end(modified):
            return None
        last = table.MetricsTable(rows=self.rows).last
        held_out = self.goal if self.goal and goals.is_held_out(self.goal.metric) else None
        if held_out and held_out.rank(self.rows[-1].values) > held_out.rank(self.best_row(held_out).values):
            return MetricsRow(
                values={name: value for name, value in last.values.items() if name.startswith(goals.FINAL)}
            )
        return self.rows[-1]

    def _is_from_before_the_end(self, modified: float) -> bool:
        before = self.rows[-2].time if len(self.rows) > 1 else None
        return before is not None and self._timeline.on_node_clock(modified) + slack_of(modified) < before

    def likeliest_row(self, goal: Goal, modified: float, is_followed_by_step: bool) -> MetricsRow | None:
        """Guess the row of a save whose own is not known. This may rank a task, and is never shown with its model."""
        stretch = self._timeline.stretch_at(modified)
        if stretch and stretch.times:
            return stretch.measurements[stretch.nearest_to(self._timeline.on_node_clock(modified))]
        # A script that trains on, and leaves its one file as it is, saves only when it has improved.
        return self.best_row(goal) if is_followed_by_step else None

    def best_row(self, goal: Goal, checkpoint: Checkpoint | None = None) -> MetricsRow:
        """Return the best row of the whole task, or of the run that wrote a checkpoint."""
        stretch = self._timeline.stretch_at(checkpoint.modified) if checkpoint else None
        rows = merging.table(stretch.rows, None) if stretch else self.rows
        return min(rows, key=lambda row: goal.rank(row.values), default=MetricsRow())

    def is_loss_finite(self, checkpoint: Checkpoint, exactly: bool = False) -> bool | None:
        """Judge the last loss that was logged at or before a checkpoint, or return None if there is none."""
        stretch, place = self._timeline.stretch_at(checkpoint.modified), self._place(checkpoint)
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
        stretch = self._timeline.stretch_at(modified)
        rows = [row for row in (stretch.rows if stretch else self.rows) if _is_finite(row) is not None]
        if not rows or _is_finite(rows[-1]):
            return False
        last_finite = next((row for row in reversed(rows) if _is_finite(row)), None)
        if not (last_finite and last_finite.time and rows[-1].time):
            return True
        # Lines that reach a busy launcher together get one time, which is too late for all but the last.
        is_timed = rows[-1].time - last_finite.time > SHORTEST_GAP
        return not (is_timed and self._timeline.on_node_clock(modified) < last_finite.time)


def _without_final(row: MetricsRow) -> MetricsRow:
    return MetricsRow(
        row.epoch, row.step, {name: x for name, x in row.values.items() if not name.startswith(goals.FINAL)}
    )


def _is_finite(row: MetricsRow) -> bool | None:
    """Judge a row's losses. An empty validation set gives NaN too, so the training's count where there are any."""
    losses = list(filter(goals.is_loss, row.values))
    judged = list(filter(goals.is_whole_loss, losses)) or [x for x in losses if not goals.is_held_out(x)] or losses
    return all(row.values[name] is not None for name in judged) if judged else None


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
