"""The CPUs, memory and time of a job: those asked for, or else its GPUs' share of a node. Pure."""

import math
import re
from collections.abc import Callable, Iterable

from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind, Partition
from computeai_hpc.cluster.site.policy import Policy
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.units import MEGABYTE, format_duration, parse_duration, parse_size, plural, slurm_size
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning.partitions import ImpossibleError, Placement
from computeai_hpc.jobs.planning.ranks import Layout
from computeai_hpc.spec.job import JobSpec, flag
from computeai_hpc.spec.plan import MemoryPer

DEFAULT_SECONDS = 4 * 3600
_MEMORY_OPTIONS: dict[str, MemoryPer] = {"mem": "node", "mem_per_cpu": "cpu", "mem_per_gpu": "gpu"}
_ONE_THREAD = re.compile(r"--(hint[= ]+nomultithread|threads-per-core[= ]+1)\b")


def find_longest_time(partitions: list[Partition]) -> float:
    """Return the longest time limit of these partitions in seconds, which is infinite if one has none."""
    return max((partition.max_seconds or math.inf for partition in partitions), default=math.inf)


def counts_cores(spec: JobSpec, profile: Profile) -> bool:
    """Return whether the job's --cpus-per-task counts cores, and not their threads."""
    flags = [*(spec.sbatch or []), *(spec.srun or [])]
    return profile.counts_cores or any(map(_ONE_THREAD.match, flags))


def _find_least(limits: Iterable[float | None]) -> int | None:
    """Return the least of some limits, of which None and 0 mean no limit."""
    least = min(filter(None, limits), default=None)
    return None if least is None else int(least)


