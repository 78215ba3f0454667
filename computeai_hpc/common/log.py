"""The program's own log: `--debug` prints it, and a supervisor keeps it in a file.

Python's logging module is imported with the first message, because every submit and every rank would pay for it.
Nothing is logged until `start` has been called. No message may hold a secret or the value of a user's variable.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from logging import Logger

MOST_BYTES = 2**20  # A log file is started afresh once it has grown past this size.
# A job imports from its workspace, so the broken mount that is being logged can also fail the import of logging.
_IMPORT_ERRORS = (OSError, ImportError)


class _LogSettings(NamedTuple):
    file: Path | None
    is_verbose: bool


_settings: _LogSettings | None = None
_warned: set[str] = set()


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
        with suppress(*_IMPORT_ERRORS):
            _make_logger(_settings).debug(message, *values)


def warning(message: str, *values: object, error: BaseException | None = None) -> None:
    """Log a fault that the program works around, with the traceback of the error if there is one."""
    if _settings is not None:
        with suppress(*_IMPORT_ERRORS):
            _make_logger(_settings).warning(message, *values, exc_info=error)


def warning_once(message: str, *values: object) -> None:
    """Log a warning unless this process has logged the same text before, for a fault that a loop keeps meeting."""
    text = message % values
    if text not in _warned:
        _warned.add(text)
        warning("%s", text)


@contextmanager
def on_error(message: str, *kinds: type[BaseException]) -> Iterator[None]:
    """Go on after an error of these kinds, as `contextlib.suppress` does, and log the message with the error."""
    try:
        yield
    except kinds as error:
        warning("%s", message, error=error)


def _append(file: Path, text: str) -> None:
    """Add text to a log file. A full file first replaces the older part, NAME.1, so the newest messages are kept."""
    with suppress(FileNotFoundError):
        if file.stat().st_size > MOST_BYTES:
            file.replace(f"{file}.1")
    # The file is not kept open, since one supervisor may write the logs of thousands of attempts.
    with file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
        stream.write(text)


@lru_cache(maxsize=1)
def _make_logger(settings: _LogSettings) -> Logger:
    import logging

    class QuietFileHandler(logging.Handler):
        """Drops a message that cannot be written, because a full disk must not stop the work that is being logged."""

        def __init__(self, file: Path) -> None:
            super().__init__()
            self._file = file

        def emit(self, record: logging.LogRecord) -> None:
            with suppress(OSError):
                _append(self._file, self.format(record) + "\n")

    handler = logging.StreamHandler() if settings.file is None else QuietFileHandler(settings.file)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    # This logger stays outside logging's tree, so that it never touches the log of a program that imports us.
    logger = logging.Logger("computeai", logging.DEBUG)
    logger.addHandler(handler)
    return logger
