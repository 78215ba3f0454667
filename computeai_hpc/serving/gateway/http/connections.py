"""Connections to a server: its proof of identity, requests over HTTP, and plain splicing."""

import asyncio
import hmac
import os
import ssl
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import NamedTuple, cast

import httptools

from computeai_hpc.storage.deployments.records import Server

GREETING = b"\0CAI"
GREETING_SIZE = len(GREETING) + 16 + 32
_DIAL_TIMEOUT = 3
Dial = Callable[[], Awaitable[asyncio.Transport]]


def _seal(secret: str, side: bytes, server_id: str, nonce: bytes) -> bytes:
    return hmac.digest(secret.encode(), side + server_id.encode() + nonce, "sha256")


def prove(secret: str, server_id: str, greeting: bytes) -> bytes | None:
    nonce, seal = greeting[len(GREETING) : -32], greeting[-32:]
    is_owner = hmac.compare_digest(seal, _seal(secret, b"ask", server_id, nonce))
    return _seal(secret, b"answer", server_id, nonce) if is_owner else None


class _Listening(asyncio.Protocol):
    def __init__(self) -> None:
        self.heard, self._data = asyncio.get_running_loop().create_future(), b""

    def data_received(self, data: bytes) -> None:
        self._data += data
        if len(self._data) >= 32:
            self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.heard.done():
            self.heard.set_result(self._data)


@lru_cache(64)
def _trusting_only(certificate: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # From a laptop, the address is a tunnel's.
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=certificate)
    return context


async def dial_server(server: Server, secret: str, address: tuple[str, int] | None = None) -> asyncio.Transport:
    """Anybody may take the port of a job that has ended, so nothing is sent before the server has proved itself."""
    context = _trusting_only(server.certificate) if server.certificate else None
    async with asyncio.timeout(_DIAL_TIMEOUT):
        host, port = address or (server.host, server.port)
        transport, listening = await asyncio.get_running_loop().create_connection(_Listening, host, port, ssl=context)
        try:
            transport.write(GREETING + (nonce := os.urandom(16)) + _seal(secret, b"ask", server.id, nonce))
            if not hmac.compare_digest(await listening.heard, _seal(secret, b"answer", server.id, nonce)):
                raise ConnectionError("something else answers at its address")
        except BaseException:
            transport.abort()
            raise
    return transport


class Holding(asyncio.Protocol):
    """Keeps what is said before the connection has its real protocol: gRPC's server speaks first."""

    def __init__(self) -> None:
        self.said = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.said += data
        self._transport.pause_reading()


async def dial_socket(path: str) -> asyncio.Transport:
    return (await asyncio.get_running_loop().create_unix_connection(Holding, path))[0]


class Unsent(ConnectionError):
    """No connection could be made."""


class HttpResponse(NamedTuple):
    status: int
    pieces: list[bytes]  # as they came, with the head

    @property
    def body(self) -> bytes:
        return b"".join(self.pieces).partition(b"\r\n\r\n")[2]


class _Exchange(asyncio.Protocol):
    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport, self.is_open = transport, True
        self.answer: asyncio.Future[HttpResponse] | None = None
        self._pieces: list[bytes] = []
        self._parser = httptools.HttpResponseParser(self)
        transport.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        self._pieces.append(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.transport.abort()

    def on_message_complete(self) -> None:
        pieces, self._pieces, self.is_open = self._pieces, [], self._parser.should_keep_alive()
        if self.answer and not self.answer.done():
            self.answer.set_result(HttpResponse(self._parser.get_status_code(), pieces))

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        if self.answer and not self.answer.done():
            self.answer.set_exception(ConnectionError("the connection was lost"))


class ConnectionPool:
    """Kept-alive connections to one server."""

    def __init__(self, dial: Dial) -> None:
        self.dial = dial
        self._idle: list[_Exchange] = []
        self._busy: set[_Exchange] = set()
        self._loop = asyncio.get_running_loop()

    async def send(self, method: bytes, target: bytes, headers: bytes = b"", body: bytes = b"") -> HttpResponse:
        while self._idle and not self._idle[-1].is_open:
            self._idle.pop().transport.close()
        try:
            exchange = self._idle.pop() if self._idle else _Exchange(await self.dial())
        except OSError as error:
            raise Unsent(str(error)) from None
        exchange.answer = self._loop.create_future()
        head = b"%b %b HTTP/1.1\r\nHost: model\r\n%bContent-Length: %d\r\n\r\n" % (method, target, headers, len(body))
        self._busy.add(exchange)
        try:
            exchange.transport.writelines((head, body))
            answer = await exchange.answer
        except BaseException:
            exchange.transport.abort()
            raise
        finally:
            self._busy.discard(exchange)
        self._idle.append(exchange)
        return answer

    def close(self) -> None:
        for exchange in (*self._idle, *self._busy):
            exchange.transport.abort()


class _Splice(asyncio.Protocol):
    def __init__(self, other: asyncio.Transport, on_end: Callable[[], object]) -> None:
        self._other, self._on_end = other, on_end

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        if not self._other.is_closing():
            self._other.pause_reading()

    def resume_writing(self) -> None:
        if not self._other.is_closing():
            self._other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._other.close()
        self._on_end()


async def splice(
    near: asyncio.BaseTransport, dial: Dial, said: bytes | bytearray = b"", on_end: Callable[[], object] = lambda: None
) -> None:
    """Join a paused connection, which has `said` this much, to a new one."""
    near = cast(asyncio.Transport, near)
    try:
        far = await dial()
    except OSError:
        return near.abort()
    if near.is_closing() or far.is_closing():
        near.close()
        return far.close()
    earlier = far.get_protocol()
    far.set_protocol(_Splice(near, on_end))
    near.set_protocol(_Splice(far, on_end))
    far.write(said)
    if isinstance(earlier, Holding) and earlier.said:
        near.write(earlier.said)
        far.resume_reading()
    return near.resume_reading()


class Splicing(Holding):
    """For a listener whose every connection is joined to a new one."""

    def __init__(self, dial: Dial) -> None:
        super().__init__()
        self._dial = dial

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._joining = asyncio.ensure_future(splice(transport, self._dial, self.said))
