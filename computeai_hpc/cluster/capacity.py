"""What the cluster has, and how much of it is free."""

import shutil
import time
from contextlib import suppress

import msgspec

from computeai_hpc.cluster.schedulers.slurm import load
from computeai_hpc.cluster.schedulers.slurm.load import GpuPool
from computeai_hpc.cluster.site.site import FACTS_LIFETIME, Site
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError


class ClusterLoad(msgspec.Struct, frozen=True, kw_only=True):
    asked: float = 0
    answered: float | None = None
    pools: list[GpuPool] = []
    waiting: dict[str, int] = {}
    error: str | None = None


class Capacity(msgspec.Struct, frozen=True, kw_only=True):
    load: ClusterLoad | None  # None without Slurm
    workspace: str
    disk_used: int
    disk_size: int
    purge_days: int | None


class SubmitChoices(msgspec.Struct, frozen=True, kw_only=True):
    """The choices for a new job."""

    cluster: str
    gpu_types: dict[str, list[str]]  # by partition
    time_limits: dict[str, int | None]
    default_partition: str | None


def offer(site: Site) -> SubmitChoices:
    cluster = site.cluster(FACTS_LIFETIME)
    site.remember_facts()
    found = {
        p.name: sorted({name for kind in cluster.nodes_in([p]) for name, _ in kind.gpus if name})
        for p in cluster.partitions
    }
    return SubmitChoices(
        cluster=cluster.name,
        gpu_types={name: list(site.profile.gpu_types) or types for name, types in found.items()},
        time_limits={partition.name: partition.max_seconds for partition in cluster.partitions},
        default_partition=next((partition.name for partition in cluster.partitions if partition.default), None),
    )


def _load(site: Site, cached_only: bool) -> ClusterLoad:
    """Two queries at half the queue's pace, so that both together stay within the site's interval."""
    path = site.cached("load")
    known = files.read_if_whole(path, ClusterLoad) or ClusterLoad()
    if cached_only or abs(time.time() - known.asked) < 2 * site.query_interval:
        return known
    known = msgspec.structs.replace(known, asked=time.time())
    with suppress(OSError):  # so that other windows do not ask meanwhile
        files.replace(path, known)
    try:
        known = ClusterLoad(
            asked=known.asked, answered=time.time(), pools=load.pools(site.environ), waiting=load.waiting(site.environ)
        )
    except ComputeAIError as error:
        known = msgspec.structs.replace(known, error=error.detail or error.title)
    with suppress(OSError):
        files.replace(path, known)
    return known


def capacity(site: Site, cached_only: bool) -> Capacity:
    root = site.create_workspace().root
    disk = shutil.disk_usage(root)
    return Capacity(
        load=_load(site, cached_only) if site.scheduler.has_queue else None,
        workspace=str(root),
        disk_used=disk.used,
        disk_size=disk.used + disk.free,
        purge_days=site.profile.purge_days,
    )
