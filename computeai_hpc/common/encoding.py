"""The one place where the bytes of a user's file become text."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from computeai_hpc.errors import InputError

NAME_THE_ENCODING = "--encoding with its code page, such as cp1252, cp1251 or shift_jis; or save it as UTF-8"
SAVE_AS_UTF8 = "save it as UTF-8"


def check(encoding: str | None) -> None:
    """Raise InputError unless Python knows this text encoding."""
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(f'there is no encoding "{encoding}"', fix="a name such as cp1252 or shift_jis") from None


@contextmanager
def opened(file: Any, name: str, encoding: str | None = None, fix: str = NAME_THE_ENCODING) -> Iterator[IO[str]]:
    """Read a buffered binary file as UTF-8, as its byte-order mark says, or else in the encoding that was named.

    A code page is never guessed, since the same bytes are good text in several.
    """
    check(encoding)
    detected = json.detect_encoding(file.peek(4)[:4])  # It gives plain "utf-8" where the first bytes show nothing.
    chosen = encoding if encoding and detected == "utf-8" else detected
    try:
        yield io.TextIOWrapper(file, chosen, newline="")
    except UnicodeError:
        raise InputError(f"{name} is not {encoding or 'UTF-8'} text", fix=fix) from None


def decode(data: bytes, name: str, encoding: str | None = None, fix: str = NAME_THE_ENCODING) -> str:
    """Decode the contents of the file called `name`, by the rules of `opened`."""
    with opened(io.BufferedReader(io.BytesIO(data)), name, encoding, fix) as file:
        return file.read()
