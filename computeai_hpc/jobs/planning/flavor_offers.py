"""The site's flavors, each with its price and how many could start now."""

import math
from pathlib import Path

import msgspec

from computeai_hpc.cluster import costs, query_cache, quota
from computeai_hpc.cluster.schedulers.slurm import load
from computeai_hpc.cluster.schedulers.slurm.load import FreeNode
from computeai_hpc.cluster.site.profile import Flavor
from computeai_hpc.cluster.site.settings import Settings
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import flavors, plan
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Resources


class Offered(Flavor, frozen=True, kw_only=True):
    """A flavor as `computeai flavors` shows it."""

    name: str
    price: float | None = None  # This is the price of one hour.
    currency: str = ""
    could_start: int | None = None
    note: str = ""


def _find_free_nodes(site: Site, asked: Resources) -> list[FreeNode]:
    """Return the nodes that are in the job's partitions and have its features."""
    cluster = site.cluster()
    partitions = {partition.name for partition in cluster.partitions_for(asked.partition)}
    # A feature that no node has is left to the site's submit filter.
    known_features = {feature for kind in cluster.nodes for feature in kind.features}
    features = known_features.intersection((asked.constraint or "").split("&"))
    nodes = query_cache.answer(site, "free-nodes", list[FreeNode], lambda: load.free_nodes(site.environ))
    return [node for node in nodes if partitions.intersection(node.partitions) and features.issubset(node.features)]


def _count_fitting(node: FreeNode, asked: Resources, tracks_memory: bool) -> int:
    """Return how many such jobs the free part of a node could hold."""
    ignored = {"jobs", "node"}
    if not tracks_memory:
        ignored.add("mem")
    needs = {name: amount for name, amount in quota.count_needs([asked]).items() if amount and name not in ignored}
    return int(min(node.free.get(name, 0) // amount for name, amount in needs.items()))


def _count_room(site: Site, asked: Resources) -> int:
    """Return how many such jobs could start on the nodes as they are now."""
    cluster = site.cluster()
    partitions = cluster.partitions_for(asked.partition)
    gives_whole_nodes = bool(partitions) and all(partition.whole_nodes for partition in partitions)
    room = 0
    for node in _find_free_nodes(site, asked):
        count = _count_fitting(node, asked, cluster.tracks_memory)
        if not gives_whole_nodes:
            room += count
        elif node.is_idle and count > 0:
            room += 1
    return room


def _count_within_quota(site: Site, asked: Resources) -> float:
    """Return how many more such jobs the user's limits allow at once."""
    if not site.cluster().enforces_limits:
        return math.inf
    associations = quota.read_associations(site)
    account = asked.account or quota.default_account(associations) or ""
    needs = quota.count_needs([asked])
    most = math.inf
    for limit in quota.list_for_account(associations, account, asked.partition):
        if limit.kind == "at once" and needs.get(limit.resource):
            most = min(most, limit.left // needs[limit.resource])
    return most


def _make_offer(site: Site, settings: Settings, name: str, flavor: Flavor) -> Offered:
    offer = Offered(name=name, **msgspec.structs.asdict(flavor))
    try:
        spec = flavors.combine_options(settings, JobSpec(flavor=name, nodes=1))
        asked = plan.resources(site, settings, spec).allocation
        quota.check_partitions(site, asked)
    except InputError as error:
        return msgspec.structs.replace(offer, could_start=0, note=error.title)
    if site.scheduler.has_compute_nodes:
        room = _count_room(site, asked)
        allowed = _count_within_quota(site, asked)
        offer = msgspec.structs.replace(offer, could_start=int(min(room, allowed)))
        if allowed < room:
            offer = msgspec.structs.replace(offer, note=f"there is room for {room}, but not in your quota")
    if site.profile.prices:
        offer = msgspec.structs.replace(
            offer, price=costs.estimate_max_hourly(site, asked), currency=site.profile.currency
        )
    return offer


def offered(site: Site, folder: Path) -> list[Offered]:
    """Return each of the site's flavors, as a job from this folder would get it."""
    settings = plan.read_settings(site, folder, site.environ)
    site.create_workspace()
    return [_make_offer(site, settings, name, flavor) for name, flavor in site.profile.flavors.items()]
