"""The way back to a caller, for an answer that comes piece by piece."""

import asyncio
from collections.abc import Iterable
from http.client import responses

from computeai_hpc.serving.gateway.http import connections

Headers = Iterable[tuple[bytes, bytes]]
_SECONDS_FOR_CALLER_TO_READ = 600


def encode_headers(headers: Headers) -> bytes:
    """Return the headers as lines of HTTP."""
    return b"".join([b"%b: %b\r\n" % pair for pair in headers])


class ResponseStream:
    """Writes one response as its pieces become known, and waits while the caller is slow to read."""

    def __init__(self, transport: asyncio.Transport, writable: asyncio.Event, may_chunk: bool) -> None:
        self.has_begun = False
        self.task: asyncio.Task[object] | None = None  # This is cancelled if the caller disconnects.
        self._transport = transport
        self._writable = writable
        self._is_chunked = may_chunk
        self._unsent_head = b""

    def cancel_on_disconnect(self) -> None:
        """Have the current task cancelled if the caller disconnects."""
        self.task = asyncio.current_task()
        if self._transport.is_closing():
            raise asyncio.CancelledError

    def begin(self, status: int, headers: Headers, has_body: bool = True) -> None:
        """Set the status and the headers, which go out with the first `write`."""
        pairs = list(headers)
        has_length = any(name.lower() == b"content-length" for name, _ in pairs)
        if has_length or not has_body:
            self._is_chunked = False
        if self._is_chunked:
            pairs.append((b"Transfer-Encoding", b"chunked"))
        phrase = responses.get(status, "").encode()
        self._unsent_head = b"HTTP/1.1 %d %b\r\n%b\r\n" % (status, phrase, encode_headers(pairs))
        self.has_begun = True

    async def write(self, data: bytes) -> None:
        """Send a piece of the body."""
        if self._transport.is_closing():
            raise asyncio.CancelledError
        if self._is_chunked and data:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        self._transport.write(self._unsent_head + data)
        self._unsent_head = b""
        if not self._writable.is_set():
            await asyncio.wait_for(self._writable.wait(), _SECONDS_FOR_CALLER_TO_READ)

    def end(self) -> list[bytes]:
        """Return the pieces that are left to send."""
        pieces = []
        if self._unsent_head:
            pieces.append(self._unsent_head)
        if self._is_chunked:
            pieces.append(b"0\r\n\r\n")
        return pieces

    async def join(self, far: asyncio.Transport) -> list[bytes]:
        """Let the caller and the server talk directly, until either closes its connection."""

        async def dial() -> asyncio.Transport:
            return far

        self.has_begun = True
        ended = asyncio.Event()
        try:
            if not self._transport.is_closing():
                await connections.splice(self._transport, dial, on_end=ended.set)
            if not self._transport.is_closing():
                await ended.wait()
        finally:
            far.close()
            self._transport.close()
        return []
