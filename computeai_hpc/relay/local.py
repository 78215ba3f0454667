"""One address on this machine for a deployment."""

import asyncio
import socket
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import uvloop

from computeai_hpc.errors import InputError
from computeai_hpc.gateway import rpc, wire
from computeai_hpc.gateway.balancer import Balancer, Locate
from computeai_hpc.gateway.front import Front
from computeai_hpc.gateway.listening import bind, in_background
from computeai_hpc.gateway.records import Directory


def listen(port: int | None, seed: str) -> socket.socket:
    try:
        return bind("127.0.0.1", seed) if port is None else socket.create_server(("127.0.0.1", port), backlog=1024)
    except OSError as error:
        raise InputError(f"port {port} cannot be used", f"{error.strerror}.", "another --port, or none") from None


class Relay:
    """It runs in a thread of its own, until it is closed."""

    def __init__(self, look: Callable[[], Directory], locate: Locate, listener: socket.socket) -> None:
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        begun = Future[tuple[Balancer, Callable[[], object]]]()

        async def serve() -> None:
            loop, stopped = asyncio.get_running_loop(), asyncio.Event()
            with tempfile.TemporaryDirectory(
                prefix="computeai-", dir="/tmp"
            ) as private:  # a socket's path must be short
                balancer = Balancer(look, locate, private)
                rpc_server = await rpc.listen(balancer, f"{private}/rpc")
                front = Front(balancer, partial(wire.dial_socket, f"{private}/rpc"))
                server = await loop.create_server(front, sock=listener)
                in_background(balancer.follow())
                begun.set_result((balancer, partial(loop.call_soon_threadsafe, stopped.set)))
                await stopped.wait()
                server.close()
                await rpc_server.stop(0)
                await balancer.close()

        def run() -> None:
            try:
                uvloop.run(serve())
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
