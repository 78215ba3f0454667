"""A piece of advice, and the options that it may name. Pure."""

import math
from typing import Literal

import msgspec

from computeai_hpc.common.units import MEGABYTE, slurm_size
from computeai_hpc.jobs.report.evidence import Room

GIGABYTE = 1024 * MEGABYTE


class Advice(msgspec.Struct, frozen=True, kw_only=True):
    kind: Literal["workers", "gpus", "repeated", "memory", "time"]
    title: str
    evidence: str
    options: str  # These are options of `computeai run`, to take the place of the job's own.
    script: str | None = None  # This must change in the script or its arguments.
    workers: int | None = None  # This is the number of loader workers that `script` names.


def size_memory(needed: float, room: Room) -> int | None:
    """Return the whole gigabytes that hold this much, in bytes, or None if the job cannot ask for them."""
    if not room.takes_memory or room.policy.lock_on("mem"):
        return None
    size = room.policy.within("mem", math.ceil(needed / GIGABYTE) * GIGABYTE)
    largest = max((kind.memory_mb * MEGABYTE for kind in room.nodes), default=size)
    return size if needed <= size <= largest else None


def format_memory(size: int) -> str:
    return f"--mem {slurm_size(math.ceil(size / MEGABYTE))}"
