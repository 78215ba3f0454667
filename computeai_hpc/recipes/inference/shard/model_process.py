"""The process that holds the model, in the user's Python, as seen from the job's own process."""

import json
import os
import pickle
import signal
import socket
import subprocess
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.recipes.inference.shard.examples import Arrays
from computeai_hpc.serving.gateway.triton.workers import KEEP_MEMORY
from computeai_hpc.storage.file_formats.arrays import Array

_PICKLE_PROTOCOL = 4
_BATCHES_PER_PREPARER = 2  # scripts/computeai_preparers.py has room for so many.
_VARIABLES = {
    **KEEP_MEMORY,
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


class ModelFaultError(ComputeAIError):
    """The model, its GPU or its file system has failed, and no row is to blame."""


class BatchReply(NamedTuple):
    """What became of one batch. The outputs are those of the rows that were not refused."""

    outputs: Arrays
    refused: dict[int, str]
    error: str | None = None
    trace: str = ""
    has_crashed: bool = False


def _pack_item(item: object) -> bytes | str:
    if isinstance(item, Path):
        return str(item)
    return item if isinstance(item, bytes) else str(item).encode()


def _pack(array: Array) -> tuple[str, tuple[int, ...], Any]:
    """Return an array as plain values, since the other Python may have another NumPy. Only a path is a str."""
    if array.dtype == object:
        return "object", array.shape, list(map(_pack_item, array.flat))
    return array.dtype.str, array.shape, array.tobytes()


def _unpack(dtype: str, shape: tuple[int, ...], data: Any) -> Array:
    if dtype == "object":
        return numpy.array(data, object).reshape(shape)
    return numpy.frombuffer(data, dtype).reshape(shape)


def _has_row_of_nan(outputs: Arrays) -> bool:
    """Return whether every fraction in the answer to some row is NaN."""
    arrays = [numpy.atleast_1d(array) for array in outputs.values() if array.dtype.kind == "f" and array.size]
    if len({len(array) for array in arrays}) != 1:
        return False
    by_output = [numpy.isnan(array).reshape(len(array), -1).all(axis=1) for array in arrays]
    return bool(numpy.all(by_output, axis=0).any())


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"the model's process was killed by {signal.Signals(-status).name}"
    return f"the model's process exited with status {status}"


class ModelProcess:
    """Sends batches in turn to the processes that prepare them, and gets the model's replies in the same order."""

    def __init__(self, command: list[str], settings: dict[str, Any], preparers: int, variables: dict[str, str]) -> None:
        self.capacity = preparers * _BATCHES_PER_PREPARER
        self._command = command
        self._settings = settings
        self._preparers = preparers
        self._environ = _VARIABLES | variables | os.environ
        self._process: subprocess.Popen[bytes] | None = None
        self._links: list[Connection] = []  # The first is for the settings and the replies.
        self._sent = 0
        self._due = 0
        self._early: deque[BatchReply] = deque()  # These were read to make way for `ask`.
        self._is_loaded = False

    def start(self) -> None:
        """Begin to load the model, unless that has been done."""
        if self._process:
            return
        pairs = [socket.socketpair() for _ in range(self._preparers + 1)]
        theirs = [other.fileno() for _, other in pairs]
        argv = [*self._command, *map(str, theirs)]
        self._process = subprocess.Popen(argv, env=self._environ, pass_fds=theirs, stdin=subprocess.DEVNULL)
        self._links = [Connection(own.detach()) for own, _ in pairs]
        for _, other in pairs:
            other.close()
        # The settings may hold a system prompt, which others on the node could read among the arguments.
        self._write(self._links[0], json.dumps(self._settings).encode())
        self._sent = 0
        self._is_loaded = False

    @staticmethod
    def _write(link: Connection, data: bytes) -> None:
        with suppress(ConnectionError):  # A process has crashed, which the next reply will say.
            link.send_bytes(data)

    def stop(self) -> None:
        """End the model's process. Those that prepare for it end with their links."""
        for link in self._links:
            link.close()
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process = None

    def _read_message(self) -> dict[str, Any]:
        assert self._process is not None
        try:
            message: dict[str, Any] = pickle.loads(self._links[0].recv_bytes())
        except (EOFError, OSError):
            return {"error": _describe_exit(self._process.wait()), "has_crashed": True}
        if message.get("is_fatal"):
            raise ModelFaultError(message["error"], message["trace"])
        return message

    def wait_until_loaded(self) -> None:
        self.start()
        if self._is_loaded:
            return
        message = self._read_message()
        if "error" in message:
            raise ModelFaultError(f"the model does not load: {message['error']}", message.get("trace", ""))
        self._is_loaded = True

    def send(self, given: Arrays) -> None:
        """Send a batch. The caller keeps the number of batches without a reply within `capacity`."""
        self.wait_until_loaded()
        link = self._links[1 + self._sent % self._preparers]
        self._sent += 1
        self._due += 1
        self._write(link, pickle.dumps({name: _pack(array) for name, array in given.items()}, _PICKLE_PROTOCOL))

    def _read_reply(self) -> None:
        message = self._read_message()
        outputs = {name: _unpack(*packed) for name, packed in message.pop("outputs", {}).items()}
        reply = BatchReply(outputs, message.pop("refused", {}), **message)
        if _has_row_of_nan(outputs):  # A GPU that has gone wrong may raise no error.
            reply = BatchReply({}, {}, "the model's answer is all NaN")
        count = self._due if reply.has_crashed else 1
        self._early.extend([reply] * count)
        self._due -= count
        if reply.has_crashed:
            self.stop()

    def receive(self) -> BatchReply:
        """Return the reply to the oldest batch that was sent. A crash is the reply to all that were on their way."""
        if not self._early:
            self._read_reply()
        return self._early.popleft()

    def ask(self, given: Arrays) -> BatchReply:
        """Return the reply to a batch while no other is on its way, so that a crash is this batch's own."""
        while self._due:
            self._read_reply()
        self.send(given)
        self._read_reply()
        return self._early.pop()
