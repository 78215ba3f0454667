"""Arrays between two Pythons, whatever their versions of numpy."""

import json
import socket
from typing import Any, NamedTuple, Sequence

import numpy

_BUFFER_BYTES = 2**22  # A large batch then passes with few switches between the two processes.


class BatchFrame(NamedTuple):
    """The inputs or the outputs of one batch, or the reason why there are none."""

    arrays: "list[Any]"
    error: str = ""
    is_bad_input: bool = False


def open_link(connection: socket.socket) -> Any:
    """Return a connection as the file that the other functions take."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return connection.makefile("rwb")


def _describe(parts: Sequence[Any]) -> "list[Any]":
    first = parts[0]
    shape = [sum(map(len, parts)), *first.shape[1:]] if len(parts) > 1 else first.shape
    lengths = [len(item) for part in parts for item in part.flat] if first.dtype == object else None
    return [first.dtype.str, shape, lengths]


def send_joined(link: Any, arrays: Sequence[Sequence[Any]]) -> None:
    """Write arrays that are each given in parts. They arrive joined along the first dimension, which saves a copy."""
    link.write(json.dumps([list(map(_describe, arrays)), "", False]).encode() + b"\n")
    for parts in arrays:
        for part in parts:
            if part.dtype == object:
                link.writelines(part.flat)
            elif part.size:
                link.write(numpy.ascontiguousarray(part).data)
    link.flush()


def send(link: Any, arrays: Sequence[Any] = ()) -> None:
    """Write a line of JSON that describes the arrays, and then their bytes."""
    send_joined(link, [[array] for array in arrays])


def send_error(link: Any, error: str, is_bad_input: bool) -> None:
    link.write(json.dumps([[], error, is_bad_input]).encode() + b"\n")
    link.flush()


def _read_array(link: Any, dtype: str, shape: "list[int]", lengths: "list[int] | None") -> Any:
    array = numpy.empty(shape, dtype)
    if lengths is None:
        if array.size and link.readinto(array.data) < array.nbytes:
            raise EOFError
        return array
    for place, length in enumerate(lengths):
        item = link.read(length)
        if len(item) < length:
            raise EOFError
        array.flat[place] = item
    return array


def receive(link: Any) -> BatchFrame:
    """Return the next frame. Raise EOFError if the other end has gone."""
    line = link.readline()
    if not line:
        raise EOFError
    (described, error, is_bad_input) = json.loads(line)
    return BatchFrame([_read_array(link, *description) for description in described], error, is_bad_input)
