"""The site's flavors, each with its price and how many could start now."""

import math
from pathlib import Path

import msgspec

from computeai_hpc.cluster import costs, query_cache, quota
from computeai_hpc.cluster.schedulers.slurm import load
from computeai_hpc.cluster.schedulers.slurm.load import FreeNode
from computeai_hpc.cluster.site.profile import Flavor
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import flavors, plan
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Resources


class Offered(Flavor, frozen=True, kw_only=True):
    name: str
    price: float | None = None  # for an hour
    currency: str = ""
    could_start: int | None = None
    note: str = ""


def _on_free_nodes(site: Site, asked: Resources) -> int:
    cluster = site.cluster()
    partitions = cluster.partitions_for(asked.partition)
    features = {name for name in (asked.constraint or "").split("&") if any(name in k.features for k in cluster.nodes)}
    needs = {name: amount for name, amount in quota.needs([asked]).items() if amount and name not in ("jobs", "node")}
    if not cluster.tracks_memory:
        needs.pop("mem", None)
    counts = [
        (node, int(min(node.free.get(name, 0) // amount for name, amount in needs.items())))
        for node in query_cache.answer(site, "free-nodes", list[FreeNode], lambda: load.free_nodes(site.environ))
        if any(p.name in node.partitions for p in partitions) and features <= set(node.features)
    ]
    if partitions and all(partition.whole_nodes for partition in partitions):
        return sum(node.is_idle and count > 0 for node, count in counts)
    return sum(count for _, count in counts)


def _within_quota(site: Site, asked: Resources) -> float:
    if not site.cluster().enforces_limits:
        return math.inf
    every, needs = quota.known(site), quota.needs([asked])
    limits = quota.list_for_account(every, asked.account or quota.default_account(every) or "", asked.partition)
    return min(
        (one.left // needs[one.resource] for one in limits if one.kind == "at once" and needs.get(one.resource)),
        default=math.inf,
    )


def offered(site: Site, folder: Path) -> list[Offered]:
    settings, found = plan.settings_for(site, folder, site.environ), []
    site.create_workspace()
    for name, flavor in site.profile.flavors.items():
        one = Offered(name=name, **msgspec.structs.asdict(flavor))
        try:
            spec = flavors.combined(settings, JobSpec(flavor=name, nodes=1, command=["true"]))
            asked = plan.resources(site, settings, spec).allocation
            quota.check_partitions(site, asked)
        except InputError as error:
            found.append(msgspec.structs.replace(one, could_start=0, note=error.title))
            continue
        if site.scheduler.has_compute_nodes:
            free, allowed = _on_free_nodes(site, asked), _within_quota(site, asked)
            note = f"there is room for {free}, but not in your quota" * (allowed < free)
            one = msgspec.structs.replace(one, could_start=int(min(free, allowed)), note=note)
        if site.profile.prices:
            one = msgspec.structs.replace(one, price=costs.most_hourly(site, asked), currency=site.profile.currency)
        found.append(one)
    return found
