"""The CPUs, memory and time of a job: those asked for, or else its GPUs' share of a node. Pure."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind, Partition
from computeai_hpc.cluster.site.policy import Policy
from computeai_hpc.common.units import MEGABYTE, format_duration, parse_duration, parse_size, plural, slurm_size
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning.partitions import ImpossibleError, Placement
from computeai_hpc.spec.job import flag

DEFAULT_SECONDS = 4 * 3600
MemoryPer = Literal["node", "cpu", "gpu"]
_MEMORY_OPTIONS: dict[str, MemoryPer] = {"mem": "node", "mem_per_cpu": "cpu", "mem_per_gpu": "gpu"}
_ONE_THREAD = re.compile(r"--(hint[= ]+nomultithread|threads-per-core[= ]+1)\b")


@dataclass
class Layout:
    ranks: int
    nodes: int | None
    ranks_per_node: int | None
    gpus: int
    gpus_per_node: int | None

    @property
    def fewest_nodes(self) -> int:
        return self.nodes or 1


def _longest(partitions: list[Partition]) -> float:
    return max((partition.max_seconds or math.inf for partition in partitions), default=math.inf)


class Shares:
    def __init__(self, placement: Placement, layout: Layout, policy: Policy) -> None:
        self._placement = placement
        self._layout = layout
        self._policy = policy
        self._spec = placement.spec
        self._profile = placement.profile
        self._kinds = placement.kinds(layout.gpus_per_node)
        self._partitions = placement.defaults_from
        flags = [*(self._spec.sbatch or []), *(self._spec.srun or [])]
        self._counts_cores = self._profile.counts_cores or any(map(_ONE_THREAD.match, flags))

    def _share(self, of: Callable[[NodeKind], int]) -> int | None:
        """Return a GPU's share on the node where that is least, so that the default rules out no node."""
        with_gpus = [kind for kind in self._kinds if kind.gpus_of(None)] if self._layout.gpus else []
        return min((of(kind) // kind.shares(self._placement.gpu_type) for kind in with_gpus), default=None)

    def _least(self, limit: Callable[[Partition], int | None], *others: float | None) -> int | None:
        least = min(filter(None, [*map(limit, self._partitions), *others]), default=None)
        return None if least is None else int(least)

    def _allowed_by_qos(self, resource: str) -> float | None:
        """Return how much the QOS allows for each GPU, such that it also leaves room for the user's other GPUs."""
        layout = self._layout
        allowed = []
        for qos in self._placement.qos_limits(self._partitions):
            if resource in qos.per_job:
                allowed.append(qos.per_job[resource] / layout.gpus)
            if resource in qos.per_user:
                allowed.append(qos.per_user[resource] / max(layout.gpus, qos.per_user.get("gpu", 0)))
            if resource in qos.per_node:
                allowed.append(qos.per_node[resource] / math.ceil(layout.gpus / layout.fewest_nodes))
        return min(allowed, default=None)

    def _usable_cpus(self, kind: NodeKind) -> int:
        return kind.cpus // kind.threads if self._counts_cores else kind.cpus

    def cpus(self) -> int | None:
        """Return the CPUs for each rank."""
        ranks = self._layout.ranks_per_node or 1
        flavor_cpus = self._placement.flavor.cpus
        asked = self._spec.cpus_per_task or (flavor_cpus and max(1, flavor_cpus // ranks))
        if not asked:
            return self._default_cpus()
        most = max((kind.cpus for kind in self._kinds), default=None)
        if most and asked * ranks > most:
            title = f"no node in {self._placement.where} has {asked * ranks} CPUs"
            detail = f"That is {plural(ranks, 'rank')} of {asked}; the largest has {most}."
            usable = max(map(self._usable_cpus, self._kinds))
            raise ImpossibleError(title, detail, f"--cpus-per-task {max(1, usable // ranks)}")
        return asked

    def _default_cpus(self) -> int | None:
        layout = self._layout
        share = self._share(lambda kind: kind.cpus)
        site_decides = not self._profile.cpu_share or self._policy.lock_on("cpus_per_task")
        if not share or site_decides or any(partition.cpus_per_gpu for partition in self._partitions):
            return None
        gpus = layout.gpus_per_node or 1
        per_gpu = min(share, self._allowed_by_qos("cpu") or share)
        on_node = self._least(lambda partition: partition.max_cpus_per_node, per_gpu * gpus) or 1
        # Slurm gives out whole cores, so a part of one would be taken from the next GPU's share.
        threads = max(kind.threads for kind in self._kinds)
        cores = max(1, on_node // threads)
        on_node = cores if self._counts_cores else cores * threads
        if self._profile.cpus_per_gpu:
            on_node = min(on_node, self._profile.cpus_per_gpu * gpus)
        ranks = math.ceil(layout.ranks / layout.fewest_nodes) if layout.gpus_per_node else 1
        return max(1, min(on_node // ranks, self._policy.ceiling("cpus_per_task") or on_node))

    def memory(self, cpus: int | None) -> tuple[int | None, MemoryPer]:
        asked = {key: text for key in _MEMORY_OPTIONS if (text := getattr(self._spec, key))}
        if len(asked) > 1:
            raise InputError(f"{' and '.join(map(flag, asked))} cannot be used together", fix="keep one of them")
        if not asked:
            return self._default_memory(cpus)
        key, text = asked.popitem()
        if not self._profile.memory_flags:
            detail = "Memory there follows from the number of CPUs."
            raise InputError(f"{self._profile.site} refuses {flag(key)}", detail, "--cpus-per-task instead")
        megabytes = math.ceil(parse_size(text, flag(key)) / MEGABYTE)
        most = max((kind.memory_mb for kind in self._kinds), default=megabytes)
        if megabytes > most and self._placement.cluster.tracks_memory:
            title = f"no node in {self._placement.where} has {slurm_size(megabytes)} of memory"
            raise ImpossibleError(title, f"The largest has {slurm_size(most)}.", f"--mem {slurm_size(most)}")
        return megabytes, _MEMORY_OPTIONS[key]

    def _default_memory(self, cpus: int | None) -> tuple[int | None, MemoryPer]:
        layout, placement = self._layout, self._placement
        share = self._share(lambda kind: kind.memory_mb)
        is_ours = self._profile.memory_flags and placement.cluster.tracks_memory and not self._policy.lock_on("mem")
        if not share or not is_ours or any(partition.sets_memory for partition in self._partitions):
            return None, "node"
        gpus = layout.gpus_per_node or 1
        wanted = min(share, self._allowed_by_qos("mem") or share) * gpus
        if cpus:
            cpus_on_node = cpus * (layout.ranks_per_node or 1)
        else:
            cpus_by_site = (self._least(lambda partition: partition.cpus_per_gpu) or 0) * gpus
            cpus_on_node = max(cpus_by_site, layout.ranks_per_node or 1)
        # Memory beyond MaxMemPerCPU would make Slurm add CPUs, and charge for them.
        by_cpus = (self._least(lambda partition: partition.max_memory_per_cpu) or 0) * cpus_on_node
        ceiling = (self._policy.ceiling("mem") or 0) // MEGABYTE // (1 if layout.gpus_per_node else layout.gpus)
        least = self._least(lambda partition: partition.max_memory_per_node, wanted, by_cpus, ceiling)
        return least, "node" if layout.gpus_per_node else "gpu"

    def _default_seconds(self) -> int | None:
        ceiling = self._policy.ceiling("time")
        if not self._placement.is_known:
            return ceiling
        of_qos = [qos.max_seconds for qos in self._placement.qos_limits(self._partitions)]
        return int(min(filter(None, [DEFAULT_SECONDS, _longest(self._partitions), ceiling, *of_qos])))

    def seconds(self) -> int | None:
        placement = self._placement
        asked = self._spec.time
        if asked is None:
            return self._default_seconds()
        seconds = parse_duration(asked, "--time")
        longest = _longest(placement.partitions)
        if seconds > longest and not placement.may_exceed_partition:
            limit = format_duration(longest)
            raise ImpossibleError(
                f"--time {asked} is over the limit of {placement.where}",
                f"The limit is {limit}. Slurm might accept the job, and would never start it.",
                f"--time {limit} --total-time {format_duration(seconds)}, which goes on in slices",
            )
        return seconds
