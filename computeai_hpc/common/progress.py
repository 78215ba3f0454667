"""How far long work has come, for whoever started it."""

import time
from collections.abc import Callable

import msgspec

_SECONDS_BETWEEN_REPORTS = 0.2


class Progress(msgspec.Struct, frozen=True):
    doing: str
    done: int  # Both amounts are in bytes.
    total: int | None


Watcher = Callable[[Progress], None]


class ProgressMeter:
    """Counts bytes, and reports them to a watcher a few times a second."""

    def __init__(self, watcher: Watcher | None) -> None:
        self._watcher = watcher
        self.begin("")

    def begin(self, doing: str, total: int | None = None, position: Callable[[], int] | None = None) -> None:
        """Begin a stage of the work. `position` replaces the count where only an archive's packed size is known."""
        self._doing = doing
        self._total = total
        self._position = position
        self._done = 0
        self._next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS

    def announce(self, doing: str) -> None:
        """Report work that cannot be measured."""
        if self._watcher:
            self._watcher(Progress(doing, 0, None))

    def advance(self, count: int) -> None:
        """Count more bytes as done."""
        self._done += count
        if self._watcher is None:
            return
        now = time.monotonic()
        if now >= self._next_report:
            self._next_report = now + _SECONDS_BETWEEN_REPORTS
            done = self._position() if self._position else self._done
            self._watcher(Progress(self._doing, done, self._total))
