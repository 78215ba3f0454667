"""How busy the cluster is now."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping

import msgspec

from computeai_hpc.cluster.schedulers.slurm import commands, tres
from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind, node_kind, parse_gres, parse_rows

# In sinfo's short form, the states of a node that takes jobs begin with one of these.
_USABLE = ("idle", "mix", "alloc", "comp", "plnd")
# In scontrol's form, this is the state of a node on which a job could start now.
_HAS_ROOM = r"(IDLE|MIXED)(\+(CLOUD|DYNAMIC\w*|PLANNED|POWER\w+))*"


class GpuPool(msgspec.Struct, frozen=True):
    """The GPUs of one type in one partition. With no type, it counts the partition's nodes that have no GPU."""

    partition: str
    gpu_type: str | None
    total: int
    free: int
    down: int


class FreeNode(msgspec.Struct, frozen=True):
    """A node on which a job could start now, and what it has left."""

    partitions: tuple[str, ...]
    features: tuple[str, ...]
    is_idle: bool
    free: tres.Amounts


def query_pools(environ: Mapping[str, str]) -> list[GpuPool]:
    """Return how many GPUs of each type are free in each partition."""
    fields = "--Format=PartitionName:|,StateCompact:|,Gres:|,GresUsed:|,NodeList:"
    return parse_pools(commands.run(["sinfo", "--noheader", "--Node", fields], environ))


def count_waiting(environ: Mapping[str, str]) -> dict[str, int]:
    """Count everybody's waiting jobs, by partition."""
    lines = commands.run(["squeue", "--noheader", "--array", "--states=PENDING", "--format=%P"], environ)
    return Counter(re.findall(r"[^,\s]+", lines))


def free_nodes(environ: Mapping[str, str]) -> list[FreeNode]:
    """Return the nodes on which a job could start now."""
    rows = parse_rows(commands.run(["scontrol", "--oneliner", "--details", "show", "node"], environ), "NodeName")
    return [_make_free_node(row) for row in rows if re.fullmatch(_HAS_ROOM, row["State"])]


def parse_pools(text: str) -> list[GpuPool]:
    """Add up the output of sinfo, which has a line for each node in each of its partitions."""
    total = Counter[tuple[str, str | None]]()
    free = Counter[tuple[str, str | None]]()
    down = Counter[tuple[str, str | None]]()
    for line in filter(None, text.splitlines()):
        partition, state, gres, gres_used = line.split("|")[:4]
        # A node that does not respond is marked with *, and one in maintenance with $.
        is_usable = state.startswith(_USABLE) and not state.endswith(("*", "$"))
        for gpu_type, count, busy in _count_on_node(state, gres, gres_used):
            total[partition, gpu_type] += count
            if is_usable:
                free[partition, gpu_type] += count - busy
            else:
                down[partition, gpu_type] += count
    return [GpuPool(*pool, total[pool], free[pool], down[pool]) for pool in total]


def _count_on_node(state: str, gres: str, gres_used: str) -> Iterator[tuple[str | None, int, int]]:
    """Yield each type of GPU, how many the node has, and how many are busy. A node with no GPU counts itself."""
    gpus = _count_gpus(gres)
    if not gpus:
        yield None, 1, 0 if state.startswith("idle") else 1
    busy = _count_gpus(gres_used)
    for gpu_type, count in gpus.items():
        yield gpu_type, count, busy.get(gpu_type, 0)


def _count_gpus(gres: str) -> dict[str, int]:
    return {gpu_type or "gpu": count for gpu_type, count in parse_gres(gres, "gpu")}


def _make_free_node(row: dict[str, str]) -> FreeNode:
    kind = node_kind(row)
    allocated = tres.parse(row.get("AllocTRES", ""))
    free = {"cpu": kind.cpus - allocated.get("cpu", 0), "mem": kind.memory_mb - float(row.get("AllocMem", 0))}
    free |= _count_free_gpus(row, kind, allocated)
    is_idle = not allocated
    return FreeNode(kind.partitions, kind.features, is_idle, {name: max(0, amount) for name, amount in free.items()})


def _count_free_gpus(row: dict[str, str], kind: NodeKind, allocated: tres.Amounts) -> tres.Amounts:
    """Return a node's free shares and GPUs. Slurm gives out each GPU either whole or in shares."""
    gres_used = row.get("GresUsed", "")
    busy = dict(parse_gres(gres_used, "gpu"))
    unclaimed = [(gpu_type, count - busy.get(gpu_type, 0)) for gpu_type, count in kind.gpus]
    not_given_whole = sum(count for _, count in unclaimed)
    free: tres.Amounts = {}
    given_in_shares = 0
    for share in ("shard", "mps"):
        shares = _count_gres(row.get("Gres", ""), share)
        if not shares or not kind.count_gpus(None):
            continue
        shares_per_gpu = shares / kind.count_gpus(None)
        # GresUsed counts shares only where accounting does not.
        used = allocated.get(share) or _count_gres(gres_used, share)
        free[share] = not_given_whole * shares_per_gpu - used
        given_in_shares += math.ceil(used / shares_per_gpu)
    free["gpu"] = not_given_whole - given_in_shares
    for gpu_type, count in unclaimed:
        if gpu_type:
            free[f"gpu:{gpu_type.lower()}"] = min(free["gpu"], count)
    return free


def _count_gres(gres: str, name: str) -> int:
    return sum(count for _, count in parse_gres(gres, name))
