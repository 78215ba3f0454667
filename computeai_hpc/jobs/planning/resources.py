"""From what was asked for to nodes, ranks, CPUs and memory. Pure. Only the certainly impossible is refused."""

import math
import os
from contextlib import suppress
from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, QosLimits
from computeai_hpc.cluster.site.policy import Policy
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.units import Gpus, format_duration, plural
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning.partitions import ImpossibleError, Placement
from computeai_hpc.jobs.planning.shares import Layout, Shares
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import LAUNCHERS, Resources

MAX_LOCAL_RANKS = 256


class ResourcePlanner(NamedTuple):
    allocation: Resources
    notes: list[str]


def resolve(spec: JobSpec, launcher: str, profile: Profile, policy: Policy, cluster: ClusterFacts) -> ResourcePlanner:
    """Return what to ask Slurm for. Raises ImpossibleError for what this cluster cannot give."""
    for placement in _preferred(spec, profile, cluster):
        placement.is_strict = True
        with suppress(ImpossibleError):
            return _resolve(placement, launcher, policy)
    errors = []
    for placement in _preferred(spec, profile, cluster):
        try:
            return _resolve(placement, launcher, policy)
        except ImpossibleError as error:
            errors.append(error)
    if errors:
        raise errors[-1]
    try:
        return _resolve(Placement(spec, profile, cluster), launcher, policy)
    except ImpossibleError as error:
        if not cluster.submit_filter:
            raise
        # Some filters move a long or large job to another partition.
        allocation, notes = _resolve(Placement(spec, profile, cluster, trusts_filter=True), launcher, policy)
        note = f"Unless this site moves the job, it will never start: {error.title}. Try: {error.fix}"
        return ResourcePlanner(allocation, [*notes, note])


def _preferred(spec: JobSpec, profile: Profile, cluster: ClusterFacts) -> list[Placement]:
    """Place a job that names no partition in each of the profile's that is for its kind, with GPUs or without."""
    if spec.partition:
        return []
    names = list(filter(cluster.partition, profile.partitions))
    # Where Slurm knows no types of GPU, the partitions are named after them.
    gpu_type = (spec.gpus or spec.gpus_per_node or "").rpartition(":")[0].lower()
    found = []
    for name in [name for name in names if gpu_type in name] or names:
        with suppress(ImpossibleError):
            placement = Placement(msgspec.structs.replace(spec, partition=name), profile, cluster)
            if any(bool(kind.gpus) == placement.wants_gpus for kind in placement.kinds()):
                found.append(placement)
    return found


def _resolve(placement: Placement, launcher: str, policy: Policy) -> ResourcePlanner:
    layout = _lay_out(placement, launcher)
    placement.choose_qos(layout.fewest_nodes, layout.gpus)
    _check_nodes(placement, layout)
    _check_architecture(placement, layout)
    shares = Shares(placement, layout, policy)
    cpus = shares.cpus()
    memory_mb, memory_per = shares.memory(cpus)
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
        seconds=shares.seconds(),
        partition=placement.partition,
        account=placement.account,
        qos=placement.qos,
        constraint=placement.constraint,
    )
    return ResourcePlanner(allocation, [*placement.notes, *_notes_on_qos(placement, allocation)])


def _over_qos(qos: QosLimits, asked: Resources) -> str | None:
    """Return the limit of this QOS that the job is over."""
    gpus = min(qos.per_job.get("gpu", math.inf), qos.per_user.get("gpu", math.inf))
    if asked.gpus > gpus:
        return plural(int(gpus), "GPU")
    if qos.max_seconds and (asked.seconds or 0) > qos.max_seconds:
        return format_duration(qos.max_seconds)
    return None


def _notes_on_qos(placement: Placement, asked: Resources) -> list[str]:
    """Warn of a job that Slurm would keep waiting. It is not refused, since a site may give it another QOS."""
    limits = [_over_qos(qos, asked) for qos in placement.qos_limits(placement.partitions)]
    if limits and all(limits):
        return [f"Its QOS allows {limits[0]}, so it may never start. Ask for less, or give another --qos."]
    return []


def _fewest_nodes(placement: Placement, gpus: int) -> int:
    """Return the fewest nodes that hold these GPUs, where the cluster has that many of the size."""
    kinds = placement.kinds()
    sizes = sorted({kind.gpus_of(placement.gpu_type) for kind in kinds} - {0}, reverse=True)
    for size in sizes:
        nodes = math.ceil(gpus / size)
        if nodes <= sum(kind.count for kind in kinds if kind.gpus_of(placement.gpu_type) >= size):
            return nodes
    return math.ceil(gpus / max(sizes, default=gpus))


