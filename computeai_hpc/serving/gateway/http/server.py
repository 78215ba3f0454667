"""One port for HTTP and gRPC. No body is kept before its key has been checked, and no caller can hold up another.

It is written on httptools' callbacks, since a web framework would cost a small model most of its throughput.
"""

import asyncio
import resource
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol, cast

import httptools

from computeai_hpc.serving.gateway.admission import CHECK_KEYS_EVERY
from computeai_hpc.serving.gateway.http import connections
from computeai_hpc.serving.gateway.http.errors import HttpError, too_large
from computeai_hpc.serving.gateway.http.listening import in_background
from computeai_hpc.serving.gateway.http.response_stream import ResponseStream
from computeai_hpc.storage.deployments.records import Kind

_HTTP2 = b"PRI "
_LONGEST_HEAD = 2**16
_FOR_A_HEAD, _BETWEEN_BYTES, _KEPT_ALIVE = 10, 60, 600
_MOST_CONNECTIONS = 4096
_MOST_BUFFERED = 16  # times the limit of one request, for each key


@dataclass(slots=True)
class HttpRequest:
    method: bytes = b""
    target: bytes = b""
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytes = b""
    caller: str = ""
    keep_alive: bool = True
    is_upgrade: bool = False
    has_succeeded: bool = False  # set by whatever answers it
    outlet: ResponseStream = field(init=False)

    @property
    def is_streamed(self) -> bool:
        """Say whether Triton answers it piece by piece."""
        return b"/generate_stream" in self.target

    def header_lines(self, *names: bytes) -> bytes:
        return b"".join([b"%b: %b\r\n" % (name, self.headers[name]) for name in names if name in self.headers])


class HttpApp(Protocol):
    limit: int
    kind: Kind

    def admit(self, authorization: bytes, is_inference: bool) -> str:
        """The caller. Like `answer`, it raises Refusal."""

    def is_admitted(self, caller: str) -> bool:
        """Say whether its key still holds."""

    async def answer(self, request: HttpRequest) -> list[bytes]: ...

    def failed(self, is_inference: bool) -> None:
        """A request that was admitted has ended without success."""


