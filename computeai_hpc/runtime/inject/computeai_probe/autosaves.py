"""The saves that the probe makes of a training loop, within a budget of time and room."""

from __future__ import annotations

import os
import pickle
import shutil
import time
from typing import Any, Callable

from . import events, previous, randomness
from .ranks import Ranks
from .rounds import ROUNDS
from .stopwatch import STOPWATCH

_SHARE_OF_TIME = 0.02
_ROOM = 1.5  # The script's own saves need room too.
_ASSUMED_SPEED = 100 * 2**20  # This many bytes a second are assumed until a save has been timed.
_ASSUMED_OVERHEAD = 0.03


class _SaveBudget:
    """All of a process's calls of `fit` share one budget."""

    began = time.monotonic()
    spent = 0.0


def notes_path(checkpoint: str, rank: int) -> str:
    """Return the file in which a rank keeps what the library's checkpoint lacks, such as its random state."""
    return f"{os.path.dirname(checkpoint)}/rank-{rank}.pkl"


def write_notes(path: str, notes: dict[str, Any]) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        pickle.dump(notes, file)


def read_notes(path: str) -> dict[str, Any]:
    """Return what a rank saved beside a checkpoint. There is nothing if the job had fewer ranks then."""
    if not os.path.exists(path):
        return {}
    with open(path, "rb") as file:
        notes: dict[str, Any] = pickle.load(file)
    return notes


class Autosaves:
    """The saves of one call of `fit`, of which only the newest is kept."""

    def __init__(self, call: str, library: str, ranks: Ranks, estimate_size: Callable[[], int]) -> None:
        self.folder = f"{events.orders()['task']}/autosaves/{call}"
        self._call = call
        self._library = library
        self._ranks = ranks
        self._estimate_size = estimate_size
        self._count = 0
        self._seconds: float | None = None
        self._size: int | None = None

    def seconds_until_affordable(self) -> float:
        """Return how long the run must go on before another save stays within its share of the time."""
        seconds = self._seconds or _ASSUMED_OVERHEAD + self._estimate_size() / _ASSUMED_SPEED
        return (_SaveBudget.spent + seconds) / _SHARE_OF_TIME - (time.monotonic() - _SaveBudget.began)

    def save(self, name: str, step: int, write: Callable[[str], None], notes: dict[str, Any]) -> None:
        """Call `write` with a path on every rank. A save that fails costs one line in the log."""
        began = time.monotonic()
        lap = STOPWATCH.begin_save()
        self._count += 1
        folder = f"{self.folder}/{events.orders()['attempt']}-{self._count}"
        path = f"{folder}/{name}"
        problem = None
        if self._ranks.any(self._ranks.rank == 0 and not self._has_room()):
            problem = "there is no room for it"
        else:
            self._report("save", path=path, library=self._library, call=self._call, step=step)
            problem = self._write(path, write, notes)
            if self._ranks.any(problem is not None):
                problem = problem or "another rank could not write its part"
        if self._ranks.rank == 0:
            self._conclude(folder, path, problem)
        # No rank may exit before rank 0 has reported the save.
        self._ranks.any(False)
        STOPWATCH.end_save(lap, path, failed=problem is not None)
        self._seconds = time.monotonic() - began
        _SaveBudget.spent += self._seconds

    def _has_room(self) -> bool:
        size = self._size or self._estimate_size()
        return previous.free_bytes(events.orders()["task"]) >= _ROOM * size

    def _report(self, event: str, **fields: object) -> None:
        if self._ranks.rank == 0:
            events.write(event, **fields)

    def _write(self, path: str, write: Callable[[str], None], notes: dict[str, Any]) -> str | None:
        """Write this rank's part, and return what went wrong, if anything. The random state is left as it was."""
        state = randomness.capture_all()
        # The library's own hooks then take what it writes for parts of a save that is reported already.
        ROUNDS.saves_under_way.append(path)
        try:
            write_notes(notes_path(path, self._ranks.rank), notes)
            write(path)
        except Exception as error:
            return repr(error)
        finally:
            ROUNDS.saves_under_way.remove(path)
            randomness.restore(state)
        return None

    def _conclude(self, folder: str, path: str, problem: str | None) -> None:
        """Report the save, and delete either the older saves or this failed one."""
        if problem:
            shutil.rmtree(folder, ignore_errors=True)
            events.log(f"the probe made no save of {self._library}: {problem}")
            events.write("unsaved", call=self._call, reason=problem)
            return
        parts = [f"{top}/{leaf}" for top, _, leaves in os.walk(folder) for leaf in leaves]
        self._size = sum(map(os.path.getsize, parts))
        for part in parts:
            previous.flush(part)
        events.write("saved", path=path, holds=["optimizer", "weights"], stamp=previous.stamp(path))
        for name in os.listdir(self.folder):
            if f"{self.folder}/{name}" != folder:
                shutil.rmtree(f"{self.folder}/{name}", ignore_errors=True)