def _spread_gpus(placement: Placement) -> tuple[int | None, int | None]:
    """Return the number of nodes, and the GPUs on each where that is the same for all."""
    nodes, total, per_node = placement.spec.nodes, placement.gpus, placement.gpus_per_node
    if not total:
        return nodes, per_node
    if per_node:
        if total % per_node or (nodes and nodes * per_node != total):
            raise InputError("--gpus, --gpus-per-node and --nodes do not agree", fix="leave out --gpus")
        return total // per_node, per_node
    if not placement.is_known and placement.cluster.version and not nodes and total > 1:
        detail = "This site keeps its nodes private, so it is not known how many GPUs one has."
        raise InputError(f"--gpus {total} needs a number of nodes here", detail, "--nodes N")
    largest = max((kind.gpus_of(placement.gpu_type) for kind in placement.kinds()), default=total) or total
    nodes = nodes or _fewest_nodes(placement, total)
    if not nodes <= total <= nodes * largest:
        title = f"{plural(total, 'GPU')} cannot be spread over {plural(nodes, 'node')}"
        detail = f"A node has at most {largest}, and each needs at least one."
        raise ImpossibleError(title, detail, f"--nodes {math.ceil(total / largest)}")
    return nodes, None if total % nodes else total // nodes


def _ranks_on_each(spec: JobSpec, launcher: str, nodes: int | None, gpus_per_node: int | None) -> int | None:
    if LAUNCHERS[launcher].starts_its_own:
        if (spec.ntasks_per_node or 1) > 1 or (spec.ntasks or 1) > (nodes or 1):
            detail = "With --launcher ray or none, which torchrun and accelerate get, there is one per node."
            raise InputError("this command cannot be given a number of ranks", detail, "--launcher torch")
        return 1
    if LAUNCHERS[launcher].one_on_each_node and not spec.ntasks:
        return spec.ntasks_per_node or 1
    return spec.ntasks_per_node or gpus_per_node


def _check_uneven(placement: Placement, nodes: int | None, ranks_on_each: int | None) -> None:
    """With GPUs that do not divide among the nodes, each rank must bring its own, since Slurm then places them."""
    by_the_node = placement.profile.gpu_request in ("srun", "none")
    if ranks_on_each or by_the_node or placement.spec.ntasks not in (None, placement.gpus):
        raise InputError(f"{placement.gpus} GPUs do not divide among {nodes} nodes", fix="--nodes N --gpus-per-node M")


def _lay_out(placement: Placement, launcher: str) -> Layout:
    spec = placement.spec
    nodes, gpus_per_node = _spread_gpus(placement)
    each = _ranks_on_each(spec, launcher, nodes, gpus_per_node)
    if not nodes and (each or not spec.ntasks):
        nodes = math.ceil((spec.ntasks or 1) / (each or 1))
    ranks = spec.ntasks or (nodes or 1) * (each or 1)
    if placement.gpus and not gpus_per_node:
        _check_uneven(placement, nodes, each)
        ranks = placement.gpus
    if nodes and not nodes <= ranks <= nodes * (spec.ntasks_per_node or ranks):
        raise InputError(f"--ntasks {ranks} does not fit {plural(nodes, 'node')}", fix="leave out --ntasks")
    return Layout(
        ranks=ranks,
        nodes=nodes,
        ranks_per_node=ranks // nodes if nodes and ranks % nodes == 0 else None,
        gpus=placement.gpus or (gpus_per_node or 0) * (nodes or 1),
        gpus_per_node=gpus_per_node,
    )


def _check_nodes(placement: Placement, layout: Layout) -> None:
    if not placement.is_known:
        if layout.ranks > MAX_LOCAL_RANKS and not placement.cluster.version:
            detail = f"Without Slurm the limit is {MAX_LOCAL_RANKS}."
            raise InputError(f"{layout.ranks} ranks are too many for one machine", detail, "--ntasks 2")
        return
    kinds = placement.kinds(layout.gpus_per_node)
    most = sum(kind.count for kind in kinds)
    if not placement.may_exceed_partition:
        most = min(most, max(partition.max_nodes or most for partition in placement.partitions))
        most = min(most, max(int(qos.per_job.get("node", most)) for qos in placement.qos_limits(placement.partitions)))
    if not kinds:
        return
    needed = layout.fewest_nodes
    if placement.is_strict and not layout.nodes:
        cores = max(kind.cpus // kind.threads for kind in kinds)
        needed = math.ceil(layout.ranks * (placement.spec.cpus_per_task or 1) / cores)
    if needed <= most:
        return
    such = f" with {Gpus(layout.gpus_per_node or 1, placement.gpu_type)} GPUs" if layout.gpus else ""
    fix = f"--nodes {most}"
    if layout.gpus and placement.gpu_flag == "--gpus":
        fix = f"--gpus {Gpus(most * max(kind.gpus_of(placement.gpu_type) for kind in kinds), placement.gpu_type)}"
    title = f"a job in {placement.where} cannot have {plural(needed, 'node')}{such}"
    raise ImpossibleError(title, f"The most is {most}.", fix)


def _check_architecture(placement: Placement, layout: Layout) -> None:
    """Refuse nodes that cannot run this machine's Python, which is the supervisor's."""
    own = os.uname().machine
    theirs = {kind.architecture for kind in placement.kinds(layout.gpus_per_node) if kind.architecture}
    if theirs and own not in theirs:
        raise ImpossibleError(
            f"the nodes of {placement.where} are {', '.join(sorted(theirs))}, and computeai is installed for {own}",
            "Its Python runs inside each job.",
            "install computeai on a machine of their kind, and submit from there",
        )
    if len(theirs) > 1:
        placement.notes.append(f"The job cannot start on those of its nodes that are not {own}. Add a --constraint.")
