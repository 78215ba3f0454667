"""Sort what a scan has found into series: the saves of one model, or of models that are saved together."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby, islice, pairwise

from computeai_hpc.runtime.checkpoints import names
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint, CheckpointPart, read_part
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.checkpoints.scan import Found, ModelKey, Scan
from computeai_hpc.runtime.checkpoints.trackers import Tracker

_LONGEST_SAVE = 600  # Files that are more seconds apart are not of one save.
_MOST_PARTNERS = 12
_MOST_COMPARED = 12
_LARGEST_RING = 10

_NumberedParts = tuple[tuple[int, ...], list[CheckpointPart]]  # The numbers to order by, and the parts.


class Series:
    """Saves that are numbered in one way, highest first. A name with no number is a series of one."""

    def __init__(self, scan: Scan, models: list[ModelKey], trackers: list[Tracker]) -> None:
        self.search = scan.search
        self.models = models
        _, _, self.shape = scan.found[models[0]][0]
        self.is_dedicated = models[0].is_dedicated
        self._trackers = [tracker for tracker in trackers if any(tracker.folder == one.folder for one in models)]
        self._made: list[Checkpoint] = []
        self._entries = [(found, model) for model in models for found in scan.found[model]]
        self._rest = self._make_saves(self._entries)

    def __iter__(self) -> Iterator[Checkpoint]:
        return self.slice(0, None)

    def slice(self, start: int, stop: int | None) -> Iterator[Checkpoint]:
        """Make the saves as they are needed, since each costs a look at its files."""
        index = start
        while stop is None or index < stop:
            while index >= len(self._made):
                save = next(self._rest, None)
                if save is None:
                    return
                self._made.append(Checkpoint(self, len(self._made), *save))
            yield self._made[index]
            index += 1

    def since(self, time: float, most: int | None = None) -> Iterator[Checkpoint]:
        """Yield those of the first `most` saves that are newer than a time. None is kept, to spare memory."""
        for index, save in enumerate(islice(self._make_saves(self._entries), most)):
            checkpoint = Checkpoint(self, index, *save)
            if checkpoint.modified > time:
                yield checkpoint

    @property
    def head(self) -> Checkpoint | None:
        """Return the save with the highest number."""
        return next(iter(self), None)

    @property
    def modified(self) -> float:
        """Return the time of the head, or 0 if no file is left."""
        return self.head.modified if self.head else 0

    @cached_property
    def tracked(self) -> Checkpoint | None:
        """Return the save that the project's own tracker file names. One that is two saves behind is out of use."""
        if not self._trackers:
            return None
        for checkpoint in self.slice(0, 2):
            name = os.path.basename(checkpoint.path)
            if any(tracker.names(name, checkpoint.order) for tracker in self._trackers):
                return checkpoint
        return None

    @cached_property
    def tier(self) -> Tier:
        """Return the tier of its name, as corrected by what we were told and what the probe saw."""
        guessed = self.shape.tier
        if self.tracked or self.search.pattern:
            return Tier.SURE
        if guessed is Tier.BEST or names.is_best(os.path.basename(self.models[0].folder)):
            return max(guessed, Tier.BEST)
        holds = set[str]().union(*(save.holds for save in self.slice(0, 2)))
        if "weights" not in holds or self.shape.role == "ema":
            return guessed
        if self.shape.order or "optimizer" in holds:
            return Tier.SURE
        return min(guessed, Tier.PLAIN)

    def _make_saves(self, entries: list[tuple[Found, ModelKey]]) -> Iterator[_NumberedParts]:
        saves = self._group_by_number(entries)
        if not self.shape.is_bare or len({found[0] for found, _ in entries}) > _LARGEST_RING:
            yield from saves
            return
        few = list(saves)
        if self._is_ring(few):
            few.sort(key=lambda save: max(part.modified for part in save[1]), reverse=True)
            few = [((), parts) for _, parts in few]  # The number of a slot orders nothing.
        yield from few

    def _is_ring(self, saves: list[_NumberedParts]) -> bool:
        """Return whether the numbers are slots that the script uses in turn, since they fell within an attempt."""
        # Copying and `touch` shuffle the times too, so unseen saves must also be numbered as slots are, from 0 or 1.
        is_seen = all(parts[0].writes for _, parts in saves)
        if not is_seen and any(max(order) > len(saves) + 1 for order, _ in saves):
            return False
        times = []
        for order, (part, *_) in saves:
            times.append((part.modified, order))
            times += [(write.replaces[1] / 1e9, order) for write in part.writes if write.replaces]
        attempt_at = self.search.attempt_at
        return any(
            later_order < order and attempt_at(time) == attempt_at(later)
            for (time, order), (later, later_order) in pairwise(sorted(times))
        )

    def _group_by_number(self, entries: list[tuple[Found, ModelKey]]) -> Iterator[_NumberedParts]:
        highest_first = sorted(entries, key=lambda entry: entry[0][0], reverse=True)
        for order, group in groupby(highest_first, key=lambda entry: entry[0][0]):
            parts = filter(None, (read_part(self.search, model, found) for found, model in group))
            saves: list[dict[object, CheckpointPart]] = []
            # A number comes twice where a script has started over in another folder, or under another score.
            for part in sorted(parts, key=lambda part: part.modified, reverse=True):
                slot = (part.model.name, part.rank)
                save = next((save for save in saves if slot not in save), None)
                if save is None:
                    saves.append({slot: part})
                else:
                    save[slot] = part
            for save in saves:
                yield order, list(save.values())


