"""Read --gpu-types, and find out how this cluster names each of the types. Pure."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, NodeKind
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.units import Gpus, parse_gpus
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.jobs.planning import constraints
from computeai_hpc.jobs.planning.partitions import ImpossibleError
from computeai_hpc.spec.job import JobSpec, is_share, split_gres


class NamedType(NamedTuple):
    """A type of GPU, and what marks its nodes: a constraint, or else their partition, or else their GRES."""

    name: str
    constraint: str | None = None
    partitions: tuple[str, ...] = ()
    is_plain_feature: bool = False  # Neither Slurm nor the profile knows that the constraint stands for a GPU.

    @property
    def is_in_gres(self) -> bool:
        return not self.constraint and not self.partitions

    def is_on(self, kind: NodeKind) -> bool:
        """Return whether these nodes have the type."""
        if self.constraint:
            return constraints.is_met(kind, self.constraint)
        if self.partitions:
            return not set(self.partitions).isdisjoint(kind.partitions)
        return kind.count_gpus(self.name) > 0

    def may_be_in(self, partition: str | None) -> bool:
        """Return False for a partition that is not the type's own, where only the partition tells the type."""
        return bool(self.constraint) or not self.partitions or partition in (None, *self.partitions)


def read_names(text: str) -> list[str]:
    """Return the distinct types of a --gpu-types list, in lower case."""
    names = [name.strip().lower() for name in text.split(",") if name.strip()]
    if not names or not all(re.fullmatch(r"\w[\w.+-]*", name, re.ASCII) and not name.isdigit() for name in names):
        detail = "It takes names with commas between them. The number of GPUs goes in --gpus."
        raise InputError(f'--gpu-types "{text}" is not a list of types', detail, "--gpus 2 --gpu-types a100,h100")
    return list(dict.fromkeys(names))


def wants_whole_gpus(spec: JobSpec) -> bool:
    """Return whether the job asks for GPUs. Refuse a request that says which GPUs in another way too."""
    from_gres, other_gres = split_gres(spec.gres or "")
    if any(map(is_share, other_gres)):
        raise InputError("--gpu-types cannot be used for a share of a GPU", fix="name the type in --gres: shard:a100:1")
    number = 0
    for option, text in (("--gpus", spec.gpus), ("--gpus-per-node", spec.gpus_per_node or from_gres)):
        gpus = parse_gpus(text or "0", option)
        if gpus.type:
            title = f"--gpu-types and {gpus} both say which type of GPU"
            raise InputError(title, fix=f"{option} {gpus.number} --gpu-types {spec.gpu_types}")
        number += gpus.number
    return number > 0


def ask_for(spec: JobSpec, gpu_type: NamedType) -> JobSpec:
    """Return the request for this type alone."""
    spec = replace(spec, gpu_types=None)
    if gpu_type.is_plain_feature:
        return replace(spec, constraint=constraints.add_features(spec.constraint, gpu_type.constraint))
    from_gres, other_gres = split_gres(spec.gres or "")
    if from_gres and not spec.gpus_per_node:
        spec = replace(spec, gpus_per_node=from_gres, gres=",".join(other_gres) or None)
    return replace(spec, gpus=_with_type(spec.gpus, gpu_type), gpus_per_node=_with_type(spec.gpus_per_node, gpu_type))


def _with_type(count: str | None, gpu_type: NamedType) -> str | None:
    return count and str(Gpus(parse_gpus(count, "--gpus").number, gpu_type.name))


def find_all(spec: JobSpec, profile: Profile, cluster: ClusterFacts) -> list[NamedType]:
    """Return the types that --gpu-types names. One that the cluster lacks is taken for a typo."""
    names = read_names(spec.gpu_types or "")
    found = {name: _find(name, profile, cluster) for name in names}
    types = [gpu_type for gpu_type in found.values() if gpu_type]
    missing = [name for name in names if not found[name]]
    # Of several clusters, each may have only some of the types.
    has_other_clusters = "," in (spec.clusters or "") or spec.clusters == "all"
    if missing and not (types and has_other_clusters):
        raise _make_unknown_error(missing[0], names, _list_known(profile, cluster))
    return types


def _find(name: str, profile: Profile, cluster: ClusterFacts) -> NamedType | None:
    if profile.gpu_types:
        rule = profile.gpu_types.get(name)
        if rule is None:
            return None
        return NamedType(name, rule.constraint, (rule.partition,) if rule.partition else ())
    if not cluster.nodes or any(kind.count_gpus(name) for kind in cluster.nodes):
        return NamedType(name)
    for kind in cluster.nodes:
        for feature in kind.features:
            if kind.gpus and feature.lower() == name:
                return NamedType(name, feature, is_plain_feature=True)
    # Where Slurm shows no GPUs, the partitions are named after them.
    partitions = [partition for partition in profile.node_gpus if name in re.split("[-_]", partition)]
    existing = tuple(filter(cluster.partition, partitions))
    return NamedType(name, partitions=existing) if existing else None


def _list_known(profile: Profile, cluster: ClusterFacts) -> list[str]:
    """Return the names that may stand for types of GPU here."""
    with_gpus = [kind for kind in cluster.nodes if kind.gpus]
    in_gres = {name.lower() for kind in with_gpus for name, _ in kind.gpus if name}
    features = {feature.lower() for kind in with_gpus for feature in kind.features}
    return list(profile.gpu_types) or sorted(in_gres or features)


def _make_unknown_error(missing: str, names: list[str], known: list[str]) -> ImpossibleError:
    title = f"this cluster has no {missing} GPUs"
    if not known:
        return ImpossibleError(title, "Slurm names no types of GPU here.", "--partition A,B in place of --gpu-types")
    unused = [name for name in known if name not in names]
    meant = [name if name in known else nearest(name, unused) for name in names]
    fix = ",".join(dict.fromkeys(filter(None, meant))) or known[0]
    return ImpossibleError(title, f"It has {', '.join(known)}.", f"--gpu-types {fix}")
