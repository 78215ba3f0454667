"""From what was asked for to nodes, ranks, CPUs and memory. Pure. Only the certainly impossible is refused."""

import math
import os
from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, NodeKind, QosLimits
from computeai_hpc.cluster.site.policy import Policy
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common import log
from computeai_hpc.common.units import Gpus, format_duration, plural
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning.partitions import ImpossibleError, Placement
from computeai_hpc.jobs.planning.ranks import Layout, lay_out
from computeai_hpc.jobs.planning.shares import Shares
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Resources

MAX_LOCAL_RANKS = 256


class ChosenResources(NamedTuple):
    """What to ask the scheduler for, with notes on the choices that were made."""

    allocation: Resources
    notes: list[str]


def resolve(spec: JobSpec, launcher: str, profile: Profile, policy: Policy, cluster: ClusterFacts) -> ChosenResources:
    """Return what to ask Slurm for. Raise ImpossibleError for what this cluster cannot give."""
    refusal = None
    # The profile's partitions are tried twice: first within all of their limits, then within those that nothing lifts.
    for is_strict in (True, False):
        for placement in _place_in_preferred(spec, profile, cluster):
            placement.is_strict = is_strict
            try:
                return _fit(placement, launcher, policy)
            except ImpossibleError as error:
                refusal = error
    if refusal:
        raise refusal
    try:
        return _fit(Placement(spec, profile, cluster), launcher, policy)
    except ImpossibleError as error:
        if not cluster.submit_filter:
            raise
        # Some filters move a long or large job to another partition.
        allocation, notes = _fit(Placement(spec, profile, cluster, trusts_filter=True), launcher, policy)
        note = f"Unless this site moves the job, it will never start: {error.title}. Try: {error.fix}"
        return ChosenResources(allocation, [*notes, note])


def _list_preferred_partitions(spec: JobSpec, profile: Profile, cluster: ClusterFacts) -> list[str]:
    if spec.partition:
        return []
    names = [name for name in profile.partitions if cluster.partition(name)]
    # Where Slurm knows no types of GPU, the partitions are named after them.
    gpu_type = (spec.gpus or spec.gpus_per_node or "").rpartition(":")[0].lower()
    return [name for name in names if gpu_type in name] or names


def _place_in_preferred(spec: JobSpec, profile: Profile, cluster: ClusterFacts) -> list[Placement]:
    """Place a job that names no partition in each of the profile's that is for its kind, with GPUs or without."""
    placements = []
    for name in _list_preferred_partitions(spec, profile, cluster):
        try:
            placement = Placement(msgspec.structs.replace(spec, partition=name), profile, cluster)
        except ImpossibleError as error:
            log.debug("the partition %s is passed over: %s", name, error.title)
            continue
        if any(bool(kind.gpus) == placement.wants_gpus for kind in placement.list_kinds()):
            placements.append(placement)
    return placements


def _fit(placement: Placement, launcher: str, policy: Policy) -> ChosenResources:
    """Fit the job to the nodes of one placement."""
    layout = lay_out(placement, launcher)
    placement.choose_qos(layout.fewest_nodes, layout.gpus)
    if placement.is_known:
        _check_nodes(placement, layout)
    elif not placement.cluster.version:
        _check_local_ranks(layout)
    _check_architecture(placement, layout)
    shares = Shares(placement, layout, policy)
    cpus = shares.choose_cpus()
    memory_mb, memory_per = shares.choose_memory(cpus)
    allocation = Resources(
        ranks=layout.ranks,
        nodes=layout.nodes,
        ranks_per_node=layout.ranks_per_node,
        gpus=layout.gpus,
        gpus_per_node=layout.gpus_per_node,
        gpu_type=placement.gpu_type,
        other_gres=placement.other_gres,
        cpus_per_task=cpus,
        memory_mb=memory_mb,
        memory_per=memory_per,
        seconds=shares.choose_seconds(),
        partition=placement.partition,
        account=placement.account,
        qos=placement.qos,
        constraint=placement.constraint,
    )
    return ChosenResources(allocation, [*placement.notes, *_note_qos_limits(placement, allocation)])


