"""The way back to a caller, for an answer that comes piece by piece."""

import asyncio
from collections.abc import Iterable
from http.client import responses

from computeai_hpc.serving.gateway.http import connections

Headers = Iterable[tuple[bytes, bytes]]
_READ_WITHIN = 600


def lines_of(headers: Headers) -> bytes:
    return b"".join([b"%b: %b\r\n" % pair for pair in headers])


class ResponseStream:
    def __init__(self, transport: asyncio.Transport, writable: asyncio.Event, has_chunks: bool) -> None:
        self._transport, self._writable, self._is_chunked = transport, writable, has_chunks
        self._head = b""
        self.has_begun = False
        self.work: asyncio.Task[object] | None = None

    def end_with_the_caller(self) -> None:
        """The current task is cancelled if the caller goes."""
        self.work = asyncio.current_task()
        if self._transport.is_closing():
            raise asyncio.CancelledError

    def begin(self, status: int, headers: Headers, has_body: bool = True) -> None:
        """It goes out with the first `write`."""
        pairs = list(headers)
        self._is_chunked &= has_body and all(name.lower() != b"content-length" for name, _ in pairs)
        pairs += [(b"Transfer-Encoding", b"chunked")] * self._is_chunked
        self._head = b"HTTP/1.1 %d %b\r\n%b\r\n" % (status, responses.get(status, "").encode(), lines_of(pairs))
        self.has_begun = True

    async def write(self, data: bytes) -> None:
        if self._transport.is_closing():
            raise asyncio.CancelledError
        head, self._head = self._head, b""
        self._transport.write(head + (b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked and data else data))
        if not self._writable.is_set():
            await asyncio.wait_for(self._writable.wait(), _READ_WITHIN)

    def end(self) -> list[bytes]:
        """What is left to send."""
        return [self._head, b"0\r\n\r\n" * self._is_chunked]

    async def join(self, far: asyncio.Transport) -> list[bytes]:
        """From here on the two ends talk by themselves, until either closes."""

        async def dial() -> asyncio.Transport:
            return far

        self.has_begun, ended = True, asyncio.Event()
        try:
            if not self._transport.is_closing():
                await connections.splice(self._transport, dial, on_end=ended.set)
            if not self._transport.is_closing():
                await ended.wait()
        finally:
            far.close()
            self._transport.close()
        return []
