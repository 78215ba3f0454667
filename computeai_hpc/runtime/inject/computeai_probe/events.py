"""The probe's link to the supervisor: orders come in one file, and each process appends events to its own.

runtime/probe_events/ has the other end, and defines the fields of both.
"""

from __future__ import annotations

import functools
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ORDERS = os.environ.get("COMPUTEAI_PROBE", "")
FOLDER = os.path.join(os.path.dirname(_ORDERS), "probe")


def _number(*names: str) -> int | None:
    """Return the value of the first of these variables that holds a number."""
    for name in names:
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return None


def rank() -> int:
    """Return this process's rank, from whichever launcher's variables are set."""
    if "RANK" not in os.environ and "LOCAL_RANK" in os.environ and "NODE_RANK" in os.environ:
        # Lightning tells the ranks that it starts only their place on the node.
        ranks_per_node = world_size() // (_number("COMPUTEAI_RANKS") or 1)
        node = _number("NODE_RANK") or 0
        return node * ranks_per_node + (_number("LOCAL_RANK") or 0)
    return _number("RANK", "COMPUTEAI_RANK", "SLURM_PROCID", "LOCAL_RANK") or 0


def world_size() -> int:
    return _number("WORLD_SIZE", "COMPUTEAI_RANKS", "SLURM_STEP_NUM_TASKS") or 1


@functools.lru_cache(maxsize=None)
def orders() -> dict[str, Any]:
    """Return the supervisor's orders. probe_events/events.py describes their fields."""
    import json

    with open(_ORDERS, "rb") as file:
        found: dict[str, Any] = json.load(file)
    return found


def write(event: str, **fields: object) -> None:
    """Append an event. The file is closed each time, since that is when NFS shows it to other hosts."""
    import json

    line = json.dumps({"event": event, "time": time.time(), **fields})
    path = f"{FOLDER}/{rank()}-{os.uname().nodename}-{os.getpid()}.jsonl"
    try:
        with open(path, "ab", buffering=0) as file:
            # The first newline keeps a line that a full disk cut short from spoiling this one.
            file.write(f"\n{line}\n".encode())
    except OSError:
        pass  # Training goes on when the disk is full.


def log(text: str) -> None:
    """Put one line in the rank's log."""
    if sys.stderr:
        print("computeai:", " ".join(text.split())[:400], file=sys.stderr, flush=True)
