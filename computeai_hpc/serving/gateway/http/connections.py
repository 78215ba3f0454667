"""Connections to a server: its proof of identity, requests over HTTP, and plain splicing."""

import asyncio
import hmac
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, cast

import httptools

from computeai_hpc.common import log
from computeai_hpc.storage.deployments.records import Server

GREETING = b"\0CAI"
_NONCE_SIZE = 16
_SIGNATURE_SIZE = 32
GREETING_SIZE = len(GREETING) + _NONCE_SIZE + _SIGNATURE_SIZE
_DIAL_TIMEOUT = 3
_SEND_BUFFER_BYTES = 2**20  # The tensor of a picture then goes in one write.
Dial = Callable[[], Awaitable[asyncio.Transport]]


def _sign(secret: str, side: bytes, server_id: str, nonce: bytes) -> bytes:
    return hmac.digest(secret.encode(), side + server_id.encode() + nonce, "sha256")


def prove(secret: str, server_id: str, greeting: bytes) -> bytes | None:
    """Return a server's proof that it knows the secret, or None if the greeting is not from somebody who knows it."""
    nonce = greeting[len(GREETING) : -_SIGNATURE_SIZE]
    signature = greeting[-_SIGNATURE_SIZE:]
    if not hmac.compare_digest(signature, _sign(secret, b"ask", server_id, nonce)):
        return None
    return _sign(secret, b"answer", server_id, nonce)


def abort(transport: asyncio.WriteTransport) -> None:
    """Drop a connection at once, whatever state it is in."""
    # On asyncio's own loop, a TLS transport that has been closed twice no longer has the protocol that it would abort.
    with suppress(AttributeError):
        transport.abort()


def send_at_once(transport: asyncio.BaseTransport) -> None:
    """Turn off Nagle's algorithm, which delays small writes. asyncio's own loop leaves it on for our sockets."""
    own_socket = transport.get_extra_info("socket")
    if own_socket is not None and own_socket.family != socket.AF_UNIX:
        with suppress(OSError):  # The other end has gone already.
            own_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class _ProofReader(asyncio.Protocol):
    """Collects a server's answer to the greeting."""

    def __init__(self) -> None:
        self.proof: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._data = b""

    def data_received(self, data: bytes) -> None:
        self._data += data
        if len(self._data) >= _SIGNATURE_SIZE:
            self._finish()

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish()

    def _finish(self) -> None:
        if not self.proof.done():
            self.proof.set_result(self._data)


@lru_cache(64)
def _make_context_trusting(certificate: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # From a laptop, the address is a tunnel's.
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=certificate)
    return context


async def dial_server(server: Server, secret: str, address: tuple[str, int] | None = None) -> asyncio.Transport:
    """Connect to a server, and make it prove that it knows the secret.

    Anybody may take the port of a job that has ended, so no request is sent before the proof has come.
    """
    context = _make_context_trusting(server.certificate) if server.certificate else None
    host, port = address or (server.host, server.port)
    async with asyncio.timeout(_DIAL_TIMEOUT):
        transport, reader = await asyncio.get_running_loop().create_connection(_ProofReader, host, port, ssl=context)
        try:
            nonce = os.urandom(_NONCE_SIZE)
            transport.write(GREETING + nonce + _sign(secret, b"ask", server.id, nonce))
            if not hmac.compare_digest(await reader.proof, _sign(secret, b"answer", server.id, nonce)):
                raise ConnectionError("something else answers at its address")
        except BaseException:
            abort(transport)
            raise
    return transport


class Holding(asyncio.Protocol):
    """Keeps the bytes that arrive before a connection has its real protocol. A gRPC server speaks first."""

    def __init__(self) -> None:
        self.received = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.received += data
        self._transport.pause_reading()


async def dial_socket(path: str) -> asyncio.Transport:
    """Connect to a Unix socket."""
    transport, _ = await asyncio.get_running_loop().create_unix_connection(Holding, path)
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return transport


