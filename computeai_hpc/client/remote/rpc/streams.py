"""Carry many streams of values over one pipe, so that one login serves calls, files, tunnels and terminals."""

import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from itertools import count
from queue import SimpleQueue
from typing import Any, TypeVar, overload

from computeai_hpc.client.remote.rpc import values
from computeai_hpc.client.remote.rpc.values import RemoteFailure
from computeai_hpc.client.remote.ssh.transports import Pipe
from computeai_hpc.common import log
from computeai_hpc.errors import UnreachableError, printable

T = TypeVar("T")
MARK = b"\n@@computeai "  # Whatever comes before the mark is a banner, or the output of a start-up file.
_HEADER = struct.Struct("<BII")  # A frame starts with its kind, its stream's number and its size.
_WINDOW = 2**24  # A stream may send this many bytes ahead of its reader.
_HEARTBEAT_SECONDS = 5
_MOST_BANNER_BYTES = 2**22


class _FrameKind(IntEnum):
    OPEN = 0
    VALUE = 1
    ACKNOWLEDGE = 2
    END = 3
    HEARTBEAT = 4
    LOG = 5


class LostError(UnreachableError):
    """The connection has dropped."""


class EndedError(Exception):
    """The other side has closed the stream."""


def read_marked(pipe: Pipe) -> str:
    """Return the rest of the next marked line. Its writer then waits, so nothing after the line is read too soon."""
    received = b"\n"
    while True:
        line, newline, _ = received.partition(MARK)[2].partition(b"\n")
        if newline:
            return line.decode(errors="replace")
        data = pipe.read(2**16)
        if not data or len(received) > _MOST_BANNER_BYTES:
            raise pipe.explain_end()
        received += data


class Stream:
    """A two-way stream of values. A writer waits while it is a whole window ahead of the reader."""

    def __init__(self, mux: "Mux", number: int) -> None:
        self.mux = mux
        self._number = number
        self._inbox = SimpleQueue[bytes | None]()  # None marks the end.
        self._window_changed = threading.Condition()
        self._bytes_in_flight = 0
        self._bytes_to_acknowledge = 0
        self._ending: Exception | None = None

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def put(self, value: object) -> None:
        """Send a value. Raise the reason if the stream has ended."""
        data = values.pack(value)
        with self._window_changed:
            self._window_changed.wait_for(lambda: self._bytes_in_flight < _WINDOW or self._ending)
            if self._ending:
                raise self._ending
            self._bytes_in_flight += len(data)
        self.mux.write(_FrameKind.VALUE, self._number, data)

    @overload
    def get(self, kind: type[T]) -> T: ...
    @overload
    def get(self, kind: object) -> Any: ...
    def get(self, kind: object) -> Any:
        """Wait for the next value, and decode it as this kind. Raise the reason if the stream has ended."""
        data = self._inbox.get()
        if data is None:
            self._inbox.put(None)  # The next reader must see the end too.
            raise self._ending or EndedError()
        self._bytes_to_acknowledge += len(data)
        if self._bytes_to_acknowledge > _WINDOW // 8:
            taken = self._bytes_to_acknowledge
            self._bytes_to_acknowledge = 0
            self.mux.write(_FrameKind.ACKNOWLEDGE, self._number, taken.to_bytes(8))
        return values.unpack(data, kind)

    def close(self, failure: RemoteFailure | None = None) -> None:
        """End the stream at both ends. With a failure, the other end raises that."""
        if self.mux.streams.pop(self._number, None):
            self.end(EndedError())
            with suppress(LostError):
                self.mux.write(_FrameKind.END, self._number, values.pack(failure))

    def end(self, reason: Exception) -> None:
        """Wake this end's readers and writers, which then raise the first reason that was given."""
        with self._window_changed:
            self._ending = self._ending or reason
            self._window_changed.notify_all()
        self._inbox.put(None)

    def receive_frame(self, kind: int, data: bytes) -> None:
        if kind == _FrameKind.ACKNOWLEDGE:
            with self._window_changed:
                self._bytes_in_flight -= int.from_bytes(data)
                self._window_changed.notify_all()
        elif kind == _FrameKind.END:
            self.mux.streams.pop(self._number, None)
            failure = values.unpack(data, RemoteFailure | None)
            self.end(failure.to_error() if failure else EndedError())
        else:
            self._inbox.put(data)


