"""Many streams of values over one pipe, so that one login serves calls, files, tunnels and terminals."""

import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from queue import SimpleQueue
from typing import Any

from computeai_hpc.client.remote.rpc import values
from computeai_hpc.client.remote.rpc.values import Failure
from computeai_hpc.client.remote.ssh.transports import Pipe
from computeai_hpc.errors import UnreachableError

MARK = b"\n@@computeai "  # what comes before it is a banner, or a start-up file's chatter
_HEAD = struct.Struct("<BII")
_OPEN, _VALUE, _TAKEN, _END, _BEAT = range(5)
_WINDOW = 2**24  # bytes that a stream may send ahead of its reader
_BEAT_EVERY = 5
_MOST_CHATTER = 2**22


class LostError(UnreachableError):
    pass


class EndedError(Exception):
    """The other side has closed the stream."""


def read_marked(pipe: Pipe) -> str:
    """The rest of the next marked line. Its writer then waits, so nothing after it is read too soon."""
    heard = b"\n"
    while b"\n" not in (rest := heard.partition(MARK)[2]):
        if not (data := pipe.read(2**16)) or len(heard) > _MOST_CHATTER:
            raise pipe.failure()
        heard += data
    return rest.partition(b"\n")[0].decode(errors="replace")


class Stream:
    def __init__(self, mux: "Mux", number: int) -> None:
        self._mux, self._number = mux, number
        self._inbox, self._room = SimpleQueue[bytes | None](), threading.Condition()
        self._ahead = self._taken = 0
        self._ending: Exception | None = None

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def put(self, value: object) -> None:
        data = values.pack(value)
        with self._room:
            self._room.wait_for(lambda: self._ahead < _WINDOW or self._ending)
            if self._ending:
                raise self._ending
            self._ahead += len(data)
        self._mux.write(_VALUE, self._number, data)

    def get(self) -> Any:
        if (data := self._inbox.get()) is None:
            self._inbox.put(None)
            raise self._ending or EndedError()
        self._taken += len(data)
        if self._taken > _WINDOW // 8:
            taken, self._taken = self._taken, 0
            self._mux.write(_TAKEN, self._number, taken.to_bytes(8))
        return values.unpack(data)

    def close(self, failure: Failure | None = None) -> None:
        if self._mux.streams.pop(self._number, None):
            self.end(EndedError())
            with suppress(LostError):
                self._mux.write(_END, self._number, values.pack(failure))

    def end(self, reason: Exception) -> None:
        with self._room:
            self._ending = self._ending or reason
            self._room.notify_all()
        self._inbox.put(None)

    def hear(self, kind: int, data: bytes) -> None:
        if kind == _TAKEN:
            with self._room:
                self._ahead -= int.from_bytes(data)
                self._room.notify_all()
        elif kind == _END:
            self._mux.streams.pop(self._number, None)
            self.end(failure.error if (failure := values.unpack(data)) else EndedError())
        else:
            self._inbox.put(data)


class Mux:
    """Its reader never writes and never waits for a stream, so the two ends cannot block each other."""

    def __init__(
        self, pipe: Pipe, name: str, silent_after: float, accept: Callable[[Stream], object] | None = None
    ) -> None:
        self.streams: dict[int, Stream] = {}
        self.lost = threading.Event()
        self._pipe, self._name, self._silent_after, self._accept = pipe, name, silent_after, accept
        self._numbers, self._writing, self._heard = count(1), threading.Lock(), time.time()
        for work in (self._read, self._beat, self._watch):
            threading.Thread(target=work, daemon=True).start()

    def _loss(self) -> LostError:
        return LostError(f"the connection to {self._name} was lost")

    def open(self, *request: object) -> Stream:
        number = next(self._numbers)
        stream = self.streams[number] = Stream(self, number)
        self.write(_OPEN, number, values.pack(request))
        return stream

    def write(self, kind: int, number: int, data: bytes = b"") -> None:
        try:
            with self._writing:
                self._pipe.write(_HEAD.pack(kind, number, len(data)) + data)
        except (OSError, EOFError, ValueError):
            self.close()
        if self.lost.is_set():
            raise self._loss()

    def _exactly(self, size: int) -> bytes:
        pieces = []
        while size:
            if not (data := self._pipe.read(min(size, 2**20))):
                raise EOFError
            pieces.append(data)
            size, self._heard = size - len(data), time.time()
        return b"".join(pieces)

    def _read(self) -> None:
        try:
            with suppress(OSError, EOFError):
                while True:
                    kind, number, size = _HEAD.unpack(self._exactly(_HEAD.size))
                    data = self._exactly(size)
                    if kind == _OPEN and self._accept:
                        self.streams[number] = Stream(self, number)
                        self._accept(self.streams[number])
                    if stream := self.streams.get(number):
                        stream.hear(kind, data)
        finally:
            self.close()

    def _beat(self) -> None:
        with suppress(LostError):
            while not self.lost.wait(_BEAT_EVERY):
                self.write(_BEAT, 0)

    def _watch(self) -> None:
        # By the wall clock, which goes on while a laptop sleeps.
        while not self.lost.wait(1):
            if time.time() - self._heard > self._silent_after:
                self.close()

    def close(self) -> None:
        if not self.lost.is_set():
            self.lost.set()
            for stream in list(self.streams.values()):
                stream.end(self._loss())
            self._pipe.close()
