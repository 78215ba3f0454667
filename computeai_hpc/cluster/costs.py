"""What resources cost, by the profile's prices for an hour."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from computeai_hpc.cluster import quota
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm import tres
from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.spec.plan import Cost, Plan, Resources


def price_hour(amounts: Mapping[str, float], prices: Mapping[str, float]) -> float:
    """Return the price of these resources for an hour. A GPU whose type has no price costs the price of "gpu"."""
    priced_types = {name: amount for name, amount in amounts.items() if name.startswith("gpu:") and name in prices}
    charged = {name: amounts.get(name, 0) for name in ("cpu", "shard", "mps")} | priced_types
    charged["gpu"] = max(0, amounts.get("gpu", 0) - sum(priced_types.values()))
    charged["mem"] = amounts.get("mem", 0) / 1024  # Memory is counted in MB, and priced by the GB.
    return sum(amount * prices.get(name, 0) for name, amount in charged.items())


def estimate_max_hourly(site: Site, asked: Resources, whole_nodes: bool = False) -> float:
    """Return the most that an hour of this request can cost. Whatever it leaves to Slurm is taken at its dearest."""
    cluster = site.cluster()
    prices = site.profile.prices
    partitions = cluster.partitions_for(asked.partition)
    whole_nodes = whole_nodes or asked.whole_nodes or any(partition.whole_nodes for partition in partitions)
    memory_per_cpu = max((partition.default_memory_per_cpu or 0 for partition in partitions), default=0)
    cpus_per_gpu = max((partition.cpus_per_gpu or 0 for partition in partitions), default=0)
    if asked.cpus_per_task is None and asked.gpus and cpus_per_gpu:
        asked = replace(asked, cpus_per_task=math.ceil(cpus_per_gpu * asked.gpus / asked.ranks))
    costs = []
    for kind in cluster.nodes_in(partitions):
        if asked.gpus and not kind.count_gpus(asked.gpu_type):
            continue
        amounts = _estimate_allocation(asked, kind, whole_nodes, memory_per_cpu)
        for gpu_type in _list_possible_types(asked, kind, site):
            costs.append(price_hour(amounts | {f"gpu:{gpu_type.lower()}": amounts["gpu"]}, prices))
    return max(costs, default=price_hour(quota.count_needs([asked]), prices))


def estimate_max_cost(site: Site, plan: Plan) -> Cost | None:
    """Return the most that all the job's tasks and attempts can cost, or None if that cannot be priced."""
    seconds = plan.recovery.total_seconds if plan.recovery.enabled else plan.allocation.seconds
    if not site.profile.prices or not seconds or not make_scheduler(plan.scheduler).has_accounts:
        return None
    is_exclusive = "--exclusive" in plan.directives
    rate = sum(estimate_max_hourly(site, part, is_exclusive) for part in plan.components or [plan.allocation])
    turns = plan.array.all_turns if plan.array else 1
    minutes = math.ceil(seconds / 60)
    hours = minutes / 60 * turns
    if plan.stopping.budget:
        hours = min(hours, plan.stopping.budget / plan.allocation.gpus / 3600)
    return Cost(hourly=rate, hours=hours, most=rate * hours, currency=site.profile.currency)


def _estimate_allocation(asked: Resources, kind: NodeKind, whole_nodes: bool, memory_per_cpu: int) -> tres.Amounts:
    """Return what Slurm would give the request on this kind of node, without the type of its GPUs."""
    nodes = asked.nodes or asked.ranks
    amounts = {name: amount for name, amount in quota.count_needs([asked]).items() if not name.startswith("gpu:")}
    if whole_nodes:
        amounts["cpu"] = kind.cpus * nodes
        amounts["gpu"] = kind.count_gpus(None) * nodes
    if asked.memory_mb == 0:
        amounts["mem"] = kind.memory_mb * nodes
    elif not amounts["mem"]:
        # With no default for each CPU, Slurm gives a job all the memory of its nodes.
        amounts["mem"] = amounts["cpu"] * memory_per_cpu or kind.memory_mb * nodes
    return amounts


def _list_possible_types(asked: Resources, kind: NodeKind, site: Site) -> list[str]:
    if asked.gpu_type:
        return [asked.gpu_type]
    names = [name for name, _ in kind.gpus] or [""]
    if not asked.gpu_types:
        return names
    if any(other.count_gpus(name) for other in site.cluster().nodes for name in asked.gpu_types):
        return [name for name in names if name.lower() in asked.gpu_types]
    # The site names these types by features or partitions, and its prices may use those names or the GRES.
    is_priced = all(f"gpu:{name}" in site.profile.prices for name in asked.gpu_types)
    return asked.gpu_types if is_priced else [*asked.gpu_types, *names]
