"""Give a deployment one address on this machine."""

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

from computeai_hpc.common import files, log
from computeai_hpc.errors import InputError
from computeai_hpc.serving.gateway import speedups
from computeai_hpc.serving.gateway.balancer import Balancer, Locate
from computeai_hpc.serving.gateway.http.listening import bind, usual_port
from computeai_hpc.serving.gateway.proxy import serve_proxy
from computeai_hpc.storage.deployments.records import Directory

_LISTENING = "0A"  # This is the state of a listening socket in /proc/net/tcp.


def _find_listening_user(port: int) -> int | None:
    """Return the user who listens on a port, where Linux tells that."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        for line in files.read_text(Path(table)).splitlines()[1:]:
            fields = line.split()
            if fields[1].endswith(f":{port:04X}") and fields[3] == _LISTENING:
                return int(fields[7])
    return None


def _get_user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"uid {uid}"


def listen(port: int | None, seed: str, warn: Callable[[str], object] = lambda _: None) -> socket.socket:
    """Listen on loopback. Without a port it is the usual one for `seed`, or else `warn` hears who has that."""
    if port is not None:
        try:
            return socket.create_server(("127.0.0.1", port), backlog=1024)
        except OSError as error:
            holder = _find_listening_user(port)
            detail = f"{_get_user_name(holder)} listens there." if holder is not None else f"{error.strerror}."
            raise InputError(f"port {port} cannot be used", detail, "another --port, or none") from None
    listener = bind("127.0.0.1", seed)
    usual = usual_port(seed)
    if listener.getsockname()[1] == usual:
        return listener
    holder = _find_listening_user(usual)
    if holder != os.getuid():
        who = "another program" if holder is None else f"another user, {_get_user_name(holder)},"
        warn(f"{who} holds its usual port {usual}. Stop whatever still calls that port: it gives them its key.")
    return listener


def listen_at(path: Path) -> socket.socket:
    """Listen on a Unix socket that only this user may open."""
    with socket.socket(socket.AF_UNIX) as caller, log.on_error(f"the old socket {path} cannot be removed", OSError):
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
    """Passes a listener's requests to a deployment's servers. It runs in a thread of its own until it is closed."""

    def __init__(self, find_servers: Callable[[], Directory], locate: Locate, listener: socket.socket) -> None:
        if listener.family == socket.AF_UNIX:
            self.address = f"unix:{listener.getsockname()}"
        else:
            self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        started = Future[tuple[Balancer, Callable[[], object]]]()

        async def serve() -> None:
            loop = asyncio.get_running_loop()
            stopped = asyncio.Event()
            balancer = Balancer(find_servers, locate)
            async with serve_proxy(balancer, listener):
                started.set_result((balancer, partial(loop.call_soon_threadsafe, stopped.set)))
                await stopped.wait()

        def run() -> None:
            try:
                speedups.run_event_loop(serve())
            except Exception as error:
                listener.close()
                started.set_exception(error)

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        self._balancer, self._stop = started.result()

    @property
    def directory(self) -> Directory:
        return self._balancer.directory

    def close(self) -> None:
        with suppress(RuntimeError):  # The event loop has been closed before.
            self._stop()
        if threading.current_thread() is not self._thread:
            self._thread.join(5)
