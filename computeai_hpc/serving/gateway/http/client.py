"""Requests whose answers are read as they arrive, made with aiohttp on connections that the gateway has opened.

The gateway opens each connection itself, because a server must first prove its identity, or lives in another network
namespace. Each request has a connection of its own, so that closing the connection cancels the server's work.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError
from yarl import URL

from computeai_hpc.serving.gateway.http import connections
from computeai_hpc.serving.gateway.http.response_stream import Headers

_LONGEST_HEADER = 2**20
_NEVER_ADDED = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
_NO_TIMEOUT = aiohttp.ClientTimeout()


@contextmanager
def _as_connection_error() -> Iterator[None]:
    """Replace aiohttp's errors, whose text may quote a URL or a header."""
    try:
        yield
    except (aiohttp.ClientError, HttpProcessingError):
        raise ConnectionError("the connection was lost") from None


class StreamedResponse:
    """A response whose headers have arrived, and whose body may still be on its way."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers: Headers = response.raw_headers
        self._content = response.content

    def header(self, name: bytes) -> bytes:
        """Return a header's value, or b"" if it is missing. The name must be in lower case."""
        return next((value for key, value in self.headers if key.lower() == name), b"")

    async def read(self) -> bytes:
        """Return the bytes that have arrived, or b"" at the end.

        If the body has broken off, return what came before the break, and then raise ConnectionError.
        """
        # After a break, aiohttp has no public way to the bytes that it holds. They may be tokens that must be charged.
        if self._content.exception() and self._content._buffer:
            return self._content._buffer.popleft()
        with _as_connection_error():
            return await self._content.readany()


class _StrictResponseHandler(ResponseHandler):
    """Fails a body after a reset, which aiohttp may take for its end, and after a bad chunk, on which aiohttp hangs."""

    def connection_lost(self, exc: BaseException | None) -> None:
        has_broken = exc is not None or self.exception() is not None
        if has_broken and self._payload is not None and not self._payload.is_eof():
            self._payload.set_exception(aiohttp.ClientPayloadError())
        super().connection_lost(exc)


class _OpenConnection(aiohttp.BaseConnector):
    """Lends aiohttp one connection that is already open."""

    def __init__(self, transport: asyncio.Transport) -> None:
        super().__init__()
        self._transport = transport
        self._is_used = False

    async def _create_connection(self, *args: object, **kwargs: object) -> ResponseHandler:
        # aiohttp asks again in order to repeat a GET or PUT, but a request that crashes a server must not be repeated.
        if self._is_used or self._transport.is_closing():
            raise aiohttp.ClientConnectionError
        self._is_used = True
        protocol = _StrictResponseHandler(asyncio.get_running_loop())
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        return protocol


def _decode(raw: bytes) -> str:
    """Return the text that aiohttp sends as these bytes. It sends only UTF-8, so other bytes are read as Latin-1."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")


@asynccontextmanager
async def request(
    dial: connections.Dial, method: bytes, target: bytes, headers: Headers = (), body: bytes = b""
) -> AsyncIterator[StreamedResponse]:
    """Send a request once, and give its response as soon as the headers arrive.

    Raise UnsentError if no connection can be made, and ConnectionError if the connection breaks.
    """
    all_headers = {b"host": b"localhost", **dict(headers), b"content-length": b"%d" % len(body)}
    # The query goes in as part of the path, so that nothing in the target is normalised.
    url = URL.build(scheme="http", host="localhost", path=_decode(target), encoded=True)
    transport = await connections.connect(dial)
    session = aiohttp.ClientSession(
        connector=_OpenConnection(transport),
        timeout=_NO_TIMEOUT,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=_NEVER_ADDED,
        auto_decompress=False,
        max_line_size=_LONGEST_HEADER,
        max_field_size=_LONGEST_HEADER,
    )
    try:
        with _as_connection_error():
            response = await session.request(
                method.decode(),
                url,
                headers={name.decode(): _decode(value) for name, value in all_headers.items()},
                data=body or None,
                allow_redirects=False,
            )
        try:
            yield StreamedResponse(response)
        finally:
            response.close()
    finally:
        connections.abort(transport)
        await session.close()
