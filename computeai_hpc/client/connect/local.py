"""One address on this machine for a deployment."""

import asyncio
import errno
import os
import pwd
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.errors import InputError
from computeai_hpc.serving.gateway import speedups
from computeai_hpc.serving.gateway.balancer import Balancer, Locate
from computeai_hpc.serving.gateway.http.listening import bind, usual_port
from computeai_hpc.serving.gateway.proxy import serve_proxy
from computeai_hpc.storage.deployments.records import Directory

_LISTENING = "0A"


def _holder_of(port: int) -> int | None:
    """Return the user who listens on a port, where Linux tells that."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        for line in files.read_text(Path(table)).splitlines()[1:]:
            fields = line.split()
            if fields[1].endswith(f":{port:04X}") and fields[3] == _LISTENING:
                return int(fields[7])
    return None


def _user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"uid {uid}"


def listen(port: int | None, seed: str, warn: Callable[[str], object] = lambda _: None) -> socket.socket:
    """Listen on loopback. Without a port it is the usual one for `seed`, or else `warn` hears who has that."""
    if port is not None:
        try:
            return socket.create_server(("127.0.0.1", port), backlog=1024)
        except OSError as error:
            holder = _holder_of(port)
            detail = f"{_user_name(holder)} listens there." if holder is not None else f"{error.strerror}."
            raise InputError(f"port {port} cannot be used", detail, "another --port, or none") from None
    listener = bind("127.0.0.1", seed)
    usual = usual_port(seed)
    if listener.getsockname()[1] != usual and (holder := _holder_of(usual)) != os.getuid():
        who = "another program" if holder is None else f"another user, {_user_name(holder)},"
        warn(f"{who} holds its usual port {usual}. Stop whatever still calls that port: it gives them its key.")
    return listener


def listen_at(path: Path) -> socket.socket:
    """Listen on a Unix socket that only this user may open."""
    with socket.socket(socket.AF_UNIX) as caller, suppress(OSError):
        if path.is_socket() and caller.connect_ex(str(path)) == errno.ECONNREFUSED:  # Its program has been killed.
            path.unlink()
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(str(path))
        path.chmod(0o600)  # Nobody can connect before it listens.
        listener.listen(1024)
    except OSError as error:
        listener.close()
        raise InputError(f"{path} cannot be a socket", f"{error.strerror or error}.", "another --socket") from None
    return listener


class Relay:
    """It runs in a thread of its own, until it is closed."""

    def __init__(self, look: Callable[[], Directory], locate: Locate, listener: socket.socket) -> None:
        is_unix = listener.family == socket.AF_UNIX
        self.address = f"unix:{listener.getsockname()}" if is_unix else f"127.0.0.1:{listener.getsockname()[1]}"
        begun = Future[tuple[Balancer, Callable[[], object]]]()

        async def serve() -> None:
            loop, stopped = asyncio.get_running_loop(), asyncio.Event()
            balancer = Balancer(look, locate)
            async with serve_proxy(balancer, listener):
                begun.set_result((balancer, partial(loop.call_soon_threadsafe, stopped.set)))
                await stopped.wait()

        def run() -> None:
            try:
                speedups.run_event_loop(serve())
            except Exception as error:
                listener.close()
                begun.set_exception(error)

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        self._balancer, self._stop = begun.result()

    @property
    def directory(self) -> Directory:
        return self._balancer.directory

    def close(self) -> None:
        with suppress(RuntimeError):  # closed before
            self._stop()
        if threading.current_thread() is not self._thread:
            self._thread.join(5)
