"""Give the user's terminal to a command on the login node, wherever that is."""

import signal
import subprocess

from computeai_hpc.client import Client
from computeai_hpc.client.remote.rpc import terminals
from computeai_hpc.client.remote.rpc.proxy import RemoteClient
from computeai_hpc.errors import UnreachableError


def run(
    client: Client | RemoteClient,
    argv: list[str],
    has_terminal: bool,
    folder: str | None = None,
    reads_stdin: bool = True,
) -> int:
    if isinstance(client, RemoteClient):
        stream = client.link.open("run", argv, folder, terminals.own_terminal() if has_terminal else None)
        return terminals.attend(stream, has_terminal, reads_stdin)
    before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the command's
    try:
        return subprocess.call(argv, cwd=folder)
    except FileNotFoundError:
        raise UnreachableError(f"{argv[0]} is not on PATH", fix="module load slurm") from None
    finally:
        signal.signal(signal.SIGINT, before)
