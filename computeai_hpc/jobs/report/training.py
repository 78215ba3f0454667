"""Sum up what the probe timed in one attempt, and find how much of it came after a checkpoint."""

from collections.abc import Iterable
from itertools import pairwise

from computeai_hpc.runtime.probe_events.timings import Lap, TimedProcess

_MOST_STEPS_OF_A_BATCH = 8  # With fewer batches than that, the DataLoader only serves validation.
_FILE_TIME_SLACK = 2.0  # Some file systems keep whole seconds.


class TimedTraining:
    """The training of one attempt. The first rank gives the timeline, since all ranks step together."""

    def __init__(self, timelines: list[TimedProcess]) -> None:
        self._timelines = timelines
        first_rank = min(timeline.rank for timeline in timelines)
        self._leading = _in_turn(timeline for timeline in timelines if timeline.rank == first_rank)
        totals = [timeline.total for timeline in self._leading]
        self.began = self._leading[0].began
        self.ended = totals[-1].time
        self.seconds = sum(total.seconds for total in totals)
        self.steps = sum(total.steps for total in totals)
        self.first_steps = sum(total.shortest_step for total in totals)  # No process times its first step.
        self.sees_data = all(total.fed_steps * _MOST_STEPS_OF_A_BATCH >= total.steps for total in totals)
        # Every rank waits for the one that takes longest over its saves or its batches.
        by_rank = self._list_totals_by_rank()
        self.saving = min(self.seconds, max(sum(total.saving for total in rank) for rank in by_rank))
        self.working = self.seconds - self.saving
        self.data = min(self.working, max(sum(total.data for total in rank) for rank in by_rank))
        self.workers = max((timeline.total for timeline in timelines), key=lambda total: total.data).workers

    def _list_totals_by_rank(self) -> list[list[Lap]]:
        ranks: dict[int, list[TimedProcess]] = {}
        for timeline in self._timelines:
            ranks.setdefault(timeline.rank, []).append(timeline)
        return [[timeline.total for timeline in _in_turn(timelines)] for timelines in ranks.values()]

    @property
    def last_save(self) -> float | None:
        """Return when the last save was made, by the node's clock."""
        return max((lap.time for timeline in self._timelines for lap in timeline.laps if lap.is_save), default=None)

    def find_save(self, modified: float) -> float | None:
        """Return when, by the node's clock, the first rank saved the checkpoint that has this file time."""
        matches = []
        for timeline in self._leading:
            for before, lap in pairwise(timeline.laps):
                # A folder's files are written at any time during its save.
                slack = lap.saving - before.saving + _FILE_TIME_SLACK
                if lap.modified is not None and abs(lap.modified - modified) <= slack:
                    matches.append((abs(lap.modified - modified), -lap.time))
        return -min(matches)[1] if matches else None

    def share_after(self, moment: float) -> float:
        """Return the share of the work that was done after this time of the node's clock."""
        whole = sum(timeline.total.working for timeline in self._leading)
        before = sum(_working_until(timeline.laps, moment) for timeline in self._leading)
        return min(max(1 - before / whole, 0.0), 1.0) if whole > 0 else 0.0


def _in_turn(timelines: Iterable[TimedProcess]) -> list[TimedProcess]:
    """Return the processes that ran one after another. Of those that ran side by side, the longest is taken."""
    chosen: list[TimedProcess] = []
    for timeline in sorted(timelines, key=lambda timeline: -timeline.total.seconds):
        if all(timeline.total.time <= other.began or other.total.time <= timeline.began for other in chosen):
            chosen.append(timeline)
    return sorted(chosen, key=lambda timeline: timeline.began)


def _working_until(laps: list[Lap], moment: float) -> float:
    if moment < laps[0].time:
        return 0.0
    for before, after in pairwise(laps):
        if before.time <= moment < after.time:
            part = (moment - before.time) / (after.time - before.time)
            return before.working + part * (after.working - before.working)
    return laps[-1].working
