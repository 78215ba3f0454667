"""What every server of ours needs from its event loop: a port, and tasks that are not collected."""

import asyncio
import errno
import socket
import zlib
from collections.abc import Coroutine
from typing import Any

_PORTS = range(10_000, 20_000)
_tasks: set[asyncio.Task[Any]] = set()


def in_background(work: Coroutine[Any, Any, Any]) -> None:
    """Start a task, and hold a reference to it so that it is not collected."""
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)


def usual_port(seed: str, step: int = 0) -> int:
    """Return the port that belongs to this seed, or the port `step` places after that one."""
    return _PORTS[(zlib.crc32(seed.encode()) + step) % len(_PORTS)]


def bind(host: str, seed: str) -> socket.socket:
    """Listen on the seed's usual port, or on the next free one, so that an address tends to survive a restart."""
    for step in range(200):
        try:
            return socket.create_server((host, usual_port(seed, step)), backlog=1024)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return socket.create_server((host, 0), backlog=1024)
