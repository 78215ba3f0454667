"""Keep the checkpoint that a script was given from being resumed by a second model, such as the next fold's."""

from __future__ import annotations

import os
import sys

from . import events, program
from .rounds import ROUNDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType


class GivenCheckpoint:
    """The checkpoint that the script's option was filled in for. Resuming from it twice stops the script."""

    def __init__(self) -> None:
        self.path: str | None = None
        self._first_reads: set[object] = set()
        self._is_read_after_step = False

    def note_read(self, name: str) -> None:
        """Stop the script if it reads the checkpoint from the same place in its code for a second time."""
        if self.path is None or os.path.basename(self.path) not in name:
            return
        import threading

        # The stack of a pool's thread is the same, whoever has asked for the file.
        if threading.current_thread() is not threading.main_thread():
            return
        path = os.path.realpath(name)
        if not f"{path}/".startswith(f"{self.path}/"):
            return
        read = (path, _stack())
        if read in self._first_reads:
            self._stop()
        if ROUNDS.steps:
            self._is_read_after_step = True
        else:
            self._first_reads.add(read)

    def note_new_optimizer_restored(self) -> None:
        """Stop the script if it has trained, read the checkpoint, and now restores a fresh optimizer."""
        if self._is_read_after_step:
            self._stop()

    def _stop(self) -> None:
        events.write("another", program=program.name(), is_stopped=True)
        raise SystemExit(f"computeai: a second model was about to resume from {self.path}, which is not its own")


def _stack() -> tuple[object, ...]:
    places = []
    frame: FrameType | None = sys._getframe()
    while frame:
        places.append((frame.f_code.co_filename, frame.f_lasti))
        frame = frame.f_back
    return tuple(places)


GIVEN = GivenCheckpoint()
