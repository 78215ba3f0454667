"""Put a task's checkpoints in order, and find the one to resume from. Files are opened only as needed."""

import os
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import msgspec

from computeai_hpc.runtime.checkpoints import names, series
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.checkpoints.scan import Scan
from computeai_hpc.runtime.checkpoints.series import Series
from computeai_hpc.storage.workspace.records import ResumePoint

_MOST_CHECKED = 50  # Of this many series, the newest saves are checked before an attempt.
_SAME_SAVE = 0.25  # Two files that are less than this share of an epoch apart are of one save.


class CheckpointChoice(NamedTuple):
    point: ResumePoint | None = None
    chosen: Checkpoint | None = None


class CheckpointOrder(NamedTuple):
    """Lower is better."""

    is_last_resort: bool
    is_elsewhere: bool  # It is not in $CHECKPOINT_DIR or --checkpoint-dir.
    tier: Tier


class Catalog:
    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        found = series.group_into_series(scan)
        self._has_seen_weights = any(one.head and "weights" in one.head.holds for one in found)
        self.series = sorted(found, key=lambda one: (self.rank(one), -one.head.modified if one.head else 0))

    def rank(self, one: Series) -> CheckpointOrder:
        tier = one.tier
        writes = [write for save in one.slice(0, 2) for write in save.writes]
        is_seen_empty = bool(writes) and all(write.save.library and not write.holds for write in writes)
        if is_seen_empty and self._has_seen_weights and not one.tracked and not one.search.pattern:
            tier = max(tier, Tier.UNLIKELY)
        return CheckpointOrder(tier >= Tier.UNLIKELY, not one.is_dedicated, tier)

    def all(self) -> list[Checkpoint]:
        return [checkpoint for one in self.series for checkpoint in one]

    @cached_property
    def heads(self) -> list[Checkpoint]:
        """Return the newest save of each series that could be resumed from. None of them is checked."""
        return [one.head for one in self.series if one.head and one.tier is not Tier.COMPANION]

    def flawed(self) -> list[Checkpoint]:
        """Return those that a script's own search for the latest would trip over."""
        found = []
        for one in self.series[:_MOST_CHECKED]:
            with suppress(FileNotFoundError):
                for checkpoint in one:
                    if checkpoint.flaw is None:
                        break
                    found.append(checkpoint)
        return found

    def choose(self, needs_epoch: bool = False) -> CheckpointChoice:
        """Find the checkpoint to resume from. With `needs_epoch`, one whose epoch is known comes first."""
        usable = [one for one in self.series if one.tier is not Tier.COMPANION]
        for _, group in groupby(usable, key=self.rank):
            heads = list(filter(None, map(_first_whole, list(group)[:_MOST_CHECKED])))
            if not heads:
                continue
            # Between series only time can tell. At the same instant, `last` is at least as new.
            heads.sort(key=lambda head: (head.modified, not head.order), reverse=True)
            if self._is_of_finished_stage(heads[0]):
                return CheckpointChoice()
            return _with_epoch(_fullest(heads), heads, needs_epoch)
        return CheckpointChoice()

    def _is_of_finished_stage(self, checkpoint: Checkpoint) -> bool:
        """Say whether this ends a fold or seed that the script has put away, and that the next must not start from."""
        stages = names.stages(checkpoint.path)
        if not stages:
            return False
        source = checkpoint.writes[0].renamed_from if checkpoint.writes else None
        if (
            source
            and not names.stages(source)
            and names.guess_file_shape(names.template(os.path.basename(source)), False)
        ):
            return True
        for mark in self.scan.end_marks:
            numbers = set(map(int, names.DIGITS.findall(os.path.basename(mark)))) or names.stages(mark)
            with suppress(FileNotFoundError):
                if numbers and numbers <= stages and os.path.getmtime(mark) >= checkpoint.modified:
                    return True
        return False


def _first_whole(one: Series) -> Checkpoint | None:
    for checkpoint in one.slice(one.tracked.index if one.tracked else 0, None):
        with suppress(FileNotFoundError):
            if checkpoint.flaw is None:
                return checkpoint
    return None


def _fullest(heads: list[Checkpoint]) -> Checkpoint:
    """Return the newest save, unless that is weights alone and the same run also saves all of its state."""
    newest = heads[0]
    if "optimizer" in newest.holds or newest is newest.series.tracked:
        return newest
    for other in heads[1:]:
        if "optimizer" in other.holds and not _is_earlier_stage(other, newest):
            return other
        # ESPnet writes checkpoint.pth, and then the weights alone as 3epoch.pth.
        is_the_checkpoint = not other.holds and other.main.shape.template.startswith("checkpoint.")
        is_as_recent = bool(newest.earlier) and other.modified > newest.earlier[0].modified
        if is_the_checkpoint and is_as_recent and newest.main.shape.template.startswith("/epoch"):
            return other
    return newest


def _is_earlier_stage(old: Checkpoint, new: Checkpoint) -> bool:
    """Say whether the series of `new` began from its start, after the last save of that of `old`."""
    if names.stages(old.path) != names.stages(new.path):
        return True
    saves = list(new.series.slice(new.index, new.index + 50))
    if len(saves) < 2 or saves[-1].modified < old.modified:
        return False
    return not old.order or saves[-1].order <= old.order


def _with_epoch(chosen: Checkpoint, heads: list[Checkpoint], needs_epoch: bool) -> CheckpointChoice:
    """Give a file such as last.pt the epoch of a numbered one, only if both are of one save."""
    point = chosen.point()
    numbered = next((head for head in heads if head.order and head.completed_epoch is not None), None)
    if point.epoch is not None or numbered is None or names.stages(numbered.path) != names.stages(chosen.path):
        return CheckpointChoice(point, chosen)
    if not chosen.order and _is_same_save(chosen, numbered):
        return CheckpointChoice(msgspec.structs.replace(point, epoch=numbered.completed_epoch), chosen)
    # Without its epoch, such a script would train all of its epochs again from these weights.
    if needs_epoch and not _is_earlier_stage(numbered, chosen):
        return CheckpointChoice(numbered.point(), numbered)
    return CheckpointChoice(point, chosen)


def _is_same_save(last: Checkpoint, numbered: Checkpoint) -> bool:
    before = numbered.earlier[0] if numbered.earlier else None
    if last.writes and numbered.writes:
        ours, theirs = last.writes[0], numbered.writes[0]
        if ours.round is None or ours.round is not theirs.round:
            return False
        if ours.round.name.steps:
            return True
        # With no steps to go by, a round may span epochs. It does not if the one before had both files too.
        if before and before.writes and ours.before and ours.before.round is before.writes[0].round:
            return True
    if before is None or numbered.order[0] <= before.order[0]:
        return False
    epoch_takes = (numbered.modified - before.modified) / (numbered.order[0] - before.order[0])
    return abs(last.modified - numbered.modified) <= _SAME_SAVE * epoch_takes
