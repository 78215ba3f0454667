"""One port for HTTP and gRPC. No body is kept before its key has been checked, and no caller can hold up another.

It is written on httptools' callbacks, since a web framework would cost a small model most of its throughput.
"""

import asyncio
import math
import resource
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, cast

import httptools

from computeai_hpc.common import log
from computeai_hpc.serving.gateway.admission import CHECK_KEYS_EVERY
from computeai_hpc.serving.gateway.http import connections
from computeai_hpc.serving.gateway.http.errors import HttpError, too_large
from computeai_hpc.serving.gateway.http.listening import in_background
from computeai_hpc.serving.gateway.http.response_stream import ResponseStream
from computeai_hpc.serving.gateway.http.rules import HttpRules

_HTTP2_START = b"PRI "
_LONGEST_HEAD = 2**16
_SECONDS_FOR_HEAD = 10
_SECONDS_BETWEEN_BYTES = 60
_SECONDS_KEPT_ALIVE = 600
_MOST_CONNECTIONS = 4096
_MOST_OPEN_FILES = 2**16
_MOST_BUFFERED_REQUESTS = 16  # Each key may have this many requests of the largest size in memory.


@dataclass(slots=True)
class HttpRequest:
    """A caller's request. It is filled in as it arrives, and handed to the app once it is whole."""

    method: bytes = b""  # This is empty until all headers have arrived.
    target: bytes = b""
    headers: dict[bytes, bytes] = field(default_factory=dict)  # The names are in lower case.
    pieces: list[bytes] = field(default_factory=list)  # This is the body as it arrived, which is not copied.
    caller: str = ""
    keep_alive: bool = True
    is_upgrade: bool = False
    is_streamed: bool = False  # Its answer may be written piece by piece, to `stream`.
    has_succeeded: bool = False  # Whatever answers the request sets this.
    stream: ResponseStream = field(init=False)

    @property
    def body(self) -> bytes:
        if len(self.pieces) != 1:
            self.pieces = [b"".join(self.pieces)]
        return self.pieces[0]

    def header_lines(self, *names: bytes) -> bytes:
        """Return those of these headers that the request has, as lines of HTTP."""
        return b"".join([b"%b: %b\r\n" % (name, self.headers[name]) for name in names if name in self.headers])


class HttpApp(Protocol):
    """What the server needs from whatever answers its requests."""

    @property
    def limit(self) -> int:
        """Return the largest body that a request may have, in bytes."""

    @property
    def rules(self) -> HttpRules: ...

    def admit(self, authorization: bytes, is_inference: bool) -> str:
        """Return the caller that this header stands for, or raise HttpError."""

    def is_admitted(self, caller: str) -> bool:
        """Return whether a caller's key is still valid."""

    async def answer(self, request: HttpRequest) -> list[bytes]:
        """Return the bytes of the response that have not been streamed, or raise HttpError."""

    def count_failure(self, is_inference: bool) -> None:
        """Note that a request was admitted and has ended without success."""


