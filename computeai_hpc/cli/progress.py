"""Show how far long work has come, on stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from computeai_hpc.cli.output import INTERRUPTED, print_status
from computeai_hpc.client.text.registry import format_progress
from computeai_hpc.common.progress import Progress, Watcher

_SECONDS_BETWEEN_LINES = 10
_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def show_progress() -> Iterator[Watcher]:
    """Yield a watcher that rewrites one line on a terminal, and writes a line now and then to a file."""
    is_terminal = sys.stderr.isatty()
    next_line_at = 0.0

    def watch(progress: Progress) -> None:
        nonlocal next_line_at
        if is_terminal:
            click.echo(_CLEAR_LINE + format_progress(progress), nl=False, err=True)
        elif time.monotonic() >= next_line_at:
            next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
            print_status(format_progress(progress))

    try:
        yield watch
    except KeyboardInterrupt:
        print_status("\nInterrupted. The same command goes on from here.")
        sys.exit(INTERRUPTED)
    finally:
        if is_terminal:
            click.echo(_CLEAR_LINE, nl=False, err=True)
