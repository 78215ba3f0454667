"""uvloop and grpcio, which the extra `serve` brings. Everything but gRPC itself works without them."""

import asyncio
from collections.abc import Coroutine
from importlib.util import find_spec
from typing import Any, TypeVar

T = TypeVar("T")


def has_grpc() -> bool:
    """Return whether grpcio is installed."""
    return find_spec("grpc") is not None


def run_event_loop(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on uvloop if that is installed, and otherwise on asyncio's own, slower loop."""
    if find_spec("uvloop") is None:
        return asyncio.run(work)
    import uvloop

    return uvloop.run(work)
