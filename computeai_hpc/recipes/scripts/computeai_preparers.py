"""Read and decode batches in forked processes, while the model runs. Runs in the user's Python, 3.8 or newer.

A batch's arrays reach the model through a file in memory that has no name, which both processes have open.
"""

import errno
import io
import mmap
import os
import pickle
import signal
import sys
import tempfile
import traceback
from itertools import cycle
from multiprocessing import Pipe
from typing import Any, Callable, Iterator, NamedTuple

import numpy
from computeai_stages import BadInputError, describe_exception

Batch = Any
Message = Any
_SLOTS = 2  # The job's own process never has more batches on their way to one preparer.
_ALIGNMENT = 64
_LARGEST_FILE = 2**30
_FAULTS_OF_A_FILE = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class UnreadableError(Exception):
    """The file system has failed, which is no fault of a row's."""


class Preparer(NamedTuple):
    pid: int
    results: Any
    slots: "Iterator[int]"


def describe_error(error: Exception) -> Message:
    """Return the reply for an error that is being handled."""
    text = describe_exception(error)
    if isinstance(error, BadInputError):
        text = str(error) or text
    reply = {"error": text, "trace": traceback.format_exc()}
    return {**reply, "is_fatal": True} if isinstance(error, UnreadableError) else reply


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > _LARGEST_FILE:
                raise BadInputError("the file is over 1 GB")
            return file.read()
    except OSError as error:
        if error.errno not in _FAULTS_OF_A_FILE:
            raise UnreadableError(str(error)) from error
        # This is no BadInputError, since the control row must show that the other files are still there.
        raise OSError(f"the file cannot be read: {error.strerror}") from None


def _unpack(dtype: str, shape: Any, data: Any) -> Any:
    if dtype != "object":
        return numpy.frombuffer(data, dtype).reshape(shape).copy()
    items = [_read_file(item) if isinstance(item, str) else item for item in data]
    return numpy.array(items, object).reshape(shape)


def _select(given: Batch, rows: "list[int]") -> Batch:
    return {name: array[rows] for name, array in given.items()}


def _prepare_sound_rows(prepare: Callable[[Batch], Any], given: Batch) -> Message:
    """Prepare the rows that are not refused, and give the reason for each of the others."""
    try:
        return {"prepared": prepare({name: array.copy() for name, array in given.items()})}
    except BadInputError:
        rows = list(range(len(next(iter(given.values())))))
    refused = {}
    for row in rows:
        try:
            prepare(_select(given, [row]))
        except BadInputError as error:
            refused[row] = str(error) or "the model refuses it"
    if len(refused) == len(rows):
        return {"refused": refused}
    return {"refused": refused, "prepared": prepare(_select(given, [row for row in rows if row not in refused]))}


class _TensorPickler(pickle.Pickler):
    """Pickles PyTorch's tensors as NumPy's arrays, which need no copy."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and value.layout == torch.strided and value.dtype != torch.bfloat16:
            return _to_tensor, (value.detach().contiguous().numpy(),)
        return NotImplemented


def _to_tensor(array: Any) -> Any:
    return sys.modules["torch"].from_numpy(array)


def _store(message: Message, slot: int) -> "list[tuple[int, int]]":
    """Write a message to a slot, and return where its pickle and its arrays begin and end."""
    buffers: list[Any] = []
    head = io.BytesIO()
    _TensorPickler(head, 5, buffer_callback=buffers.append).dump(message)
    spans = []
    with open(slot, "r+b", closefd=False) as file:
        start = 0
        for data in (head.getbuffer(), *(buffer.raw() for buffer in buffers)):
            file.seek(start)
            file.write(data)
            spans.append((start, start + len(data)))
            start += len(data) + -len(data) % _ALIGNMENT
    return spans


def _fetch(spans: "list[tuple[int, int]]", slot: int) -> Message:
    memory = memoryview(mmap.mmap(slot, 0))
    head, *buffers = (memory[start:end] for start, end in spans)
    return pickle.loads(head, buffers=buffers)


def _serve(prepare: Callable[[Batch], Any], requests: Any, results: Any, slots: "list[int]") -> None:
    if "torch" in sys.modules:  # The parent's threads do not exist here, and each preparer has one CPU.
        sys.modules["torch"].set_num_threads(1)
    for slot in cycle(slots):
        packed = pickle.loads(requests.recv_bytes())
        try:
            given = {name: _unpack(*array) for name, array in packed.items()}
            spans = _store(_prepare_sound_rows(prepare, given), slot)
        except Exception as error:
            spans = _store(describe_error(error), slot)
        results.send(spans)


def _make_slot() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("batch")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _fork(prepare: Callable[[Batch], Any], requests: Any, foreign: "list[Any]") -> Preparer:
    slots = [_make_slot() for _ in range(_SLOTS)]
    reader, writer = Pipe(duplex=False)
    pid = os.fork()
    if pid:
        writer.close()
        requests.close()
        return Preparer(pid, reader, cycle(slots))
    try:
        # A process's end is noticed only if no other holds its links.
        for link in (reader, *foreign):
            link.close()
        _serve(prepare, requests, writer, slots)
    finally:
        os._exit(1)


def _receive_in_turn(preparers: "list[Preparer]") -> "Iterator[Message]":
    for preparer in cycle(preparers):
        try:
            spans = preparer.results.recv()
        except EOFError:
            status = os.waitpid(preparer.pid, 0)[1]
            how = f"was killed by {signal.Signals(os.WTERMSIG(status)).name}" if os.WIFSIGNALED(status) else "exited"
            yield {"error": f"the process that decodes it {how}", "has_crashed": True}
            return
        yield _fetch(spans, next(preparer.slots))


def start(prepare: Callable[[Batch], Any], requests: "list[Any]", replies: Any) -> "Iterator[Message]":
    """Fork a preparer for each link, and return their results in the order in which the links get their batches."""
    preparers: list[Preparer] = []
    for own in requests:
        others = [link for link in requests if link is not own]
        preparers.append(_fork(prepare, own, [replies, *others, *(preparer.results for preparer in preparers)]))
    return _receive_in_turn(preparers)
