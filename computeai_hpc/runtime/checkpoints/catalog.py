"""Put a task's checkpoints in order, and find the one to resume from. Files are opened only as needed."""

import os
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import msgspec

from computeai_hpc.runtime.checkpoints import names, series
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.name_patterns import DIGITS, ESPNET_EPOCH, template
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
    """The rank of a series among the others. Lower is better."""

    is_last_resort: bool
    is_elsewhere: bool  # It is not in $CHECKPOINT_DIR or --checkpoint-dir.
    tier: Tier


class Catalog:
    """The series of checkpoints that a scan has found, the likeliest to be resumed from first."""

    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        found = series.group_into_series(scan)
        self._has_seen_weights = any(one.head and "weights" in one.head.holds for one in found)
        self.series = sorted(found, key=lambda one: (self.rank(one), -one.modified))

    def rank(self, one: Series) -> CheckpointOrder:
        tier = one.tier
        is_told = one.tracked or one.search.pattern
        if self._has_seen_weights and not is_told and _is_seen_without_weights(one):
            tier = max(tier, Tier.UNLIKELY)
        return CheckpointOrder(tier >= Tier.UNLIKELY, not one.is_dedicated, tier)

    def all(self) -> list[Checkpoint]:
        return [checkpoint for one in self.series for checkpoint in one]

    @cached_property
    def heads(self) -> list[Checkpoint]:
        """Return the newest save of each series that could be resumed from. None of them is checked."""
        return [one.head for one in self.series if one.head and one.tier is not Tier.COMPANION]

    def flawed(self) -> list[Checkpoint]:
        """Return the flawed saves that are newer than any whole one. A script's own search would trip over them."""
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
            checked = list(group)[:_MOST_CHECKED]
            heads = list(filter(None, map(_find_first_whole, checked)))
            if not heads:
                continue
            # Between series only time can tell. At the same instant, `last` is at least as new.
            heads.sort(key=lambda head: (head.modified, not head.order), reverse=True)
            if self._is_of_finished_stage(heads[0]):
                return CheckpointChoice()
            return _add_epoch(_prefer_full_state(heads), heads, needs_epoch)
        return CheckpointChoice()

    def _is_of_finished_stage(self, checkpoint: Checkpoint) -> bool:
        """Return whether this ends a fold or seed that is done, so that the next must not start from it."""
        stages = names.stages(checkpoint.path)
        if not stages:
            return False
        if _was_renamed_for_its_stage(checkpoint):
            return True
        for mark in self.scan.end_marks:
            numbers = set(map(int, DIGITS.findall(os.path.basename(mark)))) or names.stages(mark)
            with suppress(FileNotFoundError):
                if numbers and numbers <= stages and os.path.getmtime(mark) >= checkpoint.modified:
                    return True
        return False


def _is_seen_without_weights(one: Series) -> bool:
    """Return whether the probe saw a library save the newest files, with neither weights nor an optimizer in them."""
    writes = [write for save in one.slice(0, 2) for write in save.writes]
    return bool(writes) and all(write.save.library and not write.holds for write in writes)


def _was_renamed_for_its_stage(checkpoint: Checkpoint) -> bool:
    """Return whether the script has put a checkpoint away, as by renaming checkpoint.pt to model_fold1.pt."""
    source = checkpoint.writes[0].renamed_from if checkpoint.writes else None
    if not source or names.stages(source):
        return False
    return names.guess_file_shape(template(os.path.basename(source)), False) is not None


def _find_first_whole(one: Series) -> Checkpoint | None:
    """Return the whole save with the highest number, going no higher than the one that a tracker file names."""
    start = one.tracked.index if one.tracked else 0
    for checkpoint in one.slice(start, None):
        with suppress(FileNotFoundError):
            if checkpoint.flaw is None:
                return checkpoint
    return None


def _prefer_full_state(heads: list[Checkpoint]) -> Checkpoint:
    """Return the newest save, unless that is weights alone and the same run also saves all of its state."""
    newest = heads[0]
    if "optimizer" in newest.holds or newest is newest.series.tracked:
        return newest
    for other in heads[1:]:
        if "optimizer" in other.holds and not _is_earlier_stage(other, newest):
            return other
        if _is_espnet_state(other, newest):
            return other
    return newest


def _is_espnet_state(state: Checkpoint, weights: Checkpoint) -> bool:
    """Guess, for files that the probe did not see, that these are ESPnet's checkpoint.pth and its later 3epoch.pth."""
    if state.holds or not state.main.shape.template.startswith("checkpoint."):
        return False
    if not weights.main.shape.template.startswith(ESPNET_EPOCH):
        return False
    return bool(weights.earlier) and state.modified > weights.earlier[0].modified


def _is_earlier_stage(old: Checkpoint, new: Checkpoint) -> bool:
    """Return whether the series of `new` began from its start, after the last save of that of `old`."""
    if names.stages(old.path) != names.stages(new.path):
        return True
    saves = list(new.series.slice(new.index, new.index + 50))
    if len(saves) < 2 or saves[-1].modified < old.modified:
        return False
    return not old.order or saves[-1].order <= old.order


def _add_epoch(chosen: Checkpoint, heads: list[Checkpoint], needs_epoch: bool) -> CheckpointChoice:
    """Give a file such as last.pt the epoch of a numbered one, only if both are of one save."""
    point = chosen.point()
    numbered = next((head for head in heads if head.completed_epoch is not None), None)
    if point.epoch is not None or numbered is None or names.stages(numbered.path) != names.stages(chosen.path):
        return CheckpointChoice(point, chosen)
    if not chosen.order and _is_same_save(chosen, numbered):
        return CheckpointChoice(msgspec.structs.replace(point, epoch=numbered.completed_epoch), chosen)
    # Without its epoch, such a script would train all of its epochs again from these weights.
    if needs_epoch and not _is_earlier_stage(numbered, chosen):
        return CheckpointChoice(numbered.point(), numbered)
    return CheckpointChoice(point, chosen)


def _is_same_save(last: Checkpoint, numbered: Checkpoint) -> bool:
    """Return whether two files are of one save, by what the probe saw or else by their times."""
    if last.writes and numbered.writes:
        save_round = last.writes[0].round
        if save_round is None or save_round is not numbered.writes[0].round:
            return False
        # With no steps to go by, a round may span epochs. It does not if the one before had both files too.
        if save_round.name.steps or _shared_the_round_before(last, numbered):
            return True
    return _is_close_in_time(last, numbered)


def _shared_the_round_before(last: Checkpoint, numbered: Checkpoint) -> bool:
    replaced = last.writes[0].before
    if replaced is None or not numbered.earlier:
        return False
    earlier_writes = numbered.earlier[0].writes
    return bool(earlier_writes) and replaced.round is earlier_writes[0].round


def _is_close_in_time(last: Checkpoint, numbered: Checkpoint) -> bool:
    if not numbered.earlier:
        return False
    before = numbered.earlier[0]
    epochs_between = numbered.order[0] - before.order[0]
    if epochs_between <= 0:
        return False
    seconds_per_epoch = (numbered.modified - before.modified) / epochs_between
    return abs(last.modified - numbered.modified) <= _SAME_SAVE * seconds_per_epoch
