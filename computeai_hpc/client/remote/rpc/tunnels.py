"""A port on the laptop's loopback that leads to a node's. What listens there checks its callers itself."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from computeai_hpc.client.remote.rpc.streams import EndedError, Stream
from computeai_hpc.errors import ComputeAIError

_ENDINGS = (OSError, EndedError, ComputeAIError)


def join(stream: Stream, near: socket.socket) -> None:
    def forward() -> None:
        with suppress(*_ENDINGS), stream:
            while data := near.recv(2**18):
                stream.put(data)

    near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    (outward := threading.Thread(target=forward, daemon=True)).start()
    with near, suppress(OSError):
        with suppress(*_ENDINGS), stream:
            while data := stream.get():
                near.sendall(data)
        near.shutdown(socket.SHUT_RDWR)
        outward.join()


def dial(stream: Stream, host: str, port: int) -> None:
    far = socket.create_connection((host, port), 5)
    far.settimeout(None)
    join(stream, far)


def listen(open_stream: Callable[[], Stream]) -> int:
    def serve(near: socket.socket) -> None:
        with near, suppress(*_ENDINGS):
            join(open_stream(), near)

    def accept() -> None:
        while True:
            threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=accept, daemon=True).start()
    return int(listener.getsockname()[1])
