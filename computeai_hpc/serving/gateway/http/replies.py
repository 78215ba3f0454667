"""A request to a server whose answer is read as it comes. Each has its own connection, whose end cancels it."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httptools

from computeai_hpc.serving.gateway.http import connections
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.http.response_stream import Headers, lines_of
from computeai_hpc.serving.gateway.http.server import HttpRequest

_MOST_HELD = 32  # pieces, before the server is made to wait for the caller
_OF_ONE_HOP = frozenset(
    b"connection keep-alive proxy-authorization te trailer transfer-encoding upgrade expect".split()
)


class Reply(asyncio.Protocol):
    def __init__(self, transport: asyncio.Transport, has_body: bool) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self._transport, self._has_body = transport, has_body
        self._parser, self._pieces = httptools.HttpResponseParser(self), deque[bytes]()
        self._news = asyncio.Event()
        self._is_whole = self._is_over = self._is_paused = False
        transport.set_protocol(self)

    def header(self, name: bytes) -> bytes:
        return next((value for key, value in self.headers if key.lower() == name), b"")

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._transport.abort()
        if len(self._pieces) > _MOST_HELD and not self._is_paused and not self._transport.is_closing():
            self._is_paused = True
            self._transport.pause_reading()
        self._news.set()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self.headers.clear()
        else:
            self.status, self._is_whole = status, not self._has_body

    def on_body(self, data: bytes) -> None:
        self._pieces.append(data)

    def on_message_complete(self) -> None:
        self._is_whole = bool(self.status)

    def connection_lost(self, exc: Exception | None) -> None:
        has_length = self.header(b"content-length") or self.header(b"transfer-encoding")
        self._is_whole |= bool(self.status and not has_length and exc is None)
        self._is_over = True
        self._news.set()

    async def _wait(self) -> None:
        if self._is_over:
            raise ConnectionError("the connection was lost")
        self._news.clear()
        await self._news.wait()

    async def begun(self) -> None:
        while not self.status:
            await self._wait()

    async def read(self) -> bytes:
        """All that has come, and at the end nothing."""
        while not self._pieces and not self._is_whole:
            await self._wait()
        data = b"".join(self._pieces)
        self._pieces.clear()
        if self._is_paused and not self._transport.is_closing():
            self._is_paused = False
            self._transport.resume_reading()
        return data


async def _dialled(dial: connections.Dial) -> asyncio.Transport:
    try:
        return await dial()
    except OSError as error:
        raise connections.Unsent(str(error)) from None


@asynccontextmanager
async def ask(
    dial: connections.Dial, method: bytes, target: bytes, headers: Headers = (), body: bytes = b""
) -> AsyncIterator[Reply]:
    transport = await _dialled(dial)
    try:
        reply = Reply(transport, method != b"HEAD")
        own = {b"host": b"localhost", **dict(headers), b"content-length": b"%d" % len(body)}
        transport.writelines((b"%b %b HTTP/1.1\r\n%b\r\n" % (method, target, lines_of(own.items())), body))
        await reply.begun()
        yield reply
    finally:
        transport.abort()


def passed_on(headers: Headers, *without: bytes) -> list[tuple[bytes, bytes]]:
    return [pair for pair in headers if pair[0].lower() not in _OF_ONE_HOP and pair[0].lower() not in without]


async def relay(reply: Reply, request: HttpRequest) -> list[bytes]:
    outlet = request.outlet
    outlet.begin(reply.status, passed_on(reply.headers), request.method != b"HEAD" and reply.status not in (204, 304))
    await outlet.write(b"")
    while data := await reply.read():
        await outlet.write(data)
    return outlet.end()


class _Greeted(connections.Holding):
    def __init__(self, transport: asyncio.Transport) -> None:
        super().__init__()
        self.heard = asyncio.Event()
        self.connection_made(transport)
        transport.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self.heard.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.heard.set()


async def upgraded(dial: connections.Dial, request: HttpRequest, headers: Headers) -> asyncio.Transport:
    """A connection on which the server has agreed to a WebSocket. Any other must not be left open to the caller."""
    far = await _dialled(dial)
    try:
        answer, own = _Greeted(far), [*headers, (b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
        far.write(b"GET %b HTTP/1.1\r\n%b\r\n" % (request.target, lines_of(own)))
        await answer.heard.wait()
        if (status := bytes(answer.said[9:12])) != b"101":
            known = status in (b"400", b"401", b"403", b"404", b"429", b"503")
            raise HttpError(int(status) if known else 502, "the service did not accept a WebSocket there")
    except BaseException:
        far.abort()
        raise
    return far
