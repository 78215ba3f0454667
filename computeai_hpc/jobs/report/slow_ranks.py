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
    paces = [pace for _, pace in ranks.values()]
    # The lower median is that of a healthy rank, even if half of the ranks are slow.
    usual = median_low(pace.own[1] for pace in paces)
    usual_at_worst = median_low(pace.own[2] for pace in paces)
    usual_data = median_low(pace.data for pace in paces)
    slow = []
    for rank, (host, pace) in ranks.items():
        at_best, own, _ = pace.own
        if at_best > usual_at_worst and own - usual >= max(_LEAST_SHARE * pace.step, _LEAST_SECONDS):
            found = SlowRank(
                rank=rank,
                host=host,
                attempt=attempt,
                step_seconds=pace.step,
                own_seconds=own,
                usual_seconds=usual,
                extra_data_seconds=max(pace.data - usual_data, 0.0),
                share=min((own - usual) / pace.step, 1.0),
            )
            slow.append(found)
    return slow
