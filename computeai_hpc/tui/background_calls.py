"""Call the client off the UI's thread, and hand the result back on that thread."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from textual.message_pump import MessagePump

from computeai_hpc.errors import ComputeAIError

T = TypeVar("T")
ErrorHandler = Callable[[ComputeAIError], object]


class _BackgroundCall(NamedTuple):
    work: Callable[[], Any]
    on_result: Callable[[Any], object]
    on_error: ErrorHandler


class BackgroundCalls:
    """Runs one call at a time under each key. Of the calls that wait under a key, only the latest runs.

    It uses daemon threads rather than Textual's workers, so that quitting never waits for a silent controller.
    """

    def __init__(self, owner: MessagePump) -> None:
        self._owner = owner
        self._running: set[str] = set()
        self._waiting: dict[str, _BackgroundCall] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def start(self, key: str, work: Callable[[], T], on_result: Callable[[T], object], on_error: ErrorHandler) -> None:
        """Run `work` in a thread, and then one of the two handlers on the UI's thread."""
        call = _BackgroundCall(work, on_result, on_error)
        if key in self._running:
            self._waiting[key] = call
        else:
            self._running.add(key)
            threading.Thread(target=self._run, args=(key, call), daemon=True).start()

    def _run(self, key: str, call: _BackgroundCall) -> None:
        try:
            result = call.work()
        except ComputeAIError as error:
            self._owner.call_later(self._finish, key, call.on_error, error)
        except OSError as error:
            self._owner.call_later(self._finish, key, call.on_error, ComputeAIError(str(error)))
        except Exception as error:  # This is a bug, which the app must report rather than fall silent.
            self._owner.call_later(self._finish, key, _raise, error)
        else:
            self._owner.call_later(self._finish, key, call.on_result, result)

    def _finish(self, key: str, handler: Callable[[Any], object], value: object) -> None:
        self._running.remove(key)
        if key in self._waiting:
            self.start(key, *self._waiting.pop(key))
        handler(value)


def _raise(error: Exception) -> None:
    raise error
