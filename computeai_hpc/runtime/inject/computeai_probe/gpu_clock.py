"""Tell the time as the GPU sees it. The script runs ahead of its GPU, so the script's waits are not the GPU's.

Nothing here waits for the GPU, or starts CUDA.
"""

from __future__ import annotations

import os
import sys
from collections import deque
from typing import Any, NamedTuple

from .stopwatch import STOPWATCH

_QUICK_BATCH = 0.01  # Of batches that follow each other so quickly, only a sample is timed.
_STRIDE = 7  # It is prime, since waits recur with the number of a loader's workers.
_LONG_WAIT = 0.1
_MEMORY = 0.99
_MOST_PENDING = 200


class GpuClock:
    """Puts marks into the GPU's stream of work."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._device: Any = None

    def follow(self, optimizer: Any) -> None:
        """Use the GPU that holds this optimizer's weights, if one does."""
        weight = next((weight for group in optimizer.param_groups for weight in group["params"]), None)
        if weight is not None and weight.is_cuda:
            self._device = weight.device

    def is_in_use(self) -> bool:
        """Return whether the script works on a GPU."""
        if self._device is None:
            torch = sys.modules["torch"]
            if torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(torch.cuda.current_device()):
                self._device = torch.cuda.current_device()
        return self._device is not None

    def is_capturing(self) -> bool:
        """Return whether a graph is being captured, which a mark or a look at one would spoil."""
        return bool(sys.modules["torch"].cuda.is_current_stream_capturing())

    def mark(self) -> Any:
        """Return an event that the GPU reaches once it has done all that it has been given so far."""
        cuda = sys.modules["torch"].cuda
        event = cuda.Event(enable_timing=True)
        event.record(cuda.current_stream(self._device))
        return event


def seconds_between(first: Any, second: Any) -> float:
    """Return the time between two marks that have been reached."""
    return float(first.elapsed_time(second)) / 1000


class _Wait(NamedTuple):
    began: Any
    ended: Any
    seconds: float  # This is as the script saw it.
    workers: int
    is_before_steps: bool


class IdleGaps:
    """Counts how long the GPU stood idle while the script waited for a batch."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._pending: deque[_Wait] = deque()
        self._last_began = 0.0
        self._period = _QUICK_BATCH
        self._untimed = 0
        # These sums of the recent short waits give the idle share of those that are not timed.
        self._waited = 0.0
        self._idle = 0.0

    def begin(self, now: float) -> Any:
        """Return a mark if this wait is to be timed on the GPU."""
        self._period += (min(now - self._last_began, 1.0) - self._period) / 16
        self._last_began = now
        self._untimed += 1
        if (self._period < _QUICK_BATCH and self._untimed < _STRIDE) or GPU_CLOCK.is_capturing():
            return None
        self._untimed = 0
        self.collect()
        return GPU_CLOCK.mark() if len(self._pending) < _MOST_PENDING else None

    def end(self, mark: Any, waited: float, workers: int) -> None:
        """Count the wait now, or once the GPU has reached its end."""
        if mark is not None:
            self._pending.append(_Wait(mark, GPU_CLOCK.mark(), waited, workers, not STOPWATCH.steps))
        elif waited >= _LONG_WAIT or not self._waited:
            STOPWATCH.add_data(waited, workers)
        else:
            STOPWATCH.add_data(waited * self._idle / self._waited, workers)

    def collect(self) -> None:
        """Count the waits whose end the GPU has reached."""
        if not self._pending or GPU_CLOCK.is_capturing():
            return
        # The script may have changed streams between the two marks.
        while self._pending and self._pending[0].ended.query() and self._pending[0].began.query():
            wait = self._pending.popleft()
            if wait.is_before_steps and STOPWATCH.steps:
                continue
            idle = min(max(seconds_between(wait.began, wait.ended), 0.0), wait.seconds)
            STOPWATCH.add_data(idle, wait.workers)
            if wait.seconds < _LONG_WAIT:
                self._waited = _MEMORY * self._waited + wait.seconds
                self._idle = _MEMORY * self._idle + idle


GPU_CLOCK = GpuClock()
IDLE_GAPS = IdleGaps()
os.register_at_fork(after_in_child=IDLE_GAPS.forget)
os.register_at_fork(after_in_child=GPU_CLOCK.forget)
