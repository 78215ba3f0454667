"""Flag an attempt's idle GPUs, and say when the site wants the attempt ended for them."""

import math
from collections.abc import Callable

from computeai_hpc.common.units import format_duration
from computeai_hpc.runtime.supervisor.idleness import Idleness
from computeai_hpc.spec.plan import IdleRules
from computeai_hpc.storage.workspace.records import IdleGpus

# Until a GPU has worked, the job may still be preparing its data or compiling, and so gets more time.
_TIMES_LONGER_AT_THE_START = 2


class GpuWatch:
    """Applies the site's rules to what `idleness` has found."""

    def __init__(
        self, rules: IdleRules, idleness: Idleness, record: Callable[[IdleGpus], None], warn: Callable[[str], None]
    ) -> None:
        """Take `warn`, which puts a line in the job's log."""
        self._rules = rules
        self._idleness = idleness
        self._record = record
        self._warn = warn
        self._recorded = IdleGpus()
        self._end_after: float | None = None  # The job has been warned that it is ended once it is idle for so long.
        self._all_idle_for = 0.0

    def check(self, now: float) -> bool:
        """Raise or clear the flag, and return whether the attempt must end. `now` counts from the attempt's start."""
        all_idle_for = self._idleness.count_seconds_all_idle(now)
        if all_idle_for < self._all_idle_for:
            self._end_after = None
        self._all_idle_for = all_idle_for
        if self._end_after is None:
            self._warn_if_due()
        self._flag(now)
        return self._end_after is not None and all_idle_for >= self._end_after

    def _warn_if_due(self) -> None:
        timeout = self._rules.end_seconds
        if timeout is None or self._all_idle_for < (self._rules.flag_seconds or timeout / 2):
            return
        allowed = timeout if self._idleness.has_worked else _TIMES_LONGER_AT_THE_START * timeout
        # Samples may be far apart for a short timeout, and the warning must still come well before the end.
        self._end_after = max(allowed, self._all_idle_for + timeout / 2)
        idle = format_duration(self._all_idle_for)
        left = format_duration(self._end_after - self._all_idle_for)
        self._warn(f"no GPU of this job has worked for {idle}. Unless one does, the job is ended in about {left}.")

    def _flag(self, now: float) -> None:
        threshold = self._rules.flag_seconds or math.inf
        idle = [seconds for seconds in self._idleness.list_idle_seconds(now) if seconds >= threshold]
        is_to_end = self._end_after is not None
        if len(idle) == self._recorded.count and is_to_end == (self._recorded.ends_at is not None):
            return
        ends_at = None
        if self._end_after is not None:
            ends_at = round(now + self._end_after - self._all_idle_for, 1)
        self._recorded = IdleGpus()
        if idle:
            since = round(now - min(idle), 1)
            self._recorded = IdleGpus(count=len(idle), of=self._idleness.asked, since=since, ends_at=ends_at)
        self._record(self._recorded)
