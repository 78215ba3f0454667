"""Arrays between two Pythons, whatever their versions of numpy."""

import json
from typing import Any, Sequence

import numpy


def _describe(array: Any) -> "list[Any]":
    strings = [item.hex() for item in array.flat] if array.dtype == object else None
    return [array.dtype.str, array.shape, strings]


def send(link: Any, arrays: Sequence[Any] = (), error: str = "") -> None:
    """Write a line of JSON that describes the arrays and holds any strings, and then the bytes of the numbers."""
    link.write(json.dumps([error, [_describe(array) for array in arrays]]).encode() + b"\n")
    for array in arrays:
        if array.dtype != object and array.size:
            link.write(numpy.ascontiguousarray(array).data)
    link.flush()


def receive(link: Any) -> "tuple[str, list[Any]]":
    """Return the error and the arrays that `send` has written. Raise EOFError if the other end has gone."""
    line = link.readline()
    if not line:
        raise EOFError
    (error, described) = json.loads(line)
    arrays = []
    for dtype, shape, strings in described:
        array = numpy.empty(shape, dtype)
        if strings is not None:
            array.flat[:] = [bytes.fromhex(text) for text in strings]
        elif array.size and link.readinto(array.data) < array.nbytes:
            raise EOFError
        arrays.append(array)
    return error, arrays
