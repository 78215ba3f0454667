"""tui and web."""

import os
import sys
from typing import TYPE_CHECKING

import click

from computeai_hpc.errors import ComputeAIError, InputError, printable

if TYPE_CHECKING:
    from computeai_hpc.client.remote.clusters import KnownCluster


@click.command()
def tui() -> None:
    """Submit, watch and compare jobs in the terminal. Press ? there for the keys."""
    if not sys.stdout.isatty() and "TEXTUAL_DRIVER" not in os.environ:
        raise InputError("the terminal UI needs a terminal", fix="ssh -t, or computeai jobs")
    from computeai_hpc.client.remote.clusters import VARIABLE, KnownClusters
    from computeai_hpc.tui.app import ComputeAI

    while True:
        if cluster := KnownClusters(os.environ).chosen():
            _log_in(cluster)
        app = ComputeAI(dict(os.environ), ".")
        if (following := app.run()) is None:
            sys.exit(app.return_code)
        os.environ[VARIABLE] = following


def _log_in(cluster: "KnownCluster") -> None:
    """Now, while the terminal is free for questions. A failure shows in the app, beside the other clusters."""
    from computeai_hpc.client.remote.rpc.link import link_to

    try:
        link_to(cluster, os.environ).connect()
    except ComputeAIError as error:
        click.echo(f"error: {printable(str(error))}", err=True)


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="Default: any that is free.")
def web(port: int) -> None:
    """Serve the terminal UI on this host's loopback, behind a random token, until Ctrl-C."""
    from computeai_hpc.tui.browser.server import serve

    serve(port, click.echo)
