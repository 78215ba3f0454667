"""On the login node, for as long as the laptop's command lasts: serves its streams from a Client."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

from computeai_hpc.client import Client
from computeai_hpc.client.remote.rpc import values
from computeai_hpc.client.remote.rpc.streams import MARK, EndedError, LostError, Mux, Stream
from computeai_hpc.client.remote.ssh.transports import Pipe
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import UnreachableError

_SILENT_AFTER = 120
_A_LOGIN_TAKES = 30
_PRINT_VARIABLES = "import json, os; print('\\n@@variables', json.dumps(dict(os.environ)))"


class RemoteCall(NamedTuple):
    client: str  # a screen's client keeps what it has read
    idle: bool | None  # None unless it watches
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    token: str | None  # for a call that must happen once
    is_watched: bool


def _as_after_a_login() -> dict[str, str]:
    """sshd reads no profile for a command, and those bring Slurm, modules and $SCRATCH."""
    line = ["bash", "-l", "-c", 'LD_LIBRARY_PATH="$2${2:+:}$LD_LIBRARY_PATH" exec "$0" -I -S -c "$1"', sys.executable]
    with suppress(OSError, subprocess.TimeoutExpired, ValueError):
        own = os.environ.get("LD_LIBRARY_PATH", "")
        done = subprocess.run(
            [*line, _PRINT_VARIABLES, own],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=_A_LOGIN_TAKES,
        )
        found: dict[str, str] = json.loads(done.stdout.rpartition(b"\n@@variables ")[2].partition(b"\n")[0])
        return {name: value for name, value in found.items() if value or name != "LD_LIBRARY_PATH"}
    return {}


@lru_cache(16)
def _client(key: str) -> Client:
    return Client(os.environ)


class Agent:
    def __init__(self) -> None:
        self._settled = threading.Event()

    def accept(self, stream: Stream) -> None:
        # Not a daemon: what has begun is finished, whatever becomes of the connection.
        threading.Thread(target=self._serve, args=(stream,), daemon=False).start()

    def _serve(self, stream: Stream) -> None:
        try:
            service, *arguments = stream.get()
            if service != "settle":
                self._settled.wait()
            stream.put(getattr(self, f"serve_{service}")(stream, *arguments))
        except (LostError, EndedError):
            pass
        except Exception as error:
            stream.close(values.failure_of(error, os.uname().nodename))
        finally:
            stream.close()

    def serve_settle(self, stream: Stream, variables: dict[str, str]) -> None:
        try:
            os.environ.update(_as_after_a_login() | variables | {"COMPUTEAI_CLUSTER": "here"})
        finally:
            self._settled.set()

    def serve_call(self, stream: Stream, call: RemoteCall) -> object:
        def watcher(progress: object) -> None:
            with suppress(LostError, EndedError):
                stream.put(progress)

        client = _client(call.client) if call.idle is not None else Client(os.environ)
        if call.idle is not None:
            client.watch(call.idle)
        method: Any = reduce(getattr, call.method.split("."), client)
        work: Callable[[], object] = partial(
            method, *call.arguments, **call.keywords, **({"watcher": watcher} if call.is_watched else {})
        )
        if call.token is None:
            return work()
        from computeai_hpc.client.remote.rpc import idempotency

        return idempotency.run(Site(os.environ).create_workspace().cache / "calls", call.token, work)

    def serve_mirror(self, stream: Stream, key: str, name: str, origin: Any) -> str:
        from computeai_hpc.client.remote.sync import mirrors
        from computeai_hpc.storage.versions.purge import fresh_for

        site = Site(os.environ)
        return mirrors.take(stream, site.create_workspace(), key, name, origin, fresh_for(site.profile.purge_days))

    def serve_drop(self, stream: Stream, key: str) -> None:
        from computeai_hpc.client.remote.sync import mirrors

        mirrors.drop(Site(os.environ).workspace, key)

    def serve_origin(self, stream: Stream, folder: str) -> object:
        from computeai_hpc.client.remote.sync import mirrors

        return mirrors.origin_of(folder)

    def serve_get(self, stream: Stream, topic: str, reference: str, only: list[str] | None) -> None:
        from computeai_hpc.client.remote.sync import transfer
        from computeai_hpc.client.remote.sync.transfer import TransferItem
        from computeai_hpc.common.progress import ProgressMeter
        from computeai_hpc.storage.versions.manifest import LINK

        root, entries = getattr(Client(os.environ), topic).listing(reference, only)
        stream.put(entries)
        items = [
            TransferItem(
                e.path,
                "file" if e.is_file else "link" if e.digest.startswith(LINK) else "folder",
                e.size,
                e.digest.removeprefix(LINK),
                e.executable,
            )
            for e in entries
        ]
        transfer.send(
            stream, items, [f"{root}/{entry.path}" for entry in entries], ProgressMeter(None), stamps_are_digests=True
        )

    def serve_tunnel(self, stream: Stream, host: str, port: int) -> None:
        from computeai_hpc.client.remote.rpc import tunnels

        tunnels.dial(stream, host, port)

    def serve_run(self, stream: Stream, *request: Any) -> int:
        from computeai_hpc.client.remote.rpc import terminals

        return terminals.host(stream, *request)


def main() -> None:
    signal.signal(signal.SIGHUP, lambda *_: None)
    # Children get neither end of our pipe, nor can a stray print spoil it.
    source, sink, nothing = os.dup(0), open(os.dup(1), "wb"), os.open(os.devnull, os.O_RDWR)  # noqa: SIM115

    def write(data: bytes) -> None:
        sink.write(data)
        sink.flush()

    for number in range(3):
        os.dup2(nothing, number)
    write(MARK + b"agent\n")
    pipe = Pipe(partial(os.read, source), write, lambda: None, lambda: UnreachableError("the laptop has gone"))
    Mux(pipe, "the laptop", _SILENT_AFTER, Agent().accept).lost.wait()
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    os._exit(0)
