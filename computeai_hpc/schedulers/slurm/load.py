"""How busy the cluster is now: two queries."""

import re
from collections import Counter
from collections.abc import Mapping

import msgspec

from computeai_hpc.schedulers.slurm import commands

_USABLE = ("idle", "mix", "alloc", "comp", "plnd")


class Pool(msgspec.Struct, frozen=True):
    """The GPUs of one type in one partition; or, with no type, its nodes that have none."""

    partition: str
    gpu_type: str | None
    total: int
    free: int
    down: int


def _gpus(gres: str) -> Counter[str]:
    found = re.findall(r"(?:^|,)gpu:(?:([^:,]+):)?(\d+)(?=,|$)", re.sub(r"\(null\):|\([^)]*\)", "", gres))
    return Counter({name or "gpu": int(count) for name, count in found})


def parse_pools(text: str) -> list[Pool]:
    totals: dict[tuple[str, str | None], list[int]] = {}
    for line in filter(None, text.splitlines()):
        partition, state, gres, used = line.split("|")[:4]
        usable = state.startswith(_USABLE) and not state.endswith(("*", "$"))
        taken = _gpus(used)
        amounts: dict[str | None, tuple[int, int]] = {name: (count, taken[name]) for name, count in _gpus(gres).items()}
        for name, (count, busy) in (amounts or {None: (1, not state.startswith("idle"))}).items():
            sums = totals.setdefault((partition, name), [0, 0, 0])
            for position, amount in enumerate((count, (count - busy) * usable, count * (not usable))):
                sums[position] += amount
    return [Pool(partition, name, *sums) for (partition, name), sums in totals.items()]


def pools(environ: Mapping[str, str]) -> list[Pool]:
    fields = "--Format=PartitionName:|,StateCompact:|,Gres:|,GresUsed:|,NodeList:"
    return parse_pools(commands.run(["sinfo", "--noheader", "--Node", fields], environ))


def waiting(environ: Mapping[str, str]) -> dict[str, int]:
    """Everybody's jobs, by partition."""
    lines = commands.run(["squeue", "--noheader", "--array", "--states=PENDING", "--format=%P"], environ)
    return Counter(re.findall(r"[^,\s]+", lines))