def _find_exceeded_limit(qos: QosLimits, asked: Resources) -> str | None:
    """Return the limit of this QOS that the job is over."""
    gpus = min(qos.per_job.get("gpu", math.inf), qos.per_user.get("gpu", math.inf))
    if asked.gpus > gpus:
        return plural(int(gpus), "GPU")
    if qos.max_seconds and (asked.seconds or 0) > qos.max_seconds:
        return format_duration(qos.max_seconds)
    return None


def _note_qos_limits(placement: Placement, asked: Resources) -> list[str]:
    """Warn of a job that Slurm would keep waiting. It is not refused, since a site may give it another QOS."""
    limits = [_find_exceeded_limit(qos, asked) for qos in placement.list_qos_limits(placement.partitions)]
    if limits and all(limits):
        return [f"The job's QOS allows {limits[0]}, so it may never start. Ask for less, or give another --qos."]
    return []


def _check_local_ranks(layout: Layout) -> None:
    if layout.ranks > MAX_LOCAL_RANKS:
        detail = f"Without Slurm the limit is {MAX_LOCAL_RANKS}."
        raise InputError(f"{layout.ranks} ranks are too many for one machine", detail, "--ntasks 2")


def _check_nodes(placement: Placement, layout: Layout) -> None:
    """Refuse more nodes than there are, or than the partition and the QOS allow."""
    kinds = placement.list_kinds(layout.gpus_per_node)
    if not kinds:
        return
    needed = _count_needed_nodes(placement, layout, kinds)
    most = _count_allowed_nodes(placement, kinds)
    if needed <= most:
        return
    title = f"a job in {placement.where} cannot have {plural(needed, 'node')}"
    fix = f"--nodes {most}"
    if layout.gpus:
        title += f" with {Gpus(layout.gpus_per_node or 1, placement.gpu_type)} GPUs"
    if layout.gpus and placement.gpu_flag == "--gpus":
        most_gpus = most * max(kind.count_gpus(placement.gpu_type) for kind in kinds)
        fix = f"--gpus {Gpus(most_gpus, placement.gpu_type)}"
    raise ImpossibleError(title, f"The most is {most}.", fix)


def _count_needed_nodes(placement: Placement, layout: Layout, kinds: list[NodeKind]) -> int:
    if layout.nodes or not placement.is_strict:
        return layout.fewest_nodes
    cores = max(kind.cpus // kind.threads for kind in kinds)
    cpus_per_rank = placement.spec.cpus_per_task or 1
    return math.ceil(layout.ranks * cpus_per_rank / cores)


def _count_allowed_nodes(placement: Placement, kinds: list[NodeKind]) -> int:
    existing = sum(kind.count for kind in kinds)
    if placement.may_exceed_partition:
        return existing
    by_partition = max(partition.max_nodes or existing for partition in placement.partitions)
    by_qos = max(int(qos.per_job.get("node", existing)) for qos in placement.list_qos_limits(placement.partitions))
    return min(existing, by_partition, by_qos)


def _check_architecture(placement: Placement, layout: Layout) -> None:
    """Refuse nodes that cannot run this machine's Python, which is the supervisor's."""
    own = os.uname().machine
    theirs = {kind.architecture for kind in placement.list_kinds(layout.gpus_per_node) if kind.architecture}
    if theirs and own not in theirs:
        raise ImpossibleError(
            f"the nodes of {placement.where} are {', '.join(sorted(theirs))}, and computeai is installed for {own}",
            "The Python that computeai is installed in runs inside each job.",
            "install computeai on a machine of their kind, and submit from there",
        )
    if len(theirs) > 1:
        placement.notes.append(f"The job cannot start on those of its nodes that are not {own}. Add a --constraint.")
