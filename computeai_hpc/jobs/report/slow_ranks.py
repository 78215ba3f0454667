"""Find the ranks that the others wait for. All ranks have the same step time, so their own work is compared."""

from collections import defaultdict
from statistics import median_low

import msgspec

from computeai_hpc.runtime.probe_events.timings import Pace, TimedProcess

_FEWEST_SAMPLES = 8
_LEAST_SHARE = 0.1
_LEAST_SECONDS = 0.001


class SlowRank(msgspec.Struct, frozen=True, kw_only=True):
    """A rank that takes longer than the others in most steps. The seconds are those of a median step."""

    rank: int
    host: str
    attempt: int
    step_seconds: float
    own_seconds: float  # This leaves out its waits for other ranks.
    usual_seconds: float  # This is the same for the other ranks.
    extra_data_seconds: float  # It waits so much longer for its batches than the others do.
    share: float  # The others wait for it for this share of a step.


def find_slow_ranks(timelines: list[TimedProcess], attempt: int) -> list[SlowRank] | None:
    """Return an attempt's slow ranks, slowest first, or None if no two ranks can be compared."""
    roles: defaultdict[str, dict[int, tuple[str, Pace]]] = defaultdict(dict)
    # If a rank ran several programs, the longest comes last and counts.
    for timeline in sorted(timelines, key=lambda timeline: timeline.total.seconds):
        pace = timeline.total.pace
        if pace and pace.samples >= _FEWEST_SAMPLES and pace.step > 0:
            roles[timeline.total.role][timeline.rank] = (timeline.host, pace)
    groups = [ranks for ranks in roles.values() if len(ranks) > 1]
    if not groups:
        return None
    slow = [rank for ranks in groups for rank in _compare(ranks, attempt)]
    return sorted(slow, key=lambda rank: -rank.share)


def _compare(ranks: dict[int, tuple[str, Pace]], attempt: int) -> list[SlowRank]:
    usual = _find_usual([pace for _, pace in ranks.values()])
    slow = []
    for rank, (host, pace) in ranks.items():
        extra_data = max(pace.data - usual.data, 0.0)
        by_chance = extra_data if _waits_by_chance(pace, usual) else 0.0
        at_best, own, _ = (seconds - by_chance for seconds in pace.own)
        extra = own - usual.own[1]
        if at_best > usual.own[2] and extra >= max(_LEAST_SHARE * pace.step, _LEAST_SECONDS):
            found = SlowRank(
                rank=rank,
                host=host,
                attempt=attempt,
                step_seconds=pace.step,
                own_seconds=own,
                usual_seconds=usual.own[1],
                extra_data_seconds=extra_data - by_chance,
                share=min(extra / pace.step, 1.0),
            )
            slow.append(found)
    return slow


def _find_usual(paces: list[Pace]) -> Pace:
    """Return the pace of a healthy rank. The lower median is that, even if half of the ranks are slow."""
    lower, middle, upper = map(median_low, zip(*(pace.own for pace in paces), strict=True))
    return Pace(
        samples=median_low(pace.samples for pace in paces),
        step=median_low(pace.step for pace in paces),
        data=median_low(pace.data for pace in paces),
        own=(lower, middle, upper),
        first_batch=median_low(pace.first_batch or 0.0 for pace in paces),
    )


def _waits_by_chance(pace: Pace, usual: Pace) -> bool:
    """Return whether a rank's workers are as quick as the others', however long it waits for them.

    Where all loaders are too slow, the one that has prefetched least does the waiting for all. An epoch's first batch
    shows a loader's own speed, since nothing is prefetched then.
    """
    if pace.first_batch is None:
        return False
    return pace.first_batch - (usual.first_batch or 0.0) < (pace.data - usual.data) / 2
