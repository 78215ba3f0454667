"""Other requests for the same job, which might start sooner, and what the user would give up for each."""

from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, Partition, is_slice
from computeai_hpc.common.units import Gpus, format_duration, plural, round_up_to_minutes
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Plan, Resources

_SHORTEST_DIVISIBLE_TIME = 1200
_USUAL_SLICE = 1800


class Alternative(NamedTuple):
    """A change to a job's options."""

    change: JobSpec
    trade: str  # This says what the change costs.
    # Slurm's test looks at only one partition of a list, so it is given only what the change adds.
    added: JobSpec | None = None


def propose(spec: JobSpec, plan: Plan, cluster: ClusterFacts) -> list[Alternative]:
    """Return the alternatives, with the kinds taking turns, since only the first few are tried."""
    kinds = [_add_partitions(plan, cluster), _allow_slices(plan)]
    if not plan.roles:
        kinds += [_add_gpu_types(spec, plan.allocation, cluster), _halve_nodes(plan.allocation)]
    return list(filter(None, chain(*zip_longest(*kinds))))


def _add_partitions(plan: Plan, cluster: ClusterFacts) -> Iterator[Alternative]:
    asked = (plan.components or [plan.allocation])[0]
    present = cluster.partitions_for(asked.partition)
    if len(plan.components) > 1 or not present:
        return
    for partition in cluster.partitions:
        if partition.open and partition not in present and _may_help(asked, partition, present, cluster):
            names = ",".join(each.name for each in (*present, partition))
            trade = _describe_partition(partition, present)
            yield Alternative(JobSpec(partition=names), trade, JobSpec(partition=partition.name))


def _may_help(asked: Resources, partition: Partition, present: list[Partition], cluster: ClusterFacts) -> bool:
    """Return whether a partition allows the job, and has other nodes for it or puts it ahead on the same ones."""
    if partition.max_seconds and (asked.seconds or 0) > partition.max_seconds:
        return False
    if partition.max_nodes and (asked.nodes or 0) > partition.max_nodes:
        return False
    kinds = cluster.nodes_in([partition])
    if all(partition.priority_tier <= other.priority_tier for other in present):
        # Slurm's test overlooks the jobs that wait for the same nodes in another partition.
        kinds = [kind for kind in kinds if kind not in cluster.nodes_in(present)]
    if asked.gpus:
        return any(kind.count_gpus(asked.gpu_type) >= (asked.gpus_per_node or 1) for kind in kinds)
    return bool(kinds)


def _describe_partition(partition: Partition, present: list[Partition]) -> str:
    is_safe_now = all(other.preempt_mode == "OFF" for other in present)
    if is_safe_now and partition.preempt_mode != "OFF":
        return f"It can be preempted in {partition.name}."
    return f"It may run in {partition.name}, on that partition's nodes and terms."


def _allow_slices(plan: Plan) -> Iterator[Alternative]:
    seconds = plan.allocation.seconds or 0
    if seconds < _SHORTEST_DIVISIBLE_TIME or plan.allocation.min_seconds or not plan.recovery.enabled:
        return
    if plan.kind.is_service or len(plan.components) > 1:
        return
    minimum = min(_USUAL_SLICE, round_up_to_minutes(seconds // 4))
    trade = "It then runs in slices and waits again for each, so its script must save and resume."
    yield Alternative(JobSpec(time_min=format_duration(minimum)), trade)


def _add_gpu_types(spec: JobSpec, asked: Resources, cluster: ClusterFacts) -> Iterator[Alternative]:
    present = [asked.gpu_type] if asked.gpu_type else asked.gpu_types
    if not present:
        return
    kinds = cluster.nodes_in(cluster.partitions_for(spec.partition)) if spec.partition else cluster.nodes
    names = (name for kind in kinds for name, count in kind.gpus if count >= (asked.gpus_per_node or 1))
    for name in dict.fromkeys(names):
        if name and name.lower() not in map(str.lower, present) and not is_slice(name):
            trade = f"It may get {name} GPUs, which can be slower or have less memory."
            yield Alternative(JobSpec(gpu_types=",".join([*present, name])), trade, JobSpec(gpu_types=name))


def _halve_nodes(asked: Resources) -> Iterator[Alternative]:
    if not asked.gpus_per_node or not asked.nodes or asked.nodes < 2:
        return
    nodes = asked.nodes // 2
    change = JobSpec(nodes=nodes, gpus_per_node=str(Gpus(asked.gpus_per_node, asked.gpu_type)))
    gpus = plural(nodes * asked.gpus_per_node, "GPU")
    yield Alternative(change, f"With {gpus} in place of {asked.gpus}, it trains more slowly and on a smaller batch.")
