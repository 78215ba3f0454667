"""Add up where a training process's time goes, and write the totals down now and then.

runtime/probe_events/timings.py describes a lap's fields. Laps come at growing intervals, so that a process which is
killed loses a small share of its time, and one that runs for a week writes a few hundred lines.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from _thread import get_ident
from contextlib import suppress

from . import events

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# A lap follows after so many seconds, or after this share of the time so far. Other ranks only serve for comparison.
_FIRST_RANKS_INTERVAL = (0.1, 0.02)
_OTHER_RANKS_INTERVAL = (1.0, 0.1)


def _rank() -> int:
    """Return the rank in the script's process group. Ranks that the script spawns share their launcher's variables."""
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return events.rank()


def _modified(path: str) -> float | None:
    with suppress(OSError):
        return os.stat(path).st_mtime
    return None


class Stopwatch:
    """The totals of one process. Only the waits of the thread that trains are counted."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Leave the totals to the parent. This is called in a forked child."""
        self.thread = get_ident()
        self.is_fetching = False
        self.describe_pace: Callable[[], object] = lambda: None
        self._stepped: set[int] = set()  # These optimizers have had their turn in this step.
        self._start(None)

    def _start(self, now: float | None) -> None:
        self.steps = 0
        self.data = 0.0
        self.saving = 0.0
        self._began = now
        self._last = now or 0.0  # This is when the last step, batch or save ended.
        self._due = 0.0
        self._rank = 0 if now is None else _rank()
        self._fed_steps = 0
        self._is_fed = False
        self._stepped_at = self._last
        self._shortest_step: float | None = None
        self._data_by_workers: dict[int, float] = {}
        self._open_file: tuple[str, dict[str, Any]] | None = None

    def step(self, optimizer: object) -> bool:
        """Note an optimizer's step, and return whether it begins a new round of the script's optimizers."""
        now = time.monotonic()
        is_new = id(optimizer) in self._stepped or not self.steps
        if is_new:
            self._stepped.clear()
            self._count_step(now)
        self._stepped.add(id(optimizer))
        self._go_on(now)
        return is_new

    def _count_step(self, now: float) -> None:
        if not self.steps:
            was_fed = self._is_fed and self.thread == get_ident()
            self.thread = get_ident()
            self._start(now)
            self._is_fed = was_fed
        elif self._shortest_step is None or now - self._stepped_at < self._shortest_step:
            self._shortest_step = now - self._stepped_at
        self.steps += 1
        self._fed_steps += self._is_fed
        self._is_fed = False
        self._stepped_at = now

    def begin_with_batch(self, began: float) -> None:
        """Count from the first batch, in case no step is ever seen."""
        if self._began is None:
            self._start(began)

    def fetched(self, now: float) -> None:
        """Note that a loader has given a batch."""
        self._is_fed = True
        self._go_on(now)

    def add_data(self, seconds: float, workers: int) -> None:
        """Count a wait for a loader that has so many workers."""
        self.data += seconds
        self._data_by_workers[workers] = self._data_by_workers.get(workers, 0.0) + seconds

    def _go_on(self, now: float) -> None:
        if self._open_file:
            self._close_file()
        self._last = now
        if now >= self._due:
            self._write(self._lap(now))
            least, share = _OTHER_RANKS_INTERVAL if self._rank else _FIRST_RANKS_INTERVAL
            self._due = now + max(least, share * (now - (self._began or now)))

    def _lap(self, moment: float) -> dict[str, Any]:
        waits = dict(self._data_by_workers)
        return {
            "time": time.time() - (time.monotonic() - moment),
            "seconds": moment - (self._began or moment),
            "steps": self.steps,
            "fed_steps": self._fed_steps,
            "shortest_step": self._shortest_step or 0.0,
            "data": self.data,
            "saving": self.saving,
            "workers": max(waits, key=waits.__getitem__, default=None),
            "role": os.environ.get("COMPUTEAI_ROLE", ""),
            "pace": self.describe_pace(),
        }

    def _holds_up_training(self) -> bool:
        return get_ident() == self.thread and not self.is_fetching

    def begin_save(self) -> dict[str, Any] | None:
        """Return the totals to give to `end_save`, or None before the training has begun."""
        if self._began is None or self.is_fetching:
            return None
        return self._lap(time.monotonic())

    def end_save(self, begun: dict[str, Any] | None, path: str, failed: bool = False) -> None:
        """Count a save's time, unless it ran in the background. The lap shows how much work the save holds."""
        if begun is None or self._began is None or (self.steps and not begun["steps"]):
            return
        lap = begun
        if self._holds_up_training():
            self._open_file = None
            self._last = time.monotonic()
            # A save within this one has been counted already.
            self.saving = begun["saving"] + self._last - self._began - begun["seconds"]
            lap = self._lap(self._last)
        self._write({**lap, "is_save": not failed, "modified": _modified(path)})

    def open_file(self, path: str) -> None:
        """Note a save that the script writes itself. Its end is not seen, so the file's time will tell that."""
        if self._began is not None and self._holds_up_training():
            self._close_file()
            self._open_file = (path, self._lap(time.monotonic()))

    def _close_file(self) -> None:
        if self._open_file is None:
            return
        path, lap = self._open_file
        self._open_file = None
        modified = _modified(path)
        # The file server's clock may differ, but the save has ended by now.
        seconds = max(min(modified or 0.0, time.time()) - lap["time"], 0.0)
        self.saving += seconds
        for total in ("time", "seconds", "saving"):
            lap[total] += seconds
        self._last = (self._began or 0.0) + lap["seconds"]
        self._write({**lap, "is_save": True, "modified": modified})

    def stop(self) -> None:
        """Write the last lap."""
        if self._began is not None:
            self._close_file()
            self._write(self._lap(self._last))

    def _write(self, lap: dict[str, Any]) -> None:
        import json

        folder = os.path.join(os.path.dirname(events.FOLDER), "timings")
        path = f"{folder}/{self._rank}-{os.uname().nodename}-{os.getpid()}.jsonl"
        with suppress(OSError):  # Training goes on when the disk is full.
            if not self._due:
                with suppress(FileExistsError):
                    os.mkdir(folder)
            with open(path, "ab", buffering=0) as file:
                file.write(f"\n{json.dumps(lap)}".encode())


STOPWATCH = Stopwatch()
atexit.register(STOPWATCH.stop)
os.register_at_fork(after_in_child=STOPWATCH.forget)
