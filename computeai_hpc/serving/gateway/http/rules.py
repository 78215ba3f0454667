"""The ways in which the HTTP server treats one kind of deployment differently from another."""

from collections.abc import Callable
from typing import NamedTuple


class HttpRules(NamedTuple):
    """How errors are written, whether answers come piece by piece, and whether WebSockets are let through."""

    encode_error: Callable[[int, str], bytes]  # This makes an error's body from its status and its message.
    streams_every_answer: bool
    accepts_websockets: bool
    openai_routes: tuple[bytes, ...] = ()  # On these, errors are written as OpenAI's clients read them.
