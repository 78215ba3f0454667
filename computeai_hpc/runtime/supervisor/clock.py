"""The supervisor's clock, which stands still while Slurm has the job suspended.

A process is not always told that it was suspended, so a thread ticks, and a tick that comes very late is the sign.
"""

import threading
import time

_TICK = 0.5
_LONGEST_GAP = 2.5


class _Clock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read_at: float | None = None  # It is None until the thread ticks.
        self._suspended = 0.0

    def start(self) -> None:
        self._read_at = time.monotonic()
        threading.Thread(target=self._tick, daemon=True).start()

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK)
            self.now()

    def now(self) -> float:
        """Return the monotonic time, less the time for which the job has been suspended."""
        with self._lock:
            real = time.monotonic()
            if self._read_at is None:
                return real
            gap = real - self._read_at
            if gap > _LONGEST_GAP:
                self._suspended += gap - _TICK
            self._read_at = real
            return real - self._suspended


_CLOCK = _Clock()
start = _CLOCK.start
now = _CLOCK.now
