"""Join a port on the laptop's loopback to a node's port. The server on the node checks its callers itself."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from computeai_hpc.client.remote.rpc.streams import EndedError, Stream
from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError

# A socket or a stream raises these when its other end has gone.
_ENDINGS = (OSError, EndedError, ComputeAIError)
_CONNECT_TIMEOUT = 5


def _splice(stream: Stream, connection: socket.socket) -> None:
    """Copy bytes both ways until either side ends, and then close both."""

    def copy_to_stream() -> None:
        with suppress(*_ENDINGS), stream:
            while data := connection.recv(2**18):
                stream.put(data)

    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    outward = threading.Thread(target=copy_to_stream, daemon=True)
    outward.start()
    with connection, suppress(OSError):  # A socket that its peer has closed cannot be shut down.
        with suppress(*_ENDINGS), stream:
            while data := stream.get(bytes):
                connection.sendall(data)
        connection.shutdown(socket.SHUT_RDWR)
        outward.join()


def dial(stream: Stream, host: str, port: int) -> None:
    """Join the stream to a node's port. This is the cluster's half."""
    connection = socket.create_connection((host, port), _CONNECT_TIMEOUT)
    connection.settimeout(None)
    _splice(stream, connection)


def listen(open_stream: Callable[[], Stream]) -> int:
    """Return a port on loopback, each of whose connections is joined to a new stream. This is the laptop's half."""
    listener = socket.create_server(("127.0.0.1", 0))

    def serve(connection: socket.socket) -> None:
        with connection, log.on_error("a tunnel cannot be opened", *_ENDINGS):
            _splice(open_stream(), connection)

    def accept() -> None:
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=serve, args=(connection,), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return int(listener.getsockname()[1])
