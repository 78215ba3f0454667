"""Open the terminal UI, as `computeai` alone does.

computeai tui
"""

import os
import sys
from pathlib import Path

import click

from computeai_hpc.cli.context import get_environ
from computeai_hpc.cli.debug_file import create_debug_file
from computeai_hpc.cli.output import print_status
from computeai_hpc.client.remote.clusters import VARIABLE, KnownClusters
from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError, InputError


@click.command()
@click.option("--debug-file", type=click.Path(path_type=Path), hidden=True)  # `computeai --debug web` gives this.
def tui(debug_file: Path | None) -> None:
    """Submit, watch and compare jobs in the terminal. Press ? there for the keys."""
    if not sys.stdout.isatty() and "TEXTUAL_DRIVER" not in os.environ:
        raise InputError("the terminal UI needs a terminal", fix="ssh -t, or computeai jobs")
    from computeai_hpc.tui.app import ComputeAI

    debug_file = debug_file or create_debug_file()
    if debug_file:
        log.start(debug_file)
    environ = dict(get_environ())
    while True:
        _log_in(environ)
        app = ComputeAI(environ, ".")
        next_cluster = app.run()
        if app.return_code:  # Textual has caught an exception, and printed its traceback.
            raise ComputeAIError("the terminal UI has failed unexpectedly", fix="computeai --debug tui, for a log")
        if next_cluster is None:
            return
        environ = environ | {VARIABLE: next_cluster}


def _log_in(environ: dict[str, str]) -> None:
    """Log in to the chosen cluster now, while the terminal is free for questions. The app shows a failure too."""
    cluster = KnownClusters(environ).chosen()
    if cluster is None:
        return
    from computeai_hpc.client.remote.rpc.link import link_to

    try:
        link_to(cluster, environ).connect()
    except ComputeAIError as error:
        print_status(f"error: {error}")
