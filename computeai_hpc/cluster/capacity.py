"""What the cluster has, and how much of it is free."""

import shutil
import time

import msgspec

from computeai_hpc.cluster import query_cache
from computeai_hpc.cluster.schedulers.slurm import load
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, Partition
from computeai_hpc.cluster.schedulers.slurm.load import GpuPool
from computeai_hpc.cluster.site.site import FACTS_LIFETIME, Site
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError


class ClusterLoad(msgspec.Struct, frozen=True, kw_only=True):
    """How busy the cluster is. After an error, the numbers are those of the last answer."""

    asked: float = 0
    answered: float | None = None
    pools: list[GpuPool] = []
    waiting: dict[str, int] = {}
    error: str | None = None


class Capacity(msgspec.Struct, frozen=True, kw_only=True):
    """The cluster's load, and the space on the workspace's disk."""

    load: ClusterLoad | None  # It is None without Slurm.
    workspace: str
    disk_used: int
    disk_size: int
    purge_days: int | None


class SubmitChoices(msgspec.Struct, frozen=True, kw_only=True):
    """The choices for a new job."""

    cluster: str
    gpu_types: dict[str, list[str]]  # Those of each partition.
    time_limits: dict[str, int | None]
    default_partition: str | None


def offer(site: Site) -> SubmitChoices:
    """Return the partitions, GPU types and time limits that a form for a new job offers."""
    cluster = site.cluster(FACTS_LIFETIME)
    site.remember_facts()
    return SubmitChoices(
        cluster=cluster.name,
        gpu_types={partition.name: _list_gpu_types(site, cluster, partition) for partition in cluster.partitions},
        time_limits={partition.name: partition.max_seconds for partition in cluster.partitions},
        default_partition=next((partition.name for partition in cluster.partitions if partition.default), None),
    )


def capacity(site: Site, cached_only: bool) -> Capacity:
    """Return the cluster's load and the workspace's disk space. If `cached_only`, Slurm is not asked."""
    root = site.create_workspace().root
    disk = shutil.disk_usage(root)
    return Capacity(
        load=_read_load(site, cached_only) if site.scheduler.has_queue else None,
        workspace=str(root),
        disk_used=disk.used,
        disk_size=disk.used + disk.free,
        purge_days=site.profile.purge_days,
    )


def _list_gpu_types(site: Site, cluster: ClusterFacts, partition: Partition) -> list[str]:
    if site.profile.gpu_types:
        return list(site.profile.gpu_types)
    return sorted({name for kind in cluster.nodes_in([partition]) for name, _ in kind.gpus if name})


def _read_load(site: Site, cached_only: bool) -> ClusterLoad:
    path = site.cached("load")
    cached = files.read_if_whole(path, ClusterLoad) or ClusterLoad()
    # The load takes two queries, so it is asked for at half the queue's pace.
    if cached_only or abs(time.time() - cached.asked) < 2 * site.query_interval:
        return cached
    # The time is stored first, so that other windows do not ask meanwhile.
    cached = msgspec.structs.replace(cached, asked=time.time())
    query_cache.store(path, cached)
    try:
        latest = ClusterLoad(
            asked=cached.asked,
            answered=time.time(),
            pools=load.query_pools(site.environ),
            waiting=load.count_waiting(site.environ),
        )
    except ComputeAIError as error:
        latest = msgspec.structs.replace(cached, error=error.detail or error.title)
    query_cache.store(path, latest)
    return latest
