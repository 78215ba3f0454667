"""What resources cost, by the profile's prices for an hour."""

import math
from collections.abc import Mapping

from computeai_hpc.cluster import quota
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm import tres
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.spec.plan import Cost, Plan, Resources


def hourly(amounts: Mapping[str, float], prices: Mapping[str, float]) -> float:
    """A GPU whose type has a price costs that, and any other the price of "gpu"."""
    typed = {name: amount for name, amount in amounts.items() if name.startswith("gpu:") and name in prices}
    counted = {name: amounts.get(name, 0) for name in ("cpu", "shard", "mps")}
    counted |= typed | {"gpu": max(0, amounts.get("gpu", 0) - sum(typed.values())), "mem": amounts.get("mem", 0) / 1024}
    return sum(amount * prices.get(name, 0) for name, amount in counted.items())


def most_hourly(site: Site, asked: Resources, whole_nodes: bool = False) -> float:
    """Whatever the request leaves to Slurm is taken at its dearest."""
    cluster, prices, amounts = site.cluster(), site.profile.prices, quota.needs([asked])
    partitions = cluster.partitions_for(asked.partition)
    kinds = [kind for kind in cluster.nodes_in(partitions) if not asked.gpus or kind.gpus_of(asked.gpu_type)]
    nodes, costs = asked.nodes or asked.ranks, []
    per_cpu = max((partition.default_memory_per_cpu or 0 for partition in partitions), default=0)
    for kind in kinds:
        own: tres.Amounts = {name: amount for name, amount in amounts.items() if not name.startswith("gpu:")}
        if whole_nodes or any(partition.whole_nodes for partition in partitions):
            own |= {"cpu": kind.cpus * nodes, "gpu": kind.gpus_of(None) * nodes}
        own["mem"] = own["mem"] or own["cpu"] * per_cpu or kind.memory_mb * nodes
        types = [asked.gpu_type] if asked.gpu_type else [name for name, _ in kind.gpus] or [""]
        costs += [hourly(own | {f"gpu:{name.lower()}": own["gpu"]}, prices) for name in types]
    return max(costs, default=hourly(amounts, prices))


def most(site: Site, plan: Plan) -> Cost | None:
    """Of all its tasks and attempts. None where nothing has a price."""
    seconds = plan.recovery.total_seconds if plan.recovery.enabled else plan.allocation.seconds
    if not site.profile.prices or not seconds or not make_scheduler(plan.scheduler).has_accounts:
        return None
    rate = sum(
        most_hourly(site, part, "--exclusive" in plan.directives) for part in plan.components or [plan.allocation]
    )
    hours = math.ceil(seconds / 60) / 60 * (len(plan.array.tasks) if plan.array else 1)
    return Cost(hourly=rate, hours=hours, most=rate * hours, currency=site.profile.currency)
