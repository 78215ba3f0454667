"""Count optimizer steps, and group the files that a process writes between two of them into a round.

A model's file and its optimizer's are only of use together, so the previous versions of all of a round's files are
kept until the round is settled. The next optimizer step settles it. In a distributed job, that step also shows that
the other ranks have finished their parts. Where no steps are seen, saving the same thing again settles it.
"""

from __future__ import annotations

import atexit
import os
import sys
from _thread import RLock
from contextlib import suppress

from . import events, previous, program

_MOST_FILES = 1000  # A script that writes more at once is writing data.
_NO_DIGITS = str.maketrans("", "", "0123456789")


class Rounds:
    def __init__(self) -> None:
        self.steps = 0
        self.has_saved = False
        self.forget()

    def forget(self) -> None:
        """Leave the open round to the parent. This is called in a forked child."""
        self.saves_under_way: list[str] = []
        self.key = (0, 0)  # The steps before the round, and the number of rounds since the last step.
        self._paths: set[str] = set()
        self._templates: set[str] = set()
        self._held: dict[str, previous.PreviousVersion] = {}
        self._is_open = False
        self._is_reported = False
        self._has_failed_save = False
        self._lock = RLock()

    def step(self) -> None:
        """Count an optimizer step, which settles the open round."""
        self.steps += 1
        if self.steps == 1:
            events.write("step")
        if self._is_open and not self.saves_under_way:
            self._settle(by_step=True)

    def join(self, path: str) -> None:
        """Add a file or folder that is about to be saved to the open round, or to a new one."""
        with self._lock:
            if self._is_repeat(path) and not self.saves_under_way:
                self._settle(by_step=False)
            if not self._is_open:
                self._is_open = True
                steps_before, number = self.key
                self.key = (self.steps, number + 1 if steps_before == self.steps else 0)
            self.has_saved = True
            self._paths.add(path)
            self._templates.add(path.translate(_NO_DIGITS))
            if any(previous.free_bytes(os.path.dirname(held.copy)) < held.size for held in self._largest_held()):
                self.give_up_room()

    def leave(self, path: str) -> None:
        """Forget a temporary name, which the script may use again for the round's next file."""
        self._paths.discard(path)
        self._templates.discard(path.translate(_NO_DIGITS))

    def report(self, event: str, **fields: object) -> None:
        """Write an event that belongs to the open round."""
        self._is_reported = True
        events.write(event, round=(program.name(), *self.key), **fields)

    def _largest_held(self) -> list[previous.PreviousVersion]:
        present = [held for held in self._held.values() if os.path.exists(held.copy)]
        return sorted(present, key=lambda held: held.size)[-1:]

    def _is_repeat(self, path: str) -> bool:
        """Return whether saving this path begins a new round, since the open one has it or is full."""
        if len(self._paths) >= _MOST_FILES:
            return True
        if path in self._paths:
            stamp = previous.stamp(path)
            return stamp is None or stamp[0] > 0
        return self.steps == 0 and path.translate(_NO_DIGITS) in self._templates and not os.path.exists(path)

    def protect(self, path: str, vacate: bool, writers: int = 1) -> None:
        """Keep the version of a file that is about to be replaced."""
        with self._lock:
            stamp = previous.stamp(path)
            if not stamp or stamp[0] == 0 or path in self._held or not os.access(path, os.W_OK):
                return
            try:
                held = previous.PreviousVersion(path)
                is_ours = held.keep(vacate, writers)
            except FileNotFoundError:
                return
            except OSError as error:
                self.report("unprotected", path=path, reason=error.strerror)
                return
            self._held[path] = held
            if is_ours:
                self.report("previous", path=path, copy=held.copy, stamp=held.stamp)

    def put_back(self, path: str) -> None:
        """Put back the previous version of a file whose save has failed."""
        with self._lock:
            if path in self._held:
                self._held.pop(path).put_back()

    def abandon(self, folder: str) -> None:
        """Leave the previous versions of a folder whose save has failed for the supervisor to put back."""
        with self._lock:
            self._has_failed_save = True
            self._held = {path: held for path, held in self._held.items() if not path.startswith(f"{folder}/")}

    def holds_room(self) -> bool:
        """Return whether any previous version is being kept."""
        return bool(self._held)

    def give_up_room(self) -> None:
        """Delete all the previous versions, so that the script's save has room."""
        with self._lock:
            for held in self._held.values():
                held.drop()
                self.report("unprotected", path=held.path, reason="there is no room for two versions of it")
            self._held.clear()

    def _settle(self, by_step: bool) -> None:
        with self._lock:
            if self._is_reported:
                self.report("settled", by_step=by_step)
            for held in self._held.values():
                held.retire()
            self._held.clear()
            self._paths.clear()
            self._templates.clear()
            self._is_open = False
            self._is_reported = False
            self._has_failed_save = False

    def note_exit(self) -> None:
        """Report that the process has ended in good order, if it has."""
        # Python sets this after an exception that nothing caught.
        if hasattr(sys, "last_value") or self._has_failed_save:
            return
        if self._is_reported:
            self.report("exited")
        if self.steps:
            with suppress(OSError):
                program.mark_ended()


ROUNDS = Rounds()
atexit.register(ROUNDS.note_exit)
os.register_at_fork(after_in_child=ROUNDS.forget)