class Shares:
    """Chooses the CPUs, the memory and the time of a job whose ranks have been laid out."""

    def __init__(self, placement: Placement, layout: Layout, policy: Policy) -> None:
        self._placement = placement
        self._layout = layout
        self._policy = policy
        self._spec = placement.spec
        self._profile = placement.profile
        self._kinds = placement.list_kinds(layout.gpus_per_node)
        self._partitions = placement.partitions_for_defaults
        self._counts_cores = counts_cores(self._spec, self._profile)

    def _find_gpu_share(self, resource: str, amount_on: Callable[[NodeKind], int]) -> float | None:
        """Return how much of a resource goes with each GPU, or None for a job without GPUs.

        This is a GPU's share on the node where that is least, so that the default rules out no node.
        """
        if not self._layout.gpus:
            return None
        gpu_type = self._placement.gpu_type
        shares = [amount_on(kind) // kind.shares(gpu_type) for kind in self._kinds if kind.count_gpus(None)]
        share = min(shares, default=None)
        if not share:
            return None
        return min(share, self._find_qos_share(resource) or share)

    def _find_qos_share(self, resource: str) -> float | None:
        """Return how much the QOS allows for each GPU, such that it also leaves room for the user's other GPUs."""
        layout = self._layout
        allowed = []
        for qos in self._placement.list_qos_limits(self._partitions):
            if resource in qos.per_job:
                allowed.append(qos.per_job[resource] / layout.gpus)
            if resource in qos.per_user:
                allowed.append(qos.per_user[resource] / max(layout.gpus, qos.per_user.get("gpu", 0)))
            if resource in qos.per_node:
                allowed.append(qos.per_node[resource] / math.ceil(layout.gpus / layout.fewest_nodes))
        return min(allowed, default=None)

    def choose_cpus(self) -> int | None:
        """Return the CPUs for each rank, or None to leave them to the site."""
        ranks = self._layout.ranks_per_node or 1
        flavor_cpus = self._placement.flavor.cpus
        if self._spec.cpus_per_task:
            cpus = self._spec.cpus_per_task
        elif flavor_cpus:
            cpus = max(1, flavor_cpus // ranks)
        else:
            return self._choose_default_cpus()
        most = max((kind.cpus for kind in self._kinds), default=None)
        if most and cpus * ranks > most:
            title = f"no node in {self._placement.where} has {cpus * ranks} CPUs"
            detail = f"That is {plural(ranks, 'rank')} of {cpus}; the largest has {most}."
            usable = max(map(self._count_usable_cpus, self._kinds))
            raise ImpossibleError(title, detail, f"--cpus-per-task {max(1, usable // ranks)}")
        return cpus

    def _count_usable_cpus(self, kind: NodeKind) -> int:
        return kind.cpus // kind.threads if self._counts_cores else kind.cpus

    def _site_chooses_cpus(self) -> bool:
        if not self._profile.cpu_share or self._policy.lock_on("cpus_per_task"):
            return True
        return any(partition.cpus_per_gpu for partition in self._partitions)

    def _choose_default_cpus(self) -> int | None:
        layout = self._layout
        per_gpu = self._find_gpu_share("cpu", lambda kind: kind.cpus)
        if not per_gpu or self._site_chooses_cpus():
            return None
        # Where the nodes have different numbers of GPUs, each rank has one GPU, and is counted as if it were alone.
        gpus = layout.gpus_per_node or 1
        ranks = math.ceil(layout.ranks / layout.fewest_nodes) if layout.gpus_per_node else 1
        on_node = self._fit_cpus_to_node(per_gpu * gpus)
        if self._profile.cpus_per_gpu:
            on_node = min(on_node, self._profile.cpus_per_gpu * gpus)
        ceiling = self._policy.ceiling("cpus_per_task") or on_node
        return max(1, min(on_node // ranks, ceiling))

    def _fit_cpus_to_node(self, wanted: float) -> int:
        """Return the most CPUs up to `wanted` that the partitions allow on one node."""
        limits = [partition.max_cpus_per_node for partition in self._partitions]
        allowed = _find_least([wanted, *limits]) or 1
        # Slurm gives out whole cores, so a part of a core would be taken from the next GPU's share.
        threads = max(kind.threads for kind in self._kinds)
        cores = max(1, allowed // threads)
        return cores if self._counts_cores else cores * threads

    def choose_memory(self, cpus: int | None) -> tuple[int | None, MemoryPer]:
        """Return the megabytes, or None to leave them to the site, and what they are counted for."""
        given = [name for name in _MEMORY_OPTIONS if getattr(self._spec, name)]
        if len(given) > 1:
            raise InputError(f"{' and '.join(map(flag, given))} cannot be used together", fix="keep one of them")
        if not given:
            return self._choose_default_memory(cpus)
        name = given[0]
        if not self._profile.memory_flags:
            detail = "Memory there follows from the number of CPUs."
            raise InputError(f"{self._profile.site} refuses {flag(name)}", detail, "--cpus-per-task instead")
        megabytes = math.ceil(parse_size(getattr(self._spec, name), flag(name)) / MEGABYTE)
        most = max((kind.memory_mb for kind in self._kinds), default=megabytes)
        if megabytes > most and self._placement.cluster.tracks_memory:
            title = f"no node in {self._placement.where} has {slurm_size(megabytes)} of memory"
            raise ImpossibleError(title, f"The largest has {slurm_size(most)}.", f"--mem {slurm_size(most)}")
        return megabytes, _MEMORY_OPTIONS[name]

    def _site_chooses_memory(self) -> bool:
        if not self._profile.memory_flags or not self._placement.cluster.tracks_memory or self._policy.lock_on("mem"):
            return True
        return any(partition.sets_memory for partition in self._partitions)

    def _choose_default_memory(self, cpus: int | None) -> tuple[int | None, MemoryPer]:
        layout = self._layout
        per_gpu = self._find_gpu_share("mem", lambda kind: kind.memory_mb)
        if not per_gpu or self._site_chooses_memory():
            return None, "node"
        limits: list[float | None] = [partition.max_memory_per_node for partition in self._partitions]
        limits.append(self._find_memory_for_cpus(cpus))
        ceiling = (self._policy.ceiling("mem") or 0) // MEGABYTE
        if layout.gpus_per_node:
            return _find_least([per_gpu * layout.gpus_per_node, ceiling, *limits]), "node"
        return _find_least([per_gpu, ceiling // layout.gpus, *limits]), "gpu"

    def _find_memory_for_cpus(self, cpus: int | None) -> int | None:
        """Return the most memory on a node within MaxMemPerCPU. Beyond that, Slurm adds CPUs and charges for them."""
        per_cpu = _find_least(partition.max_memory_per_cpu for partition in self._partitions)
        if not per_cpu:
            return None
        ranks = self._layout.ranks_per_node or 1
        if cpus:
            return per_cpu * cpus * ranks
        cpus_per_gpu = _find_least(partition.cpus_per_gpu for partition in self._partitions) or 0
        gpus = self._layout.gpus_per_node or 1
        return per_cpu * max(cpus_per_gpu * gpus, ranks)

    def choose_seconds(self) -> int | None:
        """Return the time limit of one attempt, or None for no limit of ours."""
        placement = self._placement
        typed = self._spec.time
        if typed is None:
            return self._choose_default_seconds()
        seconds = parse_duration(typed, "--time")
        longest = find_longest_time(placement.partitions)
        if seconds > longest and not placement.may_exceed_partition:
            # A strict placement is refused, so that a partition which allows the whole time is tried first.
            if self._spec.time_min and not placement.is_strict and "total_time" not in self._policy.disabled:
                return int(longest)
            limit = format_duration(longest)
            raise ImpossibleError(
                f"--time {typed} is over the limit of {placement.where}",
                f"The limit is {limit}. Slurm might accept the job, and would never start it.",
                f"--time {limit} --total-time {format_duration(seconds)}, which goes on in slices",
            )
        return seconds

    def _choose_default_seconds(self) -> int | None:
        ceiling = self._policy.ceiling("time")
        if not self._placement.is_known:
            return ceiling
        by_qos = [qos.max_seconds for qos in self._placement.list_qos_limits(self._partitions)]
        return _find_least([DEFAULT_SECONDS, find_longest_time(self._partitions), ceiling, *by_qos])
