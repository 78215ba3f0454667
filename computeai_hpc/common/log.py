"""The program's own log: `--debug` prints it, and a supervisor keeps it in a file.

Python's logging module is imported with the first message, because every submit and every rank would pay for it.
Nothing is logged until `start` has been called. No message may hold a secret or the value of a user's variable.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from logging import Logger


class _LogSettings(NamedTuple):
    file: Path | None
    is_verbose: bool


_settings: _LogSettings | None = None


def start(file: Path | None = None, is_verbose: bool = True) -> None:
    """Log to a file, or else to stderr. Unless the log is verbose, it takes only warnings."""
    global _settings
    _settings = _LogSettings(file, is_verbose)


def is_verbose() -> bool:
    """Return whether debug messages are being logged."""
    return _settings is not None and _settings.is_verbose


def debug(message: str, *values: object) -> None:
    """Log a step of normal work. The message has a % placeholder for each value."""
    if is_verbose():
        _make_logger(_settings).debug(message, *values)


def warning(message: str, *values: object, error: BaseException | None = None) -> None:
    """Log a fault that the program works around, with the traceback of the error if there is one."""
    if _settings is not None:
        _make_logger(_settings).warning(message, *values, exc_info=error)


@contextmanager
def on_error(message: str, *kinds: type[BaseException]) -> Iterator[None]:
    """Go on after an error of these kinds, as `contextlib.suppress` does, and log the message with the error."""
    try:
        yield
    except kinds as error:
        warning("%s", message, error=error)


@cache
def _make_logger(settings: _LogSettings) -> Logger:
    import logging

    class QuietFileHandler(logging.FileHandler):
        """Drops a message that cannot be written, because a full disk must not stop the work that is being logged."""

        def emit(self, record: logging.LogRecord) -> None:
            try:
                super().emit(record)
            except OSError:
                self.handleError(record)

        def handleError(self, record: logging.LogRecord) -> None:
            """Print nothing, since stderr is the job's own output."""

    handler: logging.Handler
    if settings.file is None:
        handler = logging.StreamHandler()
    else:
        handler = QuietFileHandler(settings.file, encoding="utf-8", errors="backslashreplace", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    # This logger stays outside logging's tree, so that it never touches the log of a program that imports us.
    logger = logging.Logger("computeai", logging.DEBUG)
    logger.addHandler(handler)
    return logger
