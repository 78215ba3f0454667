"""Keep a job to the nodes of several types of GPU, for which Slurm's GRES has no "or". Pure.

The job asks for GPUs of no type. Its partitions may have no others. Otherwise it gets a constraint, and where the nodes
have no features to tell the types by, it excludes the other nodes by name.
"""

from typing import NamedTuple

from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import constraints
from computeai_hpc.jobs.planning.gpu_types import NamedType
from computeai_hpc.spec.plan import Resources


class Wanted(NamedTuple):
    """A type of GPU, and the constraint that a job for that type alone would have."""

    gpu_type: NamedType
    constraint: str | None


class Selection(NamedTuple):
    """What keeps a job to its types of GPU."""

    constraint: str | None
    kinds_by_type: dict[str, list[NodeKind]]  # The job may get these.
    excluded: list[NodeKind]
    may_mix: bool = False  # The job's nodes need not all have the same type.


def _has_other_gpus(kind: NodeKind, types: list[NamedType]) -> bool:
    """Return whether these nodes have a GPU that is none of the types, which a request without a type might get."""
    if any(gpu_type.is_on(kind) for gpu_type in types if not gpu_type.is_in_gres):
        return False  # A feature or a partition describes all of a node's GPUs.
    names = {gpu_type.name for gpu_type in types}
    return any(name.lower() not in names for name, _ in kind.gpus)


def select(wanted: list[Wanted], reachable: list[NodeKind], asked: Resources, may_extend: bool) -> Selection:
    """Choose among the `reachable` nodes, which the job's partitions and its own constraint admit.

    `may_extend` says whether more features may be added to the constraint.
    """
    constraint = asked.constraint
    has_several_nodes = (asked.nodes or 1) > 1
    kinds_by_type = {one.gpu_type.name: _list_kinds_of(one, wanted, reachable) for one in wanted}
    named = [kind for kinds in kinds_by_type.values() for kind in kinds]
    others = [kind for kind in reachable if kind not in named]
    may_mix = has_several_nodes and _share_a_partition(kinds_by_type, asked.partition)
    # A site's submit filter may read the features that its profile names, so those are always given.
    is_by_features = all(one.gpu_type.constraint for one in wanted)
    if not others and not may_mix and not is_by_features:
        _check_known(wanted, reachable)
        return Selection(constraint, kinds_by_type, [])
    features = [_find_feature(one.gpu_type, kinds_by_type[one.gpu_type.name], reachable) for one in wanted]
    if may_extend and all(features):
        either = constraints.add_one_of(constraint, list(filter(None, features)), for_all_nodes=has_several_nodes)
        return Selection(either, kinds_by_type, [])
    _check_known(wanted, reachable)
    return Selection(constraint, kinds_by_type, others, may_mix)


def _list_kinds_of(one: Wanted, wanted: list[Wanted], reachable: list[NodeKind]) -> list[NodeKind]:
    types = [other.gpu_type for other in wanted]
    kinds = [kind for kind in reachable if one.gpu_type.is_on(kind) and not _has_other_gpus(kind, types)]
    return constraints.filter_kinds(kinds, one.constraint, kinds)


def _share_a_partition(kinds_by_type: dict[str, list[NodeKind]], partition: str | None) -> bool:
    """Return whether one of the job's partitions has two of the types. A job's nodes all come from one partition."""
    of_each_type = [{name for kind in kinds for name in kind.partitions} for kinds in kinds_by_type.values()]
    if partition:
        of_each_type = [names.intersection(partition.split(",")) for names in of_each_type]
    return sum(map(len, of_each_type)) > len(set().union(*of_each_type))


def _find_feature(gpu_type: NamedType, own: list[NodeKind], reachable: list[NodeKind]) -> str | None:
    """Return a feature that all of a type's nodes have, and no others. One that names the type is preferred."""
    if not own:
        return gpu_type.constraint if constraints.is_one_feature(gpu_type.constraint) else None
    common = set(own[0].features).intersection(*(kind.features for kind in own))
    taken = {feature for kind in reachable if kind not in own for feature in kind.features}
    features = sorted(filter(constraints.is_one_feature, common - taken))
    if gpu_type.constraint in features:
        return gpu_type.constraint
    return min(features, key=lambda feature: gpu_type.name not in feature.lower(), default=None)


def _check_known(wanted: list[Wanted], reachable: list[NodeKind]) -> None:
    """Refuse to rely on the nodes where the site does not show them, unless each type has partitions of its own."""
    if reachable or all(one.gpu_type.partitions and not one.gpu_type.constraint for one in wanted):
        return
    raise InputError(
        "the job cannot be kept to these types of GPU",
        "This site keeps its nodes private, and the profile's gpu_types does not give each type a feature.",
        f"--gpus {wanted[0].gpu_type.name}:N, or --partition A,B",
    )
