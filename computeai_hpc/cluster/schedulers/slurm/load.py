"""How busy the cluster is now."""

import math
import re
from collections import Counter
from collections.abc import Mapping

import msgspec

from computeai_hpc.cluster.schedulers.slurm import commands, tres
from computeai_hpc.cluster.schedulers.slurm.discovery import gres_of, node_kind, rows_of

_USABLE = ("idle", "mix", "alloc", "comp", "plnd")


class GpuPool(msgspec.Struct, frozen=True):
    """The GPUs of one type in one partition; or, with no type, its nodes that have none."""

    partition: str
    gpu_type: str | None
    total: int
    free: int
    down: int


def _gpus(gres: str) -> Counter[str]:
    return Counter({name or "gpu": count for name, count in gres_of(gres, "gpu")})


def parse_pools(text: str) -> list[GpuPool]:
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
    return [GpuPool(partition, name, *sums) for (partition, name), sums in totals.items()]


def pools(environ: Mapping[str, str]) -> list[GpuPool]:
    fields = "--Format=PartitionName:|,StateCompact:|,Gres:|,GresUsed:|,NodeList:"
    return parse_pools(commands.run(["sinfo", "--noheader", "--Node", fields], environ))


def waiting(environ: Mapping[str, str]) -> dict[str, int]:
    """Everybody's jobs, by partition."""
    lines = commands.run(["squeue", "--noheader", "--array", "--states=PENDING", "--format=%P"], environ)
    return Counter(re.findall(r"[^,\s]+", lines))


class FreeNode(msgspec.Struct, frozen=True):
    partitions: tuple[str, ...]
    features: tuple[str, ...]
    is_idle: bool
    free: tres.Amounts


def _free(row: dict[str, str]) -> FreeNode:
    kind, taken = node_kind(row), tres.parse(row.get("AllocTRES", ""))
    busy, gpus = dict(gres_of(row.get("GresUsed", ""), "gpu")), kind.gpus_of(None)
    free = {"cpu": kind.cpus - taken.get("cpu", 0), "mem": kind.memory_mb - float(row.get("AllocMem", 0))}
    whole = sum(count - busy.get(name, 0) for name, count in kind.gpus)
    # A GPU is given either whole or in shares. GresUsed counts shares only where accounting does not.
    in_shares = 0
    for share in ("shard", "mps"):
        if gpus and (each := sum(count for _, count in gres_of(row.get("Gres", ""), share)) / gpus):
            used = taken.get(share) or sum(count for _, count in gres_of(row.get("GresUsed", ""), share))
            free[share], in_shares = whole * each - used, in_shares + math.ceil(used / each)
    free["gpu"] = whole - in_shares
    free |= {f"gpu:{name.lower()}": min(free["gpu"], count - busy.get(name, 0)) for name, count in kind.gpus if name}
    return FreeNode(kind.partitions, kind.features, not taken, {name: max(0, n) for name, n in free.items()})


def free_nodes(environ: Mapping[str, str]) -> list[FreeNode]:
    rows = rows_of(commands.run(["scontrol", "--oneliner", "--details", "show", "node"], environ), "NodeName")
    return [
        _free(row)
        for row in rows
        if re.fullmatch(r"(IDLE|MIXED)(\+(CLOUD|DYNAMIC\w*|PLANNED|POWER\w+))*", row["State"])
    ]