class HttpServer:
    def __init__(
        self, app: HttpApp, rpc: connections.Dial | None, prove: Callable[[bytes], bytes | None] = lambda _: None
    ) -> None:
        self.app, self.rpc, self.prove = app, rpc, prove
        self.connections: set[Connection] = set()
        self.buffered: dict[str, int] = {}
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most if 0 < most < 2**16 else 2**16, most))
        self._most = min(_MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        in_background(self._end_the_overdue())

    def __call__(self) -> "Connection":
        if len(self.connections) >= self._most:
            min(self.connections, key=lambda other: (other.has_key, other.deadline, other.born)).abort()
        return Connection(self)

    @property
    def is_busy(self) -> bool:
        return any(connection.is_busy for connection in self.connections)

    async def _end_the_overdue(self) -> None:
        while True:
            await asyncio.sleep(CHECK_KEYS_EVERY)
            now = time.monotonic()
            callers = {connection.caller for connection in self.connections if connection.caller}
            barred = {caller for caller in callers if not self.app.is_admitted(caller)}
            for connection in list(self.connections):
                if connection.deadline < now or connection.caller in barred:
                    connection.abort()


class Connection(asyncio.Protocol):
    def __init__(self, front: HttpServer) -> None:
        self._front, self.born = front, time.monotonic()
        self.has_key, self.deadline = False, self.born + _FOR_A_HEAD
        self.caller = ""  # Whose request it carried last.
        self._parser: httptools.HttpRequestParser | None = None
        self._opening, self._head_size = b"", 0
        self._request: HttpRequest | None = None  # the one being read
        self._body: list[bytes] = []
        self._held = 0
        self._outlet: ResponseStream | None = None
        self._waiting = deque[HttpRequest | HttpError]()
        self._answering = self._refused = self._hopeless = False
        self._writable = asyncio.Event()
        self._writable.set()

    @property
    def is_busy(self) -> bool:
        sending = self.has_key and not self._transport.is_closing() and self._transport.get_write_buffer_size()
        return self._answering or bool(sending) or bool(self._request and self._request.caller and not self._refused)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._front.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._front.connections.discard(self)
        self._release()
        self._writable.set()
        if self._outlet and self._outlet.work:
            self._outlet.work.cancel()

    def abort(self) -> None:
        self._front.connections.discard(self)
        self._transport.abort()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return self._open(self._opening + data)
        if self._hopeless:
            return None
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self._hopeless = True
        except httptools.HttpParserError as error:
            self._hopeless = True
            self._refuse(HttpError(400, f"the request is not valid HTTP: {error}"))
        if self._request is None or not self._request.method:
            self._head_size += len(data) if self._request else 0
            if self._head_size > _LONGEST_HEAD:
                self._hopeless = True
                self._refuse(HttpError(431, f"the headers are over the limit of {_LONGEST_HEAD:,} bytes"))
        return None

    def _open(self, data: bytes) -> None:
        """The first bytes tell what is spoken."""
        self._opening = data
        if data.startswith(_HTTP2) and self._front.rpc:  # gRPC has its own time limits
            self.deadline = float("inf")
            self._transport.pause_reading()
            in_background(
                connections.splice(self._transport, self._front.rpc, data, lambda: self.connection_lost(None))
            )
        elif data.startswith(connections.GREETING):
            if len(data) >= connections.GREETING_SIZE:
                self._opening, proof = b"", self._front.prove(data)
                self._transport.write(proof) if proof else self.abort()
        elif not (_HTTP2.startswith(data) or connections.GREETING.startswith(data)):
            self._parser = httptools.HttpRequestParser(self)
            self.data_received(data)

    def on_message_begin(self) -> None:
        self._request, self._head_size = HttpRequest(), 0

    def on_url(self, url: bytes) -> None:
        if self._request:
            self._request.target += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._request and not self._request.method:  # not the trailers of a chunked body
            headers, name = self._request.headers, name.lower()
            headers[name] = (
                headers[name] + (b"; " if name == b"cookie" else b", ") + value if name in headers else value
            )

    def on_headers_complete(self) -> None:
        request, app = self._request, self._front.app
        if request is None or self._parser is None or self._refused:
            return
        request.method = self._parser.get_method()
        request.keep_alive = self._parser.should_keep_alive() and self._parser.get_http_version() == "1.1"
        if app.kind != "triton" or request.is_streamed:
            request.outlet = ResponseStream(self._transport, self._writable, self._parser.get_http_version() == "1.1")
        try:
            key = request.headers.get(b"x-api-key")  # as Anthropic's clients send it
            authorization = b"Bearer " + key if key else request.headers.get(b"authorization", b"")
            request.caller = app.admit(authorization, request.method == b"POST")
            request.is_upgrade = self._parser.should_upgrade()
            if request.is_upgrade and (
                app.kind != "http" or request.headers.get(b"upgrade", b"").lower() != b"websocket"
            ):
                raise HttpError(400, "an upgrade is not supported: use plain HTTP/1.1, or gRPC")
            if int(request.headers.get(b"content-length", 0)) > app.limit:
                raise too_large(app.limit)
        except HttpError as refusal:
            self._refuse(refusal)
            return
        self.caller = request.caller
        self.has_key, self.deadline = True, time.monotonic() + _BETWEEN_BYTES
        if b"expect" in request.headers and not self._answering:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, data: bytes) -> None:
        if self._refused or self._request is None:
            return
        buffered, caller, limit = self._front.buffered, self._request.caller, self._front.app.limit
        self._body.append(data)
        self._held += len(data)
        buffered[caller] = buffered.get(caller, 0) + len(data)
        self.deadline = time.monotonic() + _BETWEEN_BYTES
        if self._held > limit:
            self._refuse(too_large(limit))
        elif buffered[caller] > _MOST_BUFFERED * max(limit, 2**24):
            self._refuse(HttpError(429, "this key has too many large requests under way", 1))

    def _release(self) -> None:
        if self._held and self._request:
            self._front.buffered[self._request.caller] -= self._held
        self._body, self._held = [], 0

    def on_message_complete(self) -> None:
        if self._refused:
            self._request = None
            if not self._answering:
                self._transport.close()
        elif self._request:
            self._request.body = b"".join(self._body)
            self._release()
            self._enqueue(self._request)
            self._request = None

    def _refuse(self, refusal: HttpError) -> None:
        """The rest of the request is read and dropped, since most clients look for an answer only after sending."""
        if not self._refused:
            self._refused = True
            if self._request and self._request.caller:
                self._front.app.failed(self._request.method == b"POST")
            self._release()
            self._enqueue(refusal)

    def _enqueue(self, item: HttpRequest | HttpError) -> None:
        self._waiting.append(item)
        if self._answering:
            self._transport.pause_reading()
        else:
            self._answering = True
            in_background(self._answer_all())

    async def _answer_all(self) -> None:
        transport = self._transport
        while self._waiting and not transport.is_closing():
            item, self.deadline = self._waiting.popleft(), float("inf")
            pieces = (
                [item.as_http(self._front.app.kind, closing=True)]
                if isinstance(item, HttpError)
                else await self._answer(item)
            )
            if transport.is_closing():
                break
            transport.writelines(pieces)
            self.deadline = time.monotonic() + (_FOR_A_HEAD if self._refused else _KEPT_ALIVE)
            if not item.keep_alive if isinstance(item, HttpRequest) else self._request is None and not self._hopeless:
                transport.close()
            elif not self._writable.is_set():
                await self._writable.wait()
        self._answering = False
        if not transport.is_closing():
            transport.resume_reading()

    async def _answer(self, request: HttpRequest) -> list[bytes]:
        app = self._front.app
        self._outlet = outlet = request.outlet if app.kind != "triton" or request.is_streamed else None
        try:
            return await app.answer(request)
        except HttpError as error:
            refusal = error
        except Exception:  # a fault of ours costs one request
            traceback.print_exc()
            refusal = HttpError(500, "the gateway failed: see the deployment's log")
        finally:
            self._outlet = None
            if not request.has_succeeded:
                app.failed(request.method == b"POST")
            if request.is_upgrade:  # the connection has been handed on, or can carry nothing more
                self._front.connections.discard(self)
                request.keep_alive = False
        if outlet and outlet.has_begun:
            self._transport.close()
            return []
        return [refusal.as_http(app.kind)]
