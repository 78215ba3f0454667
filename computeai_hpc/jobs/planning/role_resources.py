"""Choose the resources of a job with roles: those of one rank of each role, and then of the whole job."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from computeai_hpc.cluster.site.profile import Flavor, Profile
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.problems import Problems
from computeai_hpc.common.units import MEGABYTE, Gpus, parse_size, plural
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import roles
from computeai_hpc.jobs.planning.resources import MAX_LOCAL_RANKS, ChosenResources
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Resources
from computeai_hpc.spec.roles import Role


def choose_for_roles(
    site: Site, spec: JobSpec, choose: Callable[[JobSpec], ChosenResources]
) -> tuple[ChosenResources, list[Resources]]:
    """Return the resources of the whole job, and its components. `choose` does the same for a job without roles."""
    problems = Problems("this cluster cannot run the job's roles")
    of_each_role = []
    notes = []
    for position, role in enumerate(spec.roles or []):
        try:
            one_rank = choose(_make_spec_of_one_rank(spec, role, site.profile))
        except InputError as error:
            field = _find_field_at_fault(error, role)
            if field is None:
                raise
            problems.add(role.field(field, position), f"{error.title}. {error.detail}")
            continue
        notes += one_rank.notes
        room = _count_room(site, role, one_rank.allocation)
        if role.ranks > room:
            problem = f"{role.ranks:,} must start together, and there is room for {plural(room, 'such rank')}"
            problems.add(role.field("ranks", position), problem)
        of_each_role.append(_scale_to_role(one_rank.allocation, role, site.profile))
    problems.check()
    components = _merge_if_alike(of_each_role)
    return ChosenResources(_sum_up(components), notes), components


def _get_flavor(role: Role, profile: Profile) -> Flavor:
    return profile.flavors.get(role.flavor, Flavor())


def _count_whole_gpus(role: Role, profile: Profile) -> int:
    return 0 if _get_flavor(role, profile).share else role.gpus


def _count_megabytes(role: Role) -> int:
    return math.ceil(parse_size(role.mem, "mem") / MEGABYTE)


def _make_spec_of_one_rank(spec: JobSpec, role: Role, profile: Profile) -> JobSpec:
    flavor = _get_flavor(role, profile)
    gpus = Gpus(_count_whole_gpus(role, profile), role.gpu_type or None)
    return replace(
        roles.make_role_spec(spec, role),
        partition=flavor.partition or spec.partition,
        constraint=flavor.constraint or spec.constraint,
        qos=flavor.qos or spec.qos,
        flavor=role.flavor or None,
        launcher="none",
        nodes=1,
        gpus_per_node=str(gpus) if gpus.number else None,
        gpu_types=spec.gpu_types if gpus.number else None,
        gres=flavor.share or spec.gres,
        cpus_per_task=role.cpus,
        mem=role.mem if profile.memory_flags else None,
    )


def _find_field_at_fault(error: InputError, role: Role) -> str | None:
    """Return the role's field that a refusal is about, or None if the refusal is about the whole job."""
    title = error.title
    if not title.startswith("no node") and "GPUs" not in title:
        return None
    if "memory" in title:
        return "mem"
    if "CPUs" in title:
        return "cpus"
    if role.gpu_type and f"{role.gpus} {role.gpu_type}" not in title:
        return "gpu_type"
    return "gpus"


def _count_room(site: Site, role: Role, one_rank: Resources) -> int:
    """Return how many of a role's ranks the cluster could hold at once."""
    cluster = site.cluster()
    if cluster.nodes and cluster.partitions:
        return _count_room_on_nodes(site, one_rank, _count_megabytes(role))
    if not site.scheduler.has_compute_nodes:
        return MAX_LOCAL_RANKS
    return role.ranks  # The site keeps its nodes private, so Slurm decides.


def _count_room_on_nodes(site: Site, one_rank: Resources, megabytes: int) -> int:
    cluster = site.cluster()
    partitions = cluster.partitions
    if one_rank.partition:
        names = one_rank.partition.split(",")
        partitions = [partition for partition in partitions if partition.name in names]
    room = 0
    for kind in cluster.nodes_in(partitions):
        on_node = kind.cpus // (one_rank.cpus_per_task or 1)
        if cluster.tracks_memory:
            on_node = min(on_node, kind.memory_mb // megabytes)
        if one_rank.gpus and site.profile.gpu_request != "none":
            on_node = min(on_node, kind.count_gpus(one_rank.gpu_type) // one_rank.gpus)
        room += kind.count * on_node
    return room


def _scale_to_role(one_rank: Resources, role: Role, profile: Profile) -> Resources:
    """Return the resources of all of a role's ranks, asked for by the rank so that Slurm may spread them."""
    gpus = _count_whole_gpus(role, profile)
    memory_per_cpu = math.ceil(_count_megabytes(role) / role.cpus) if profile.memory_flags else None
    every_rank = replace(one_rank, ranks=role.ranks, gpus=gpus * role.ranks, memory_mb=memory_per_cpu, memory_per="cpu")
    # Where GPUs or their shares cannot be asked for by the rank, each rank gets a node.
    if _get_flavor(role, profile).share or (role.gpus and profile.gpu_request in ("srun", "none")):
        return replace(every_rank, nodes=role.ranks, ranks_per_node=1, gpus_per_node=gpus or None)
    return replace(every_rank, nodes=None, ranks_per_node=None, gpus_per_node=None)


def _resize(role: Resources, ranks: int) -> Resources:
    """Return a role's resources for another number of ranks."""
    gpus_per_rank = role.gpus // role.ranks
    return replace(role, ranks=ranks, gpus=gpus_per_rank * ranks, nodes=ranks if role.nodes else None)


def _merge_if_alike(of_each_role: list[Resources]) -> list[Resources]:
    """Return one plain job where all ranks are alike, and else a part of a heterogeneous job for each role."""
    first = of_each_role[0]
    if any(_resize(role, 1) != _resize(first, 1) for role in of_each_role):
        return of_each_role
    return [_resize(first, sum(role.ranks for role in of_each_role))]


def _sum_up(components: list[Resources]) -> Resources:
    """Return what is shown and bounded of the whole job: the sums, and the most CPUs that a rank has."""
    if len(components) == 1:
        return components[0]
    return Resources(
        ranks=sum(part.ranks for part in components),
        nodes=None,
        ranks_per_node=None,
        gpus=sum(part.gpus for part in components),
        seconds=min((part.seconds for part in components if part.seconds), default=None),
        cpus_per_task=max(part.cpus_per_task or 1 for part in components),
    )
