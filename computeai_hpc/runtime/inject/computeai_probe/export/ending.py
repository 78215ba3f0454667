"""Run the exports as the script exits, within their time, and never once the job is being stopped."""

from __future__ import annotations

import atexit
import builtins
import functools
import os
import sys
import time
from contextlib import suppress
from typing import Any, Callable

from .. import events
from . import records
from .records import NotExportedError

_SECONDS_BETWEEN_SIGNS_OF_LIFE = 0.5
_STOPPED = "the job was stopped, or came to its time limit, before the export had ended"


class Deadline:
    """Says when an export must be given up. Meanwhile it shows the supervisor that the job does not hang."""

    def __init__(self) -> None:
        self._ends_at = time.monotonic() + records.allowed_seconds()
        self._shown_at = 0.0

    def check(self) -> None:
        """Raise NotExportedError if the export must end now."""
        now = time.monotonic()
        look_request = os.environ.get("COMPUTEAI_LOOK")
        if look_request and os.path.exists(f"{look_request}-ending"):  # The launcher makes this file.
            raise NotExportedError(_STOPPED)
        if now > self._ends_at:
            seconds = records.allowed_seconds()
            raise NotExportedError(f"that took over {seconds} s, which COMPUTEAI_EXPORT_SECONDS can raise")
        if now > self._shown_at + _SECONDS_BETWEEN_SIGNS_OF_LIFE:
            self._shown_at = now
            events.write("exporting")


class ScriptEnding:
    """Knows whether the script is ending well."""

    def __init__(self) -> None:
        self._exports: dict[Callable[[Deadline], None], int] = {}  # Each has the process that asked for it.
        self._has_failed = False

    def watch_exit_status(self) -> None:
        """See the status that is given to sys.exit or exit, which Python does not tell an exit handler."""
        for owner in (sys, builtins):
            if "exit" in vars(owner):
                vars(owner)["exit"] = self._noting_status(vars(owner)["exit"])

    def _noting_status(self, leave: Any) -> Any:
        @functools.wraps(leave)
        def wrapper(code: Any = None) -> Any:
            self._has_failed = code is not None and not (isinstance(code, int) and code == 0)
            return leave(code)

        return wrapper

    def export_at_exit(self, export: Callable[[Deadline], None]) -> None:
        """Have this function run at the exit. That comes before the libraries' own handlers, which are older."""
        self._has_failed = False  # The script has caught any earlier exit, and gone on.
        if self._exports.get(export) != os.getpid():
            self._exports[export] = os.getpid()
            atexit.register(self._run, export, os.getpid())

    def _run(self, export: Callable[[Deadline], None], pid: int) -> None:
        # Python sets last_value after an exception that nothing caught.
        if pid == os.getpid() and not self._has_failed and not hasattr(sys, "last_value"):
            # A handler of the script's may raise anything here, and the script has ended already.
            with suppress(BaseException):
                export(Deadline())


ENDING = ScriptEnding()
