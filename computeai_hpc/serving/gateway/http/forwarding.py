"""Pass a caller's request on to a server, and the server's answer back."""

import asyncio

from computeai_hpc.serving.gateway.http import connections
from computeai_hpc.serving.gateway.http.client import StreamedResponse
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.http.response_stream import Headers, encode_headers
from computeai_hpc.serving.gateway.http.server import HttpRequest

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authorization te trailer transfer-encoding upgrade expect".split()
)
_WEBSOCKET_REFUSALS = (b"400", b"401", b"403", b"404", b"429", b"503")


def filter_headers(headers: Headers, *dropped: bytes) -> list[tuple[bytes, bytes]]:
    """Return the headers that a proxy passes on, less those that are named in lower case."""
    unwanted = _HOP_BY_HOP.union(dropped)
    return [(name, value) for name, value in headers if name.lower() not in unwanted]


async def relay_response(response: StreamedResponse, request: HttpRequest) -> list[bytes]:
    """Send a response to the caller as it arrives, and return the bytes that end it."""
    stream = request.stream
    has_body = request.method != b"HEAD" and response.status not in (204, 304)
    stream.begin(response.status, filter_headers(response.headers), has_body)
    await stream.write(b"")
    while data := await response.read():
        await stream.write(data)
    return stream.end()


class _UpgradeAnswer(connections.Holding):
    """Waits for the first bytes of a server's answer, and keeps them for the caller."""

    def __init__(self, transport: asyncio.Transport) -> None:
        super().__init__()
        self.arrived = asyncio.Event()
        self.connection_made(transport)
        transport.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self.arrived.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.arrived.set()


async def open_websocket(dial: connections.Dial, request: HttpRequest, headers: Headers) -> asyncio.Transport:
    """Return a connection on which the server has agreed to a WebSocket.

    Any other connection must not be left open to the caller, whose later requests would bypass the key check. This
    does not use aiohttp, which would end the WebSocket here and not hand over its bytes.
    """
    transport = await connections.connect(dial)
    try:
        answer = _UpgradeAnswer(transport)
        header_lines = encode_headers([*headers, (b"connection", b"Upgrade"), (b"upgrade", b"websocket")])
        transport.write(b"GET %b HTTP/1.1\r\n%b\r\n" % (request.target, header_lines))
        await answer.arrived.wait()
        status = bytes(answer.received[9:12])  # This follows "HTTP/1.1 ".
        if status != b"101":
            passed_on = int(status) if status in _WEBSOCKET_REFUSALS else 502
            raise HttpError(passed_on, "the service did not accept a WebSocket there")
    except BaseException:
        connections.abort(transport)
        raise
    return transport
