"""Learn a job's rhythm, and notice when it has been silent for much longer."""

from collections.abc import Callable

from computeai_hpc.runtime.checkpoints.monitor import CheckpointMonitor
from computeai_hpc.runtime.supervisor import clock, stacks
from computeai_hpc.storage.workspace.layout import AttemptFolder
from computeai_hpc.storage.workspace.records import Silent

_TIMES_ITS_LONGEST_PAUSE = 5
_SHORTEST = 60  # No shorter silence is reported.
_SHORTEST_AT_THE_START = 600  # Loading data and compiling take long, and show no rhythm.
_SIGNS_OF_A_RHYTHM = 10
_LOOK_AT_LEAST_EVERY = 1800
_CHECK_EVERY = 5
_COINCIDENCE = 60  # A kill for memory within so many seconds of the last sign of life is taken to be the cause.


class Silence:
    """A job that is silent may still be training, so the ranks are looked at twice, and their steps are compared."""

    def __init__(
        self,
        attempt: AttemptFolder,
        checkpoints: CheckpointMonitor,
        began: float,
        record: Callable[[Silent], None],
        order_look: Callable[[int], None],
    ) -> None:
        self.recorded = Silent()
        self._attempt = attempt
        self._checkpoints = checkpoints
        self._began = began
        self._record = record
        self._order_look = order_look
        self._alive_at = clock.now()
        self._signs_of_life = 0
        self._longest_pause = 0.0
        self._file_state: object = None
        self._memory_kills: dict[str, float] = {}  # Each node has the time of its last kill.
        self._looks = 0
        self._is_looking = False
        self._silence_at_last_look = 0.0
        self._work: int | None = None  # The ranks had done so much at the last look.

    @property
    def _seconds_silent(self) -> float:
        return clock.now() - self._alive_at

    @property
    def _threshold(self) -> float:
        """Return how many seconds of silence are too many for this job."""
        has_rhythm = self._signs_of_life >= _SIGNS_OF_A_RHYTHM or self._checkpoints.has_begun_training()
        shortest = _SHORTEST if has_rhythm else _SHORTEST_AT_THE_START
        return max(shortest, _TIMES_ITS_LONGEST_PAUSE * self._longest_pause)

    def note_life(self) -> None:
        """Note that the ranks have printed or saved, which ends a silence."""
        if self._signs_of_life:
            self._longest_pause = max(self._longest_pause, self._seconds_silent)
        self._signs_of_life += 1
        self._alive_at = clock.now()
        self._file_state = None
        self._silence_at_last_look = 0
        self._is_looking = False
        self._work = None
        self._record_if_changed(Silent())

    def note_memory_kill(self, node: str) -> None:
        # The kernel counts kills for the whole node, so only one that comes as the job falls silent is the job's.
        if self._seconds_silent < max(_COINCIDENCE, 2 * self._longest_pause):
            self._memory_kills[node] = clock.now()

    def check(self) -> float:
        """Do what is due, and return the seconds until the next check."""
        if self._is_looking:
            self._compare_work()
        if self._seconds_silent < 2 * _CHECK_EVERY:
            return _CHECK_EVERY
        self._look_at_files()
        until_look = self._silence_at_next_look() - self._seconds_silent
        if until_look > 0:
            return min(until_look + 0.1, max(_CHECK_EVERY, self._seconds_silent / 4), _SHORTEST)
        self.ask_for_stacks()
        return stacks.ANSWER_TAKES

    def _look_at_files(self) -> None:
        now = self._checkpoints.state_of_files()
        if self._file_state is not None and now != self._file_state:
            self.note_life()
        self._file_state = now

    def _silence_at_next_look(self) -> float:
        if not self._silence_at_last_look:
            return self._threshold / 2
        return self._silence_at_last_look + min(self._silence_at_last_look, _LOOK_AT_LEAST_EVERY)

    def ask_for_stacks(self) -> None:
        """Have the ranks write their stacks and their counts of steps. Each such request is called a look."""
        self._looks += 1
        self._is_looking = True
        self._silence_at_last_look = self._seconds_silent
        self._order_look(self._looks)

    def _compare_work(self) -> None:
        """Record a silence if the ranks have done no work between the last two looks."""
        self._is_looking = False
        work = stacks.count_work(self._attempt, self._looks)
        if work != self._work:
            self._record_if_changed(Silent())
        elif self._seconds_silent >= self._threshold and not self.recorded.look:
            self.record_silence()
        self._work = work

    def record_silence(self) -> None:
        """Record that the job is silent, and that the last look shows where its ranks stand."""
        kills = [node for node, when in self._memory_kills.items() if when > self._alive_at - _COINCIDENCE]
        self._record_if_changed(
            Silent(
                look=self._looks,
                since=round(self._alive_at - self._began, 1),
                longest_pause=round(self._longest_pause, 1),
                memory_kill_on=kills[0] if kills else None,
            )
        )

    def _record_if_changed(self, silent: Silent) -> None:
        if silent != self.recorded:
            self.recorded = silent
            self._record(silent)
