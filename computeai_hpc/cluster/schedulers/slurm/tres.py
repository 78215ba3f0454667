"""Slurm's lists of trackable resources, by short names: cpu, mem (in MB), gpu, gpu:a100, shard, mps."""

import re
from functools import lru_cache

from computeai_hpc.common.units import MEGABYTE, parse_size, slurm_size

Amounts = dict[str, float]


def short(name: str) -> str:
    return name.removeprefix("gres/").lower()


def long(name: str) -> str:
    return name if name in ("cpu", "mem", "node") else f"gres/{name}"


@lru_cache(4096)  # a month's jobs have few shapes
def parse(text: str) -> Amounts:
    """The result is shared, and must not be changed."""
    amounts: Amounts = {}
    for name, number, unit in re.findall(r"([^=,]+)=(\d+(?:\.\d+)?)([KMGTP]?)", text):
        if unit == "P":
            number, unit = str(float(number) * 1024), "T"
        # Slurm abbreviates counts too: 2K is 2048.
        amount = parse_size(number + unit, name) / (MEGABYTE if name == "mem" else 1) if unit else float(number)
        amounts[short(name)] = amount
    return amounts


def label(name: str) -> str:
    kind, _, gpu_type = name.partition(":")
    noun = {"cpu": "CPUs", "mem": "memory", "gpu": "GPUs", "node": "nodes", "shard": "GPU shards"}.get(kind, kind)
    return f"{gpu_type} {noun}".strip()


def shown(name: str, amount: float) -> str:
    return slurm_size(round(amount)) if name == "mem" else f"{round(amount, 1):,g}"
