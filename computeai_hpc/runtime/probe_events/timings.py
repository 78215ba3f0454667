"""The times that the probe takes of each training process. computeai_probe/stopwatch.py writes them."""

from typing import NamedTuple

import msgspec

from computeai_hpc.common import files
from computeai_hpc.storage.workspace.layout import AttemptFolder


class Pace(msgspec.Struct, frozen=True, kw_only=True):
    """The seconds of a rank's sampled steps. Its own work is a step less the waits for other ranks and for saves."""

    samples: int
    step: float  # This and `data` are medians.
    data: float
    own: tuple[float, float, float]  # These are the quartiles.
    first_batch: float | None = None  # This is the median wait for an epoch's first batch from a loader's workers.


class Lap(msgspec.Struct, frozen=True, kw_only=True):
    """A process's totals, from the end of its first step. One that never steps counts from its first batch."""

    time: float  # This is by the node's clock.
    seconds: float
    steps: int = 0
    fed_steps: int = 0  # A DataLoader gave a batch before each of these steps.
    shortest_step: float = 0.0
    data: float = 0.0
    saving: float = 0.0
    workers: int | None = None  # This is num_workers of the loader that was waited for longest.
    is_save: bool = False
    modified: float | None = None  # This is the time of what was saved, by the file server's clock.
    role: str = ""
    pace: Pace | None = None

    @property
    def working(self) -> float:
        """Return the seconds that did not go to saves."""
        return self.seconds - self.saving


class TimedProcess(NamedTuple):
    """The laps of one process, in their order."""

    rank: int
    host: str
    laps: list[Lap]

    @property
    def total(self) -> Lap:
        return self.laps[-1]

    @property
    def began(self) -> float:
        return self.total.time - self.total.seconds


_DECODER: "msgspec.json.Decoder[Lap]" = msgspec.json.Decoder(Lap)


def read_timelines(attempt: AttemptFolder) -> list[TimedProcess]:
    """Read the laps of each process of an attempt. A file is called RANK-HOST-PID.jsonl."""
    timelines = []
    for name in sorted(files.names_in(attempt.timings)):
        rank, _, rest = name.partition("-")
        laps = files.read_lines(attempt.timings / name, _DECODER)
        # The count starts again at the first step.
        laps = [lap for lap in laps if lap.steps] or laps
        if laps and rank.isdecimal():
            # A save in the background is written when it ends, with the totals of its beginning.
            laps.sort(key=lambda lap: lap.seconds)
            timelines.append(TimedProcess(int(rank), rest.rpartition("-")[0], laps))
    return timelines
