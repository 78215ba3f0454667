"""How far long work has come, on stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from computeai_hpc.cli.common import print_status
from computeai_hpc.client.text import registry
from computeai_hpc.common.progress import Progress, Watcher

_PLAIN_EVERY = 10


@contextmanager
def progress() -> Iterator[Watcher]:
    """One line that is rewritten; or, into a file, a line now and then."""
    live, due = sys.stderr.isatty(), 0.0

    def watch(now: Progress) -> None:
        nonlocal due
        if live:
            click.echo(f"\r\x1b[K{registry.progress(now)}", nl=False, err=True)
        elif time.monotonic() >= due:
            due = time.monotonic() + _PLAIN_EVERY
            print_status(registry.progress(now))

    try:
        yield watch
    except KeyboardInterrupt:
        print_status("\nInterrupted. The same command goes on from here.")
        sys.exit(130)
    finally:
        if live:
            click.echo("\r\x1b[K", nl=False, err=True)