def group_into_series(scan: Scan) -> list[Series]:
    """Return the series that a scan's files make up."""
    trackers = [Tracker(path) for path in scan.trackers if os.path.isfile(path)]
    alone = [Series(scan, [model], trackers) for model in scan.found]
    present = [one for one in alone if one.head]
    starts = [_join(scan, group, trackers) for group in _group_across_starts(present)]
    return [_join(scan, group, trackers) for group in _group_partners(starts)]


def _join(scan: Scan, group: list[Series], trackers: list[Tracker]) -> Series:
    if len(group) == 1:
        return group[0]
    return Series(scan, [model for series in group for model in series.models], trackers)


def _group_across_starts(every: list[Series]) -> Iterator[list[Series]]:
    """Group the folders, such as version_0 and version_1, in which each attempt saved the same model."""
    alike = defaultdict(list)
    for series in every:
        model = series.models[0]
        alike[names.lineage(model.folder), model.name].append(series)
    for group in alike.values():
        attempts = {series.search.attempt_at(series.modified) for series in group}
        # Several folders from one attempt are several runs.
        if len(attempts) == len(group) and group[0].shape.order:
            yield group
        else:
            yield from ([series] for series in group)


def _group_partners(every: list[Series]) -> list[list[Series]]:
    """Group the series whose files are written together, with the most prominent first."""
    groups: list[list[Series]] = []
    leaders: defaultdict[str, list[list[Series]]] = defaultdict(list)  # By the folder above their own.
    for series in sorted(every, key=lambda one: (one.shape.role != "model", one.tier, -one.modified)):
        parent = os.path.dirname(series.models[0].folder)
        near = leaders[parent]
        one_level_up = leaders[os.path.dirname(parent)]
        fitting = [group for group in near + one_level_up if _is_saved_with(series, group)]
        if fitting:
            min(fitting, key=lambda group: abs(group[0].modified - series.modified)).append(series)
            continue
        groups.append([series])
        if len(near) < _MOST_PARTNERS and series.tier <= Tier.PLAIN:
            near.append(groups[-1])
    return groups


def _is_saved_with(series: Series, group: list[Series]) -> bool:
    leader = group[0]
    shape = series.shape
    # The same name with other settings is another run of the same code.
    if any(shape.template == other.shape.template for other in group) or len(shape.order) != len(leader.shape.order):
        return False
    is_beside = series.models[0].folder in [model.folder for model in leader.models]
    if not shape.order:
        return is_beside and _is_optimizer_of(series, leader)
    if shape.role == "model" and (not is_beside or series.tier is not leader.tier):
        return False
    return _advance_together(list(leader.slice(0, _MOST_COMPARED)), list(series.slice(0, _MOST_COMPARED)))


def _is_optimizer_of(series: Series, leader: Series) -> bool:
    """Return whether a file with no number is an optimizer's or a scheduler's, and as recent as a model's."""
    is_optimizer = series.shape.role.startswith(("opt", "sched")) and not names.is_best(series.shape.template)
    return is_optimizer and abs(series.modified - leader.modified) < _LONGEST_SAVE


def _advance_together(ours: list[Checkpoint], theirs: list[Checkpoint]) -> bool:
    """Return whether two series reached each number together, rather than one after the other."""
    by_order = {save.order: save for save in theirs}
    pairs = [(save, by_order[save.order]) for save in ours if save.order in by_order]
    if not pairs or any(abs(one.modified - other.modified) > _LONGEST_SAVE for one, other in pairs):
        return False
    if len(pairs) == 1 and not _have_one_round(*pairs[0]):
        return False
    # A script that has started over has written low numbers last, in both series alike.
    visits = _count_visits(ours + theirs)
    together = sum(visits[one.order] == 1 for one, _ in pairs)
    return 2 * together > len(pairs)


def _count_visits(saves: list[Checkpoint]) -> Counter[tuple[int, ...]]:
    """Count how often the saves, taken by time, come to each number from another one."""
    by_time = sorted(saves, key=lambda save: save.modified)
    return Counter(order for order, _ in groupby(save.order for save in by_time))


def _have_one_round(one: Checkpoint, other: Checkpoint) -> bool:
    """Return whether two files may be of one save, as far as optimizer steps show."""
    ours = _steps_seen(one)
    theirs = _steps_seen(other)
    return not ours or not theirs or bool(ours & theirs)


def _steps_seen(save: Checkpoint) -> set[int]:
    return {write.round.name.steps for write in save.writes if write.round}