def _raise_open_file_limit() -> int:
    """Allow this process as many open files as it may need and can have, and return that number."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = hard_limit if 0 < hard_limit < _MOST_OPEN_FILES else _MOST_OPEN_FILES
    with log.on_error("the limit on open files cannot be raised", ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class HttpServer:
    """The protocol factory for a listening socket, which also watches over the connections that it has made.

    `dial_grpc` reaches the server to which gRPC connections are handed. `prove` answers a greeting.
    """

    def __init__(
        self, app: HttpApp, dial_grpc: connections.Dial | None, prove: Callable[[bytes], bytes | None] = lambda _: None
    ) -> None:
        self.app = app
        self.dial_grpc = dial_grpc
        self.prove = prove
        self.connections: set[CallerConnection] = set()
        self.buffered_bytes: dict[str, int] = {}  # by caller
        self._most_connections = min(_MOST_CONNECTIONS, _raise_open_file_limit() // 4)
        in_background(self._keep_closing_overdue())

    def __call__(self) -> "CallerConnection":
        if len(self.connections) >= self._most_connections:
            least_deserving = min(self.connections, key=lambda other: (other.has_key, other.deadline, other.opened))
            least_deserving.abort()
        return CallerConnection(self)

    @property
    def is_busy(self) -> bool:
        """Return whether any admitted request is still being read, answered or sent."""
        return any(connection.is_busy for connection in self.connections)

    async def _keep_closing_overdue(self) -> None:
        """Close the connections that are past their deadline, or whose key is no longer valid."""
        while True:
            await asyncio.sleep(CHECK_KEYS_EVERY)
            now = time.monotonic()
            callers = {connection.caller for connection in self.connections if connection.caller}
            barred = {caller for caller in callers if not self.app.is_admitted(caller)}
            for connection in list(self.connections):
                if connection.deadline < now or connection.caller in barred:
                    connection.abort()


class CallerConnection(asyncio.Protocol):
    """Reads one caller's requests, and answers them in order. httptools calls the methods named `on_...`."""

    def __init__(self, server: HttpServer) -> None:
        self.opened = time.monotonic()
        self.deadline = self.opened + _SECONDS_FOR_HEAD
        self.has_key = False
        self.caller = ""  # This is the caller of the latest request.
        self._server = server
        self._first_bytes = b""
        self._parser: httptools.HttpRequestParser | None = None
        self._request: HttpRequest | None = None  # This request is being read.
        self._head_size = 0
        self._body: list[bytes] = []
        self._body_size = 0
        self._stream: ResponseStream | None = None  # This answer is being written.
        self._waiting = deque[HttpRequest | HttpError]()
        self._is_answering = False
        self._is_refused = False
        self._is_unparsable = False  # Whatever else arrives is dropped.
        self._writable = asyncio.Event()
        self._writable.set()

    @property
    def is_busy(self) -> bool:
        if self._is_answering:
            return True
        if self.has_key and not self._transport.is_closing() and self._transport.get_write_buffer_size():
            return True
        return bool(self._request and self._request.caller and not self._is_refused)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        connections.send_at_once(transport)
        self._server.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._drop_body()
        self._writable.set()
        if self._stream and self._stream.task:
            self._stream.task.cancel()

    def abort(self) -> None:
        self._server.connections.discard(self)
        connections.abort(self._transport)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            self._choose_protocol(self._first_bytes + data)
            return
        if self._is_unparsable:
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self._is_unparsable = True
        except httptools.HttpParserError as error:
            self._is_unparsable = True
            self._refuse(HttpError(400, f"the request is not valid HTTP: {error}"))
        if self._request and not self._request.method:
            self._head_size += len(data)
            if self._head_size > _LONGEST_HEAD:
                self._is_unparsable = True
                self._refuse(HttpError(431, f"the headers are over the limit of {_LONGEST_HEAD:,} bytes"))

    def _choose_protocol(self, data: bytes) -> None:
        """Tell from the first bytes whether the caller speaks gRPC, sends a greeting, or speaks HTTP/1."""
        self._first_bytes = data
        dial_grpc = self._server.dial_grpc
        if data.startswith(_HTTP2_START) and dial_grpc:
            self.deadline = math.inf  # gRPC has its own time limits.
            self._transport.pause_reading()
            in_background(connections.splice(self._transport, dial_grpc, data, lambda: self.connection_lost(None)))
        elif data.startswith(connections.GREETING):
            if len(data) >= connections.GREETING_SIZE:
                self._answer_greeting(data)
        elif not (_HTTP2_START.startswith(data) or connections.GREETING.startswith(data)):
            self._parser = httptools.HttpRequestParser(self)
            self.data_received(data)

    def _answer_greeting(self, greeting: bytes) -> None:
        self._first_bytes = b""
        if proof := self._server.prove(greeting):
            self._transport.write(proof)
        else:
            self.abort()

    def on_message_begin(self) -> None:
        self._request = HttpRequest()
        self._head_size = 0

    def on_url(self, url: bytes) -> None:
        if self._request:
            self._request.target += url

    def on_header(self, name: bytes, value: bytes) -> None:
        request = self._request
        if request is None or request.method:  # The trailers of a chunked body come here too.
            return
        name = name.lower()
        if name in request.headers:
            separator = b"; " if name == b"cookie" else b", "
            value = request.headers[name] + separator + value
        request.headers[name] = value

    def on_headers_complete(self) -> None:
        request = self._request
        parser = self._parser
        if request is None or parser is None or self._is_refused:
            return
        is_http_1_1 = parser.get_http_version() == "1.1"
        request.method = parser.get_method()
        request.keep_alive = is_http_1_1 and parser.should_keep_alive()
        if self._server.app.rules.streams_every_answer or b"/generate_stream" in request.target:
            request.is_streamed = True
            request.stream = ResponseStream(self._transport, self._writable, may_chunk=is_http_1_1)
        try:
            self._admit(request, parser.should_upgrade())
        except HttpError as error:
            self._refuse(error)
            return
        self.caller = request.caller
        self.has_key = True
        self.deadline = time.monotonic() + _SECONDS_BETWEEN_BYTES
        if b"expect" in request.headers and not self._is_answering:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _admit(self, request: HttpRequest, is_upgrade: bool) -> None:
        """Check the key and the headers of a request before its body is read. Raise HttpError to refuse it."""
        app = self._server.app
        headers = request.headers
        key = headers.get(b"x-api-key")  # Anthropic's clients send the key like this.
        authorization = b"Bearer " + key if key else headers.get(b"authorization", b"")
        request.caller = app.admit(authorization, request.method == b"POST")
        if is_upgrade:
            request.is_upgrade = True
            if not app.rules.accepts_websockets or headers.get(b"upgrade", b"").lower() != b"websocket":
                raise HttpError(400, "an upgrade is not supported: use plain HTTP/1.1, or gRPC")
        if int(headers.get(b"content-length", 0)) > app.limit:
            raise too_large(app.limit)

    def on_body(self, data: bytes) -> None:
        if self._is_refused or self._request is None:
            return
        buffered = self._server.buffered_bytes
        caller = self._request.caller
        limit = self._server.app.limit
        self._body.append(data)
        self._body_size += len(data)
        buffered[caller] = buffered.get(caller, 0) + len(data)
        self.deadline = time.monotonic() + _SECONDS_BETWEEN_BYTES
        if self._body_size > limit:
            self._refuse(too_large(limit))
        elif buffered[caller] > _MOST_BUFFERED_REQUESTS * max(limit, 2**24):
            self._refuse(HttpError(429, "this key has too many large requests under way", 1))

    def _drop_body(self) -> None:
        if self._body_size and self._request:
            self._server.buffered_bytes[self._request.caller] -= self._body_size
        self._body = []
        self._body_size = 0

    def on_message_complete(self) -> None:
        if self._is_refused:
            self._request = None
            if not self._is_answering:
                self._transport.close()
        elif self._request:
            self._request.pieces = self._body
            self._drop_body()
            self._enqueue(self._request)
            self._request = None

    def _refuse(self, error: HttpError) -> None:
        """Answer with an error, and then close the connection.

        The rest of the request is read and dropped first, since most clients look for an answer only after sending.
        """
        if self._is_refused:
            return
        self._is_refused = True
        if self._request:
            error.target = self._request.target
        if self._request and self._request.caller:
            self._server.app.count_failure(self._request.method == b"POST")
        self._drop_body()
        self._enqueue(error)

    def _enqueue(self, item: HttpRequest | HttpError) -> None:
        self._waiting.append(item)
        if self._is_answering:
            self._transport.pause_reading()
        else:
            self._is_answering = True
            in_background(self._answer_all())

    async def _answer_all(self) -> None:
        transport = self._transport
        while self._waiting and not transport.is_closing():
            item = self._waiting.popleft()
            self.deadline = math.inf
            if isinstance(item, HttpError):
                pieces = [item.as_http(self._server.app.rules, closing=True)]
                # While the caller is still sending, the end of its request or the deadline closes the connection.
                must_close = self._request is None and not self._is_unparsable
            else:
                pieces = await self._answer(item)
                must_close = not item.keep_alive
            if transport.is_closing():
                break
            transport.writelines(pieces)
            self.deadline = time.monotonic() + (_SECONDS_FOR_HEAD if self._is_refused else _SECONDS_KEPT_ALIVE)
            if must_close:
                transport.close()
            elif not self._writable.is_set():
                await self._writable.wait()
        self._is_answering = False
        if not transport.is_closing():
            transport.resume_reading()

    async def _answer(self, request: HttpRequest) -> list[bytes]:
        app = self._server.app
        if request.is_streamed:
            self._stream = request.stream
        try:
            return await app.answer(request)
        except HttpError as error:
            failure = error
        except Exception:  # A fault of ours must cost only one request.
            traceback.print_exc()
            failure = HttpError(500, "the gateway failed: see the deployment's log")
        finally:
            self._stream = None
            if not request.has_succeeded:
                app.count_failure(request.method == b"POST")
            if request.is_upgrade:  # The connection has been handed on, or can carry nothing more.
                self._server.connections.discard(self)
                request.keep_alive = False
        if request.is_streamed and request.stream.has_begun:
            self._transport.close()
            return []
        failure.target = request.target
        return [failure.as_http(app.rules)]
