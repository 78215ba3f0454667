"""The metrics that go with a checkpoint: those of that very save, or none."""

import filecmp
import os
from contextlib import suppress

from computeai_hpc.common import log
from computeai_hpc.runtime.checkpoints import numbering
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.checkpoints.timeline import MetricsSegment, Timeline, time_slack
from computeai_hpc.runtime.metrics import merging, table
from computeai_hpc.runtime.metrics.merging import By
from computeai_hpc.runtime.metrics.rows import SHORTEST_GAP, MetricsRow
from computeai_hpc.runtime.metrics.sources import Sources
from computeai_hpc.runtime.probe_events.writes import Round
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Goal, Metrics
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Outcome


class Scores:
    """Matches a task's checkpoints with its rows of metrics."""

    def __init__(
        self, history: TaskRecords, logs: list[str], checkpoints: list[Checkpoint], has_completed: bool = False
    ) -> None:
        """Read the task's metrics. The supervisor passes `has_completed`, since it knows that before the record."""
        self._checkpoints = checkpoints
        told = history.plan.told_goal
        sources = Sources(history, logs)
        self.source = table.choose(sources, self._axis(), told.metric if told else None)
        self.notes = table.notes_on(sources, self.source)
        self.rows = table.read_source(history, self.source) if self.source else []
        self.names = self.source.names if self.source else set()
        self.goal = goals.choose_goal(self.names, told)
        self.job_goal = history.plan.goal  # This is what --goal has named, if anything.
        self._timeline = Timeline(history, self.source)
        has_completed |= history.ending is not None and history.ending.outcome is Outcome.DONE
        self._shift = self._find_shift(history.first_epochs_saved, has_completed)

    def _find_shift(self, first_epochs: set[int], has_completed: bool) -> int | None:
        """Return what to add to a file's epoch to get the logged one, or None if that is not known."""
        shift = numbering.by_times(self._checkpoints, self._timeline)
        if shift is not None:
            return shift
        saved = {one.epoch for one in self._checkpoints if one.epoch is not None} | first_epochs
        firsts = (one.modified for one in self._checkpoints if one.epoch == 0)
        has_saved_first = any(map(self._timeline.is_before_all_rows, firsts))
        return numbering.by_counts(saved, self.source.rows if self.source else [], has_completed, has_saved_first)

    def _axis(self) -> By | None:
        """Return what the newest numbered checkpoint counts."""
        newest = max((one for one in self._checkpoints if one.order), key=lambda one: one.modified, default=None)
        if newest is None:
            return None
        return "step" if newest.epoch is None else "epoch"

    def _place(self, checkpoint: Checkpoint) -> tuple[By, int] | None:
        """Return the epoch or the step under which a checkpoint's metrics were logged."""
        seen = self._place_in_fit(checkpoint)
        if seen:
            return seen
        if checkpoint.epoch is not None and checkpoint.completed_epoch == checkpoint.epoch:
            return "epoch", checkpoint.epoch + (self._shift or 0)
        if checkpoint.step is not None:
            return "step", checkpoint.step
        return None

    def _place_in_fit(self, checkpoint: Checkpoint) -> tuple[By, int] | None:
        """Return where a training loop stood at a save, if the metrics come from that same library."""
        save = next((write.save for write in checkpoint.writes if write.save.call), None)
        if not (save and save.library and self.source and self.source.label.startswith(save.library)):
            return None
        if save.library == "Keras":  # The probe counts its epochs.
            return "epoch", save.step
        return "step", save.step

    def find_row(self, checkpoint: Checkpoint) -> MetricsRow | None:
        """Return the row that was measured on a checkpoint's weights, or None if that is not known."""
        segment = self._timeline.segment_at(checkpoint.modified)
        if segment is None:
            return None
        place = self._place(checkpoint)
        if place:
            by, number = place
            if by == "epoch" and self._shift is None:
                return None
            return _without_final(segment.places[by].get(number))
        twin = self.find_twin(checkpoint.path, checkpoint)
        if twin:
            return self.find_row(twin)
        if checkpoint.order:
            return None
        if checkpoint.tier is Tier.PLAIN:
            return self.find_export_row(checkpoint.modified)
        return _without_final(self._row_of_unnumbered(segment, checkpoint))

    def metrics_for(self, checkpoint: Checkpoint) -> Metrics:
        """Return the metrics of a checkpoint, which are empty if they are not known."""
        row = self.find_row(checkpoint)
        return row.values if row else {}

    def find_twin(self, path: str, checkpoint: Checkpoint | None = None) -> Checkpoint | None:
        """Find a numbered save of the same weights: one with the same bytes, or made with no step in between."""
        rounds = _rounds_after_steps(checkpoint)
        for other in self._checkpoints:
            if other is checkpoint or not self._place(other):
                continue
            if _has_same_weights(path, other.path) or any(write.round in rounds for write in other.writes):
                return other
        return None

    def _row_of_unnumbered(self, segment: MetricsSegment, checkpoint: Checkpoint) -> MetricsRow | None:
        rows = segment.measurements
        if not segment.times:
            return None
        if checkpoint.tier is Tier.BEST:
            may_be_of_last_row = len(rows) == 1
        else:
            may_be_of_last_row = self._timeline.on_node_clock(checkpoint.modified) >= segment.times[-1]
        if may_be_of_last_row and not segment.has_trained_on:
            return rows[-1]
        return self._timeline.row_near(checkpoint.modified)

    def find_export_row(self, modified: float) -> MetricsRow | None:
        """Return the metrics of a model with a plain name, which was saved along the way or when training was over.

        At the end, a script may go back to its best weights first. So the last row counts only if it is the best too.
        """
        if not self.rows:
            return None
        segment = self._timeline.segment_at(modified)
        near = self._timeline.row_near(modified)
        if segment and near and (near is not segment.measurements[-1] or segment.has_trained_on):
            return _without_final(near)
        if self._is_from_before_the_end(modified):
            return None
        if not self._has_better_row_than_last():
            return self.rows[-1]
        last = table.MetricsTable(rows=self.rows).last
        return MetricsRow(values={name: value for name, value in last.values.items() if name.startswith(goals.FINAL)})

    def _has_better_row_than_last(self) -> bool:
        goal = self.goal
        if goal is None or not goals.is_held_out(goal.metric):
            return False
        return goal.rank(self.rows[-1].values) > goal.rank(self.best_row(goal).values)

    def _is_from_before_the_end(self, modified: float) -> bool:
        before = self.rows[-2].time if len(self.rows) > 1 else None
        return before is not None and self._timeline.on_node_clock(modified) + time_slack(modified) < before

    def likeliest_row(self, goal: Goal, modified: float, is_followed_by_step: bool) -> MetricsRow | None:
        """Guess the row of a save whose own is not known. This may rank a task, and is never shown with its model."""
        segment = self._timeline.segment_at(modified)
        if segment and segment.times:
            return segment.measurements[segment.nearest_to(self._timeline.on_node_clock(modified))]
        # A script that trains on, and leaves its one file as it is, saves only when it has improved.
        return self.best_row(goal) if is_followed_by_step else None

    def best_row(self, goal: Goal, checkpoint: Checkpoint | None = None) -> MetricsRow:
        """Return the best row of the whole task, or of the run that wrote a checkpoint."""
        segment = self._timeline.segment_at(checkpoint.modified) if checkpoint else None
        rows = merging.table(segment.rows, None) if segment else self.rows
        return min(rows, key=lambda row: goal.rank(row.values), default=MetricsRow())

    def is_loss_finite(self, checkpoint: Checkpoint, exactly: bool = False) -> bool | None:
        """Return whether the last loss at or before a checkpoint was finite, or None if there is none.

        With `exactly`, a loss from before the checkpoint does not count.
        """
        segment = self._timeline.segment_at(checkpoint.modified)
        place = self._place(checkpoint)
        if segment is None:
            return None
        if place is None:
            row = self.find_row(checkpoint)
            return _has_finite_loss(row) if row else None
        by, at = place
        for number, row in reversed(segment.places[by].items()):
            if exactly and number < at:
                return None
            is_finite = _has_finite_loss(row) if number <= at else None
            if is_finite is not None:
                return is_finite
        return None

    def was_diverged_at(self, modified: float) -> bool:
        """Return whether the loss ended as NaN, unless a file of this time is known to be from before that."""
        segment = self._timeline.segment_at(modified)
        rows = segment.rows if segment else self.rows
        with_loss = [row for row in rows if _has_finite_loss(row) is not None]
        if not with_loss or _has_finite_loss(with_loss[-1]):
            return False
        last_finite = next(filter(_has_finite_loss, reversed(with_loss)), MetricsRow())
        ended_at = with_loss[-1].time
        if not last_finite.time or not ended_at:
            return True
        # Lines that reach a busy launcher together get one time, which is too late for all but the last.
        if ended_at - last_finite.time <= SHORTEST_GAP:
            return True
        return self._timeline.on_node_clock(modified) >= last_finite.time


