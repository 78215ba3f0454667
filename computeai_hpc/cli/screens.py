"""tui and web."""

import os
import sys

import click

from computeai_hpc.errors import InputError


@click.command()
def tui() -> None:
    """Submit, watch and compare jobs in the terminal. Press ? there for the keys."""
    if not sys.stdout.isatty() and "TEXTUAL_DRIVER" not in os.environ:
        raise InputError("the terminal UI needs a terminal", fix="ssh -t, or computeai jobs")
    from computeai_hpc.tui.app import ComputeAI

    app = ComputeAI(dict(os.environ), ".")
    app.run()
    sys.exit(app.return_code)


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="Default: any that is free.")
def web(port: int) -> None:
    """Serve the terminal UI on this host's loopback, behind a random token, until Ctrl-C."""
    from computeai_hpc.tui.browser.server import serve

    serve(port, click.echo)
