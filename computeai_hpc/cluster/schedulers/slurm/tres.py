"""Slurm's lists of trackable resources, by short names: cpu, mem (in MB), gpu, gpu:a100, shard, mps."""

import re
from functools import lru_cache

from computeai_hpc.common.units import MEGABYTE, parse_size, slurm_size

Amounts = dict[str, float]
_NOUNS = {"cpu": "CPUs", "mem": "memory", "gpu": "GPUs", "node": "nodes", "shard": "GPU shards"}


def to_short_name(name: str) -> str:
    """Turn Slurm's name for a resource, such as gres/gpu, into ours."""
    return name.removeprefix("gres/").lower()


def to_slurm_name(name: str) -> str:
    """Turn our name for a resource, such as gpu, into Slurm's."""
    return name if name in ("cpu", "mem", "node") else f"gres/{name}"


@lru_cache(4096)  # A month's jobs have few shapes.
def parse(text: str) -> Amounts:
    """Parse a list such as cpu=4,mem=8G,gres/gpu=1. The result is shared, and must not be changed."""
    return {
        to_short_name(name): _parse_amount(name, number, unit)
        for name, number, unit in re.findall(r"([^=,]+)=(\d+(?:\.\d+)?)([KMGTP]?)", text)
    }


def _parse_amount(name: str, number: str, unit: str) -> float:
    if not unit:
        return float(number)
    size = f"{float(number) * 1024}T" if unit == "P" else number + unit
    # Slurm abbreviates counts too: 2K is 2048.
    amount = parse_size(size, name)
    return amount / MEGABYTE if name == "mem" else float(amount)


def describe(name: str) -> str:
    """Return the noun for a resource, such as "a100 GPUs"."""
    kind, _, gpu_type = name.partition(":")
    return f"{gpu_type} {_NOUNS.get(kind, kind)}".strip()


def describe_hours(name: str) -> str:
    """Return the noun for hours of a resource, such as "GPU hours"."""
    return f"{describe(name).removesuffix('s')} hours"


def format_amount(name: str, amount: float) -> str:
    """Return an amount of a resource as text, with a unit for memory."""
    if name == "mem":
        return slurm_size(round(amount))
    return f"{round(amount, 1):,g}"
