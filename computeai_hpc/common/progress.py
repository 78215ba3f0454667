"""How far long work has come, for whoever started it."""

import time
from collections.abc import Callable

import msgspec

_EVERY = 0.2


class Progress(msgspec.Struct, frozen=True):
    doing: str
    done: int  # bytes
    total: int | None


Watcher = Callable[[Progress], None]


class ProgressMeter:
    def __init__(self, watcher: Watcher | None) -> None:
        self._watcher = watcher
        self.begin("")

    def begin(self, doing: str, total: int | None = None, position: Callable[[], int] | None = None) -> None:
        """`position` stands in for the bytes counted, where only an archive's packed size is known."""
        self._doing, self._total, self._position = doing, total, position
        self._done, self._due = 0, time.monotonic() + _EVERY

    def announce(self, doing: str) -> None:
        """Of work that cannot be measured."""
        if self._watcher:
            self._watcher(Progress(doing, 0, None))

    def advance(self, count: int) -> None:
        self._done += count
        if self._watcher and (now := time.monotonic()) >= self._due:
            self._due = now + _EVERY
            self._watcher(Progress(self._doing, self._position() if self._position else self._done, self._total))
