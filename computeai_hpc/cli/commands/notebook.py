"""Open JupyterLab or VS Code on a compute node.

computeai notebook --gpus 1 --time 4h
"""

from __future__ import annotations

import json
import os
import signal
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import json_option
from computeai_hpc.cli.output import print_notes, print_result, print_status, print_warnings
from computeai_hpc.cli.sessions import session_options, start_session, wait_until_ready
from computeai_hpc.client import Client
from computeai_hpc.common.units import format_duration
from computeai_hpc.spec.command_line import InSections, make_spec
from computeai_hpc.spec.job import JobSpec, flag, given_fields

if TYPE_CHECKING:
    from computeai_hpc.client.types import SessionKind, SessionStatus


@click.command(cls=InSections)
@click.option("--kind", type=click.Choice(["jupyter", "vscode"]), help="JupyterLab, the default, or code-server.")
@session_options
@click.option("--new", is_flag=True, help="Start another notebook, even if one is running.")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help="The local port. Default: the same port each time."
)
@click.option(
    "--tls/--no-tls", default=True, help="Encrypt the traffic between the node and this command. Default: on."
)
@json_option
def notebook(
    kind: SessionKind | None,
    folder: str | None,
    idle_timeout: str | None,
    new: bool,
    port: int | None,
    tls: bool,
    as_json: bool,
    **job_values: Any,
) -> None:
    """Start JupyterLab or VS Code as a job, or go back to a running notebook, and offer its URL until Ctrl-C."""
    client = get_client()
    spec = make_spec(job_values)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    name = None if new else _find_running(client, kind, spec.name)
    if name is None:
        name = start_session(client, kind or "jupyter", spec, folder, idle_timeout, tls)
    else:
        _note_unused_options(name, spec, folder, idle_timeout)
    try:
        status = wait_until_ready(client, name)
        _offer_url(client, status, port, as_json)
        _follow_until_ended(client, status)
    except KeyboardInterrupt:
        print_status(f"\nDetached. `computeai notebook` goes back to {name}, and `computeai cancel {name}` ends it.")


def _find_running(client: Client, kind: SessionKind | None, name: str | None) -> str | None:
    """Return the name of a notebook that fits --kind and --name, where those were given."""
    for session in client.sessions.all():
        if session.opens_in_browser and kind in (None, session.kind) and name in (None, session.name):
            return session.name
    return None


def _note_unused_options(name: str, spec: JobSpec, folder: str | None, idle_timeout: str | None) -> None:
    given = given_fields(spec) | {"folder": folder, "idle_timeout": idle_timeout}
    unused = [flag(key) for key, value in given.items() if value and key != "name"]
    if unused:
        print_notes(f"{name} is there already, so {', '.join(unused)} is not used. --new starts another.")


def _offer_url(client: Client, status: SessionStatus, port: int | None, as_json: bool) -> None:
    from computeai_hpc.client.connect import browser
    from computeai_hpc.client.connect.local import listen

    listener = listen(port, f"{Path.home()} {status.name}", print_warnings)
    url = browser.offer(partial(client.sessions.access, status.id), client.locate, listener)
    # The JSON is one line, so that a caller can read it while this command runs.
    print_result(json.dumps(msgspec.to_builtins(status) | {"url": url}) if as_json else url)
    left = f" for {format_duration(status.seconds_left)} more" if status.seconds_left else ""
    print_status(
        f"{status.name} runs on {status.node}{left}. "
        "The URL works until Ctrl-C, and lets anybody who has it act as you."
    )
    if "SSH_CONNECTION" in os.environ:
        port = listener.getsockname()[1]
        print_status(f"On your own machine, first: ssh -N -L {port}:127.0.0.1:{port} {os.uname().nodename}")


def _follow_until_ended(client: Client, ready: SessionStatus) -> None:
    last_state = ready.state
    while True:
        status = client.sessions.status(ready.id)
        if status.state == "ENDED":
            print_status(f"{ready.name} has ended. {status.summary}")
            return
        if status.state != last_state:
            last_state = status.state
            print_status(f"{ready.name}: {status.state}. {status.summary}")
        time.sleep(2)
