"""Learn a job's rhythm, and notice when it has been silent for much longer."""

from collections.abc import Callable

from computeai_hpc.runtime.checkpoints.monitor import CheckpointMonitor
from computeai_hpc.runtime.supervisor import clock, stacks
from computeai_hpc.storage.workspace.layout import AttemptFolder
from computeai_hpc.storage.workspace.records import Silent

_TIMES_ITS_LONGEST_PAUSE = 5
_SHORTEST = 60
_SHORTEST_AT_THE_START = 600  # Loading data and compiling take long, and show no rhythm.
_SIGNS_OF_A_RHYTHM = 10
_LOOK_AT_LEAST_EVERY = 1800
_CHECK_EVERY = 5
_COINCIDENCE = 60


class Silence:
    """A job that is silent may still be training, so the ranks are looked at twice, and their steps are compared."""

    def __init__(
        self,
        attempt: AttemptFolder,
        monitor: CheckpointMonitor,
        began: float,
        record: Callable[[Silent], None],
        order_look: Callable[[int], None],
    ) -> None:
        self.recorded = Silent()
        self._attempt = attempt
        self._monitor = monitor
        self._began = began
        self._record = record
        self._order_look = order_look
        self._alive_at = clock.now()
        self._signs = 0
        self._longest_pause = 0.0
        self._files: object = None
        self._memory_kills: dict[str, float] = {}
        self._looks = 0
        self._is_looking = False
        self._looked_after = 0.0  # The job had been silent for so long at the last look.
        self._work: int | None = None

    @property
    def _seconds(self) -> float:
        return clock.now() - self._alive_at

    @property
    def _threshold(self) -> float:
        has_rhythm = self._signs >= _SIGNS_OF_A_RHYTHM or self._monitor.has_begun_training()
        shortest = _SHORTEST if has_rhythm else _SHORTEST_AT_THE_START
        return max(shortest, _TIMES_ITS_LONGEST_PAUSE * self._longest_pause)

    def note_life(self) -> None:
        if self._signs:
            self._longest_pause = max(self._longest_pause, self._seconds)
        self._signs += 1
        self._alive_at = clock.now()
        self._files = None
        self._looked_after = 0
        self._is_looking = False
        self._work = None
        self._set(Silent())

    def note_memory_kill(self, node: str) -> None:
        # The kernel counts kills for the whole node, so only one that comes as the job falls silent is the job's.
        if self._seconds < max(_COINCIDENCE, 2 * self._longest_pause):
            self._memory_kills[node] = clock.now()

    def check(self) -> float:
        """Do what is due, and return the seconds until the next check."""
        if self._is_looking:
            self._compare_work()
        if self._seconds < 2 * _CHECK_EVERY:
            return _CHECK_EVERY
        self._look_at_files()
        until_look = self._next_look() - self._seconds
        if until_look > 0:
            return min(until_look + 0.1, max(_CHECK_EVERY, self._seconds / 4), _SHORTEST)
        self.look()
        return stacks.ANSWER_TAKES

    def _look_at_files(self) -> None:
        now = self._monitor.state_of_files()
        if self._files is not None and now != self._files:
            self.note_life()
        self._files = now

    def _next_look(self) -> float:
        if not self._looked_after:
            return self._threshold / 2
        return self._looked_after + min(self._looked_after, _LOOK_AT_LEAST_EVERY)

    def look(self) -> None:
        self._looks += 1
        self._is_looking = True
        self._looked_after = self._seconds
        self._order_look(self._looks)

    def _compare_work(self) -> None:
        self._is_looking = False
        work = stacks.work_done(self._attempt, self._looks)
        if work != self._work:
            self._set(Silent())
        elif self._seconds >= self._threshold and not self.recorded.look:
            self.declare()
        self._work = work

    def declare(self) -> None:
        """Record that the job is silent, and that the last look shows where its ranks stand."""
        kills = [node for node, when in self._memory_kills.items() if when > self._alive_at - _COINCIDENCE]
        self._set(
            Silent(
                look=self._looks,
                since=round(self._alive_at - self._began, 1),
                longest_pause=round(self._longest_pause, 1),
                memory_kill_on=kills[0] if kills else None,
            )
        )

    def _set(self, silent: Silent) -> None:
        if silent != self.recorded:
            self.recorded = silent
            self._record(silent)