def _rounds_after_steps(checkpoint: Checkpoint | None) -> set[Round]:
    """Return the rounds of a checkpoint whose other files are known to have the same weights."""
    # A script may load its best weights before it exports a plain model, with no step in between.
    if checkpoint is None or checkpoint.tier is Tier.PLAIN:
        return set()
    return {write.round for write in checkpoint.writes if write.round and write.round.name.steps}


def _without_final(row: MetricsRow | None) -> MetricsRow | None:
    """Drop what was measured after the training, which may be of other weights."""
    if row is None:
        return None
    values = {name: value for name, value in row.values.items() if not name.startswith(goals.FINAL)}
    return MetricsRow(row.epoch, row.step, values)


def _has_finite_loss(row: MetricsRow) -> bool | None:
    """Return whether a row's losses are finite, or None if it has no loss."""
    losses = list(filter(goals.is_loss, row.values))
    if not losses:
        return None
    whole = list(filter(goals.is_whole_loss, losses))
    # An empty validation set gives NaN too, so the training's losses count where there are any.
    of_training = [name for name in losses if not goals.is_held_out(name)]
    return all(row.values[name] is not None for name in whole or of_training or losses)


def _largest_file(path: str) -> str:
    if not os.path.isdir(path):
        return path
    weights = [entry.path for entry in os.scandir(path) if entry.name.endswith((".safetensors", "model.bin"))]
    return max(weights, key=os.path.getsize, default=path)


def _has_same_weights(path: str, other: str) -> bool:
    with log.on_error(f"cannot compare {path} with {other}", OSError), suppress(FileNotFoundError):
        ours = _largest_file(path)
        theirs = _largest_file(other)
        return os.path.isfile(ours) and (os.path.samefile(ours, theirs) or filecmp.cmp(ours, theirs, shallow=False))
    return False
