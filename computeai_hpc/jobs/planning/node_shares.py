"""Let the CPUs and the memory of a job that may get several kinds of node follow the node. Pure.

A request has one figure for each, whatever the node. Slurm varies it in two ways only: by the defaults of the partition
in which the job starts, and for a job that takes whole nodes.
"""

import math
import re

from msgspec.structs import replace

from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, NodeKind, Partition
from computeai_hpc.cluster.site.policy import Policy
from computeai_hpc.jobs.planning.partitions import Placement
from computeai_hpc.jobs.planning.shares import counts_cores
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Resources

_ALIKE = 1.05  # Nodes of one model may report slightly different amounts of memory.
_SHARING_FLAGS = re.compile(r"\s*(--overs|-s\b|--exclusive=)")  # sbatch cannot have these beside --exclusive.


def without_partial_defaults(cluster: ClusterFacts, partitions: list[Partition], asked: Resources) -> ClusterFacts:
    """Return the facts without those defaults of the site that the job cannot rely on in all of its partitions."""
    cpus_per_gpu = {partition.cpus_per_gpu for partition in partitions}
    changes: dict[str, object] = {}
    # With --gpus-per-task and defaults that differ, Slurm 22.05 gives a job the wrong number of GPUs.
    if None in cpus_per_gpu or (len(cpus_per_gpu) > 1 and not asked.gpus_per_node):
        changes["cpus_per_gpu"] = None
    if not all(partition.sets_memory for partition in partitions):
        changes["sets_memory"] = False
    return replace(cluster, partitions=[replace(partition, **changes) for partition in cluster.partitions])


def order_by_default_cpus(partitions: list[Partition]) -> list[Partition]:
    """Put the most generous default first. Slurm 22.05 gives no more CPUs than in the first partition that it tries."""
    return sorted(partitions, key=lambda partition: -(partition.cpus_per_gpu or 0))


def follow_node(
    asked: Resources, placement: Placement, kinds: list[NodeKind], policy: Policy
) -> tuple[Resources, list[str]]:
    """Return the request for the smallest share, widened where Slurm can give a larger node's, and a note if not."""
    kinds = [kind for kind in kinds if kind.count_gpus(None) >= (asked.gpus_per_node or 1)]
    if not asked.gpus or not kinds:
        return asked, []
    may_be_whole = _may_take_whole_nodes(asked, placement, kinds)
    fixed = []
    if asked.cpus_per_task is None:
        has_defaults = all(partition.cpus_per_gpu for partition in placement.partitions)
        asked = replace(asked, cpus_follow_node=has_defaults and _may_divide_cpus(asked, placement))
    elif _shares_of_cpus_differ(placement, kinds):
        if may_be_whole and _may_have_all_cpus(asked, placement, kinds, policy):
            asked = replace(asked, whole_nodes=True, cpus_follow_node=True)
        else:
            fixed.append("CPUs")
    if _shares_of_memory_differ(asked, placement.spec, kinds):
        if may_be_whole and _may_have_all_memory(asked, placement, kinds, policy):
            asked = replace(asked, memory_mb=0, memory_per="node")
        else:
            fixed.append("memory")
    return asked, _note_smallest_share(fixed)


def _note_smallest_share(resources: list[str]) -> list[str]:
    if not resources:
        return []
    return [f"On any of its nodes, the job gets the smallest node's share of {' and '.join(resources)}."]


def _may_divide_cpus(asked: Resources, placement: Placement) -> bool:
    """Return whether the ranks can divide a node's CPUs. Those count threads, and srun may count cores."""
    return bool(asked.ranks_per_node) and not counts_cores(placement.spec, placement.profile)


def _shares_of_cpus_differ(placement: Placement, kinds: list[NodeKind]) -> bool:
    """Return whether the job's CPUs are its share, and some of these nodes would give it a larger one."""
    if placement.spec.cpus_per_task or placement.flavor.cpus:
        return False
    return len({kind.cpus // kind.shares(None) for kind in kinds}) > 1


def _shares_of_memory_differ(asked: Resources, spec: JobSpec, kinds: list[NodeKind]) -> bool:
    if not asked.memory_mb or spec.mem or spec.mem_per_cpu or spec.mem_per_gpu:
        return False
    shares = [kind.memory_mb // kind.shares(None) for kind in kinds]
    return max(shares) > min(shares) * _ALIKE


def _may_take_whole_nodes(asked: Resources, placement: Placement, kinds: list[NodeKind]) -> bool:
    """Return whether the job would take nothing from another job with GPUs by having its nodes to itself."""
    if any(map(_SHARING_FLAGS.match, placement.spec.sbatch or [])):
        return False
    if all(kind.shares(None) == asked.gpus_per_node and kind.has_whole_gpus for kind in kinds):
        return True
    # A site that moves jobs may move a small one to shared nodes.
    if placement.cluster.submit_filter or placement.profile.routes_jobs or not placement.partitions:
        return False
    return all(partition.whole_nodes for partition in placement.partitions)


def _may_have_all_cpus(asked: Resources, placement: Placement, kinds: list[NodeKind], policy: Policy) -> bool:
    if placement.profile.cpus_per_gpu or policy.ceiling("cpus_per_task"):
        return False
    if any(partition.max_cpus_per_node for partition in placement.partitions):
        return False
    most = max(kind.cpus for kind in kinds)
    return _qos_allows(asked, placement, "cpu", most) and _may_divide_cpus(asked, placement)


def _may_have_all_memory(asked: Resources, placement: Placement, kinds: list[NodeKind], policy: Policy) -> bool:
    if policy.ceiling("mem"):
        return False
    if any(partition.max_memory_per_node or partition.max_memory_per_cpu for partition in placement.partitions):
        return False
    return _qos_allows(asked, placement, "mem", max(kind.memory_mb for kind in kinds))


def _qos_allows(asked: Resources, placement: Placement, resource: str, on_node: int) -> bool:
    """Return whether the job may have so much of each node, and leave as much for the user's other GPUs."""
    in_job = on_node * (asked.nodes or asked.ranks)
    for qos in placement.list_qos_limits(placement.partitions):
        jobs_at_once = max(1, qos.per_user.get("gpu", 0) / asked.gpus)
        needs = ((qos.per_node, on_node), (qos.per_job, in_job), (qos.per_user, in_job * jobs_at_once))
        if any(needed > limits.get(resource, math.inf) for limits, needed in needs):
            return False
    return True
