"""Stop an attempt's ranks early enough for them to save before the time limit."""

from collections.abc import Callable

from computeai_hpc.runtime.supervisor import clock
from computeai_hpc.runtime.supervisor.attempt import Attempt
from computeai_hpc.runtime.supervisor.timers import Timers
from computeai_hpc.storage.workspace.records import Cause

_ASK_AHEAD = 20  # Slurm is asked for the time left so much earlier, so that a slow answer costs no time to save.
_EXIT_TAKES = 10  # An export is given up so many seconds before the ranks are stopped.
_TIME_TO_REQUEUE = 2  # So many seconds are kept back from the time limit, to record the ending and to requeue.


class TimeLimit:
    """Follows the allocation's time limit and the job's --total-time, and acts on whichever comes first."""

    def __init__(
        self, attempt: Attempt, timers: Timers, stop: Callable[[Cause, float], None], hurry: Callable[[], None]
    ) -> None:
        """Take `stop`, which stops the ranks for a cause and kills them after so many seconds.

        `hurry` ends an export, so that a script which has finished in time is not stopped for it.
        """
        self._hurry = hurry
        self._attempt = attempt
        self._timers = timers
        self._stop = stop
        history = attempt.history
        self._used_before = sum(earlier.seconds for earlier in history.list_attempts(history.number))

    def check(self) -> None:
        """Ask how much time is left, and set a timer to ask again or to stop the ranks."""
        in_total = self._total_seconds_left()
        in_allocation = self._attempt.allocation.seconds_left()
        self._attempt.lifecycle.note_time_left(in_allocation, in_total)
        limits = [seconds for seconds in (in_allocation, in_total) if seconds is not None]
        if not limits:
            return
        save_seconds = self._attempt.plan.recovery.save_seconds
        until_kill = min(limits) - min(_TIME_TO_REQUEUE, save_seconds / 10)
        until_stop = until_kill - save_seconds
        if until_stop > _ASK_AHEAD + 1:
            self._timers.after(until_stop - _ASK_AHEAD, self.check)
        else:
            kill_at = clock.now() + until_kill
            self._timers.after(max(until_stop - _EXIT_TAKES, until_stop / 2), self._hurry)
            self._timers.after(until_stop, lambda: self._stop(Cause.TIME_LIMIT, max(kill_at - clock.now(), 0.1)))

    def _total_seconds_left(self) -> float | None:
        total = self._attempt.plan.recovery.total_seconds
        if total is None:
            return None
        return total - self._used_before - self._attempt.seconds