class Mux:
    """One end of a pipe that carries streams.

    Its reader never writes and never waits for a stream, so the two ends cannot block each other.
    """

    def __init__(
        self, pipe: Pipe, peer: str, silence_limit: float, accept: Callable[[Stream], object] | None = None
    ) -> None:
        """Start reading. `accept` gets each stream that the peer opens."""
        self.streams: dict[int, Stream] = {}
        self.lost = threading.Event()
        self._pipe = pipe
        self._peer = peer
        self._silence_limit = silence_limit
        self._accept = accept
        self._numbers = count(1)
        self._write_lock = threading.Lock()
        self._last_heard = time.time()
        for work in (self._read_frames, self._send_heartbeats, self._close_on_silence):
            threading.Thread(target=work, daemon=True).start()

    def open(self, request: object) -> Stream:
        """Open a stream whose first value is the request."""
        number = next(self._numbers)
        stream = Stream(self, number)
        self.streams[number] = stream
        self.write(_FrameKind.OPEN, number, values.pack(request))
        return stream

    def send_log(self, text: str) -> None:
        """Add text to the peer's debug log."""
        with suppress(LostError):
            self.write(_FrameKind.LOG, 0, text.encode(errors="backslashreplace"))

    def write(self, kind: _FrameKind, number: int, data: bytes = b"") -> None:
        """Send one frame, or raise LostError."""
        try:
            with self._write_lock:
                self._pipe.write(_HEADER.pack(kind, number, len(data)) + data)
        except (OSError, EOFError, ValueError):  # A closed file raises ValueError.
            self.close()
        if self.lost.is_set():
            raise self._make_lost_error()

    def close(self) -> None:
        if self.lost.is_set():
            return
        self.lost.set()
        for stream in list(self.streams.values()):
            stream.end(self._make_lost_error())
        self._pipe.close()

    def _make_lost_error(self) -> LostError:
        return LostError(f"the connection to {self._peer} was lost")

    def _read_exactly(self, size: int) -> bytes:
        pieces = []
        while size:
            data = self._pipe.read(min(size, 2**20))
            if not data:
                raise EOFError
            pieces.append(data)
            size -= len(data)
            self._last_heard = time.time()
        return b"".join(pieces)

    def _read_frames(self) -> None:
        try:
            with suppress(OSError, EOFError):  # Every stream learns of the loss.
                while True:
                    kind, number, size = _HEADER.unpack(self._read_exactly(_HEADER.size))
                    self._dispatch(kind, number, self._read_exactly(size))
        finally:
            self.close()

    def _dispatch(self, kind: int, number: int, data: bytes) -> None:
        if kind == _FrameKind.LOG:
            log.debug("%s: %s", self._peer, printable(data.decode(errors="replace").rstrip()))
            return
        if kind == _FrameKind.OPEN and self._accept:
            self.streams[number] = Stream(self, number)
            self._accept(self.streams[number])
        if stream := self.streams.get(number):
            stream.receive_frame(kind, data)

    def _send_heartbeats(self) -> None:
        with suppress(LostError):
            while not self.lost.wait(_HEARTBEAT_SECONDS):
                self.write(_FrameKind.HEARTBEAT, 0)

    def _close_on_silence(self) -> None:
        # This uses the wall clock, which goes on while a laptop sleeps.
        while not self.lost.wait(1):
            if time.time() - self._last_heard > self._silence_limit:
                self.close()