class UnsentError(ConnectionError):
    """No connection could be made, so the server has certainly not seen the request."""


async def connect(dial: Dial) -> asyncio.Transport:
    """Open a connection, or raise UnsentError."""
    try:
        return await dial()
    except OSError as error:
        raise UnsentError(str(error)) from None


class HttpResponse(NamedTuple):
    status: int
    pieces: list[bytes]  # These are the bytes as they arrived, with the status line and the headers.

    @property
    def body(self) -> bytes:
        return b"".join(self.pieces).partition(b"\r\n\r\n")[2]


class _PooledConnection(asyncio.Protocol):
    """A kept-alive connection, which parses a response only to find its end."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.is_open = True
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
        pieces = self._pieces
        self._pieces = []
        self.is_open = self._parser.should_keep_alive()
        if self.answer and not self.answer.done():
            self.answer.set_result(HttpResponse(self._parser.get_status_code(), pieces))

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        if self.answer and not self.answer.done():
            self.answer.set_exception(ConnectionError("the connection was lost"))


class ConnectionPool:
    """Kept-alive connections to one server. Triton's requests take this path, which aiohttp would slow down."""

    def __init__(self, dial: Dial) -> None:
        self.dial = dial
        self._idle: list[_PooledConnection] = []
        self._busy: set[_PooledConnection] = set()
        self._loop = asyncio.get_running_loop()

    async def send(self, method: bytes, target: bytes, headers: bytes = b"", *body: bytes) -> HttpResponse:
        """Send a request, and return its whole response. `headers` are encoded lines, and the body may be in pieces."""
        while self._idle and not self._idle[-1].is_open:
            self._idle.pop().transport.close()
        connection = self._idle.pop() if self._idle else _PooledConnection(await connect(self.dial))
        connection.answer = self._loop.create_future()
        size = sum(map(len, body))
        head = b"%b %b HTTP/1.1\r\nHost: model\r\n%bContent-Length: %d\r\n\r\n" % (method, target, headers, size)
        self._busy.add(connection)
        try:
            # In some versions of Python, asyncio never finishes writing an empty last piece.
            connection.transport.writelines((head, *filter(None, body)))
            answer = await connection.answer
        except BaseException:
            abort(connection.transport)
            raise
        finally:
            self._busy.discard(connection)
        self._idle.append(connection)
        return answer

    def close(self) -> None:
        """Drop every connection. Requests that are under way fail with ConnectionError."""
        for connection in (*self._idle, *self._busy):
            abort(connection.transport)


class _Splice(asyncio.Protocol):
    """Copies what one connection receives to another, and stops reading the other while this one is full."""

    def __init__(self, other: asyncio.Transport, on_end: Callable[[], object]) -> None:
        self._other = other
        self._on_end = on_end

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
    near: asyncio.BaseTransport,
    dial: Dial,
    received: bytes | bytearray = b"",
    on_end: Callable[[], object] = lambda: None,
) -> None:
    """Join a paused connection to a new one, which first gets the bytes that have been `received` so far."""
    near = cast(asyncio.Transport, near)
    try:
        far = await dial()
    except OSError as error:
        log.debug("a connection cannot be passed on: %s", error)
        abort(near)
        return
    if near.is_closing() or far.is_closing():
        near.close()
        far.close()
        return
    earlier = far.get_protocol()
    far.set_protocol(_Splice(near, on_end))
    near.set_protocol(_Splice(far, on_end))
    far.write(received)
    if isinstance(earlier, Holding) and earlier.received:
        near.write(earlier.received)
        far.resume_reading()
    near.resume_reading()


class Splicing(Holding):
    """The protocol of a listener that joins each of its connections to a new one."""

    def __init__(self, dial: Dial) -> None:
        super().__init__()
        self._dial = dial

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._joining = asyncio.ensure_future(splice(transport, self._dial, self.received))
