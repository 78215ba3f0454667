"""Calls to the client, off the UI's thread."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from textual.message_pump import MessagePump

from computeai_hpc.errors import ComputeAIError

T = TypeVar("T")
Errand = tuple[Callable[[], Any], Callable[[Any], object], Callable[[ComputeAIError], object]]


class BackgroundCalls:
    """One at a time under each key; of those that wait, only the latest runs.

    Daemon threads rather than Textual's workers, so that quitting never waits for a silent controller.
    """

    def __init__(self, owner: MessagePump) -> None:
        self._owner = owner
        self._next: dict[str, Errand | None] = {}

    @property
    def busy(self) -> bool:
        return bool(self._next)

    def send(
        self, key: str, work: Callable[[], T], done: Callable[[T], object], failed: Callable[[ComputeAIError], object]
    ) -> None:
        if key in self._next:
            self._next[key] = (work, done, failed)
        else:
            self._next[key] = None
            threading.Thread(target=self._run, args=(key, work, done, failed), daemon=True).start()

    def _run(
        self, key: str, work: Callable[[], T], done: Callable[[T], object], failed: Callable[[ComputeAIError], object]
    ) -> None:
        outcome: tuple[Callable[[Any], object], object]
        try:
            outcome = done, work()
        except ComputeAIError as error:
            outcome = failed, error
        except OSError as error:
            outcome = failed, ComputeAIError(str(error))
        except Exception as error:  # a fault of ours: the app must report it, not fall silent
            outcome = _raise, error
        self._owner.call_later(self._finish, key, *outcome)

    def _finish(self, key: str, deliver: Callable[[Any], object], value: object) -> None:
        if following := self._next.pop(key):
            self.send(key, *following)
        deliver(value)


def _raise(error: Exception) -> None:
    raise error
