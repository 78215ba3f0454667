"""Offer one local URL for a deployment.

computeai connect vision --port 8000
computeai connect birds:vision
"""

from __future__ import annotations

import json
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import deployment_argument, json_option
from computeai_hpc.cli.output import print_result, print_status, print_warnings
from computeai_hpc.errors import InputError

if TYPE_CHECKING:
    from computeai_hpc.client.connect.local import Relay


@click.command()
@deployment_argument
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The local port. Default: the same port each time, if it is free.",
)
@click.option(
    "--socket",
    "socket_path",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="Listen on a Unix socket, which nobody else can open or take over.",
)
@json_option
def connect(deployment: str, port: int | None, socket_path: Path | None, as_json: bool) -> None:
    """Offer one local URL that follows a deployment from node to node, until Ctrl-C. Callers need a key.

    Another member's deployment is PROJECT:NAME, or PROJECT:NAME@OWNER.
    """
    from computeai_hpc.client.connect.local import Relay, listen, listen_at
    from computeai_hpc.client.connect.target import find_target

    if socket_path and port is not None:
        raise InputError("--port and --socket cannot be used together", fix="keep one of them")
    client = get_client()
    target = find_target(client, deployment, needs_key=False)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as cleanup, suppress(KeyboardInterrupt):
        if socket_path:
            socket_path = socket_path.expanduser().absolute()
            listener = listen_at(socket_path)
            cleanup.callback(socket_path.unlink, missing_ok=True)
        else:
            listener = listen(port, f"{Path.home()} {deployment}", print_warnings)
        relay = Relay(target.find_servers, client.locate, listener)
        cleanup.callback(relay.close)
        url = relay.address if socket_path else f"http://{relay.address}"
        # The JSON is one line, so that a caller can read it while this command runs.
        print_result(json.dumps({"name": target.name, "url": url}) if as_json else url)
        reached = target.shared or target.name
        print_status(
            f"HTTP and gRPC there reach {reached}, with a key. Ctrl-C ends this, and leaves the deployment running."
        )
        _print_server_changes(relay)


def _print_server_changes(relay: Relay) -> NoReturn:
    last_news = ""
    while True:
        directory = relay.directory
        if directory.servers:
            news = ", ".join(server.url for server in directory.servers)
        elif directory.is_over:
            news = "it has ended"
        else:
            news = "no server is ready"
        if news != last_news:
            last_news = news
            print_status(f"{time.strftime('%H:%M:%S')} {news}")
        time.sleep(0.5)
