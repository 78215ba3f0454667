"""Serve the terminal UI to your browser.

computeai web --port 8000
"""

import sys

import click

from computeai_hpc.cli.context import get_cluster_option
from computeai_hpc.cli.debug_file import create_debug_file
from computeai_hpc.common import extras


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="The port to listen on. Default: a free port."
)
def web(port: int) -> None:
    """Serve the terminal UI on this host's loopback, behind a random token, until Ctrl-C.

    This needs the extra `web`: pip install 'computeai-hpc[web]'.
    """
    extras.require("textual_serve", "web", "`computeai web`")
    from computeai_hpc.tui.browser.server import serve

    serve(_make_tui_command(), port, click.echo)


def _make_tui_command() -> list[str]:
    """Return the command that runs for each browser tab, with this command's global options."""
    command = [sys.executable, "-P", "-m", "computeai_hpc"]
    cluster = get_cluster_option()
    if cluster is not None:
        command.append(f"--cluster={cluster}")
    command.append("tui")
    debug_file = create_debug_file()
    if debug_file:
        command.append(f"--debug-file={debug_file}")
    return command
