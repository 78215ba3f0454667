"""Give the user's terminal to a command on the login node, wherever that is."""

import signal
import subprocess

from computeai_hpc.client import Client
from computeai_hpc.client.remote.rpc import terminals
from computeai_hpc.client.remote.rpc.messages import CommandRequest
from computeai_hpc.client.remote.rpc.proxy import RemoteClient
from computeai_hpc.errors import UnreachableError


def run(
    client: Client,
    argv: list[str],
    has_terminal: bool,
    folder: str | None = None,
    reads_stdin: bool = True,
) -> int:
    """Run a command where the client's cluster is, and return its exit status."""
    if isinstance(client, RemoteClient):
        terminal = terminals.describe_terminal() if has_terminal else None
        stream = client.link.open(CommandRequest(argv, folder, terminal))
        return terminals.attach(stream, has_terminal, reads_stdin)
    before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is meant for the command.
    try:
        return subprocess.call(argv, cwd=folder)
    except FileNotFoundError:
        raise UnreachableError(f"{argv[0]} is not on PATH", fix="module load slurm") from None
    finally:
        signal.signal(signal.SIGINT, before)
