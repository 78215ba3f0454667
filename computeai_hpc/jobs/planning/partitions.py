"""Where a job may run: its GPUs' type, its partitions, and the site's rules for those. Pure."""

import math

import msgspec

from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, NodeKind, Partition, QosLimits, is_slice
from computeai_hpc.cluster.site.profile import Flavor, GpuType, Profile
from computeai_hpc.common.units import Gpus, parse_gpus
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.jobs.planning import constraints
from computeai_hpc.spec.job import JobSpec, split_gres

_A_DAY = 86400


class ImpossibleError(InputError):
    """A refusal that rests on facts about the cluster, which may be out of date."""


def _add_profile_gpus(cluster: ClusterFacts, profile: Profile) -> ClusterFacts:
    """Add the GPUs that the profile knows of, where Slurm shows none."""
    if not profile.node_gpus:
        return cluster
    kinds = []
    for kind in cluster.nodes:
        count = max((profile.node_gpus.get(name, 0) for name in kind.partitions), default=0)
        if count and not kind.gpus:
            kind = msgspec.structs.replace(kind, gpus=(("", count),))
        kinds.append(kind)
    return msgspec.structs.replace(cluster, nodes=kinds)


def _parse_optional_gpus(text: str | None, option: str) -> Gpus:
    return parse_gpus(text, option) if text else Gpus(0)


def _read_gpu_options(spec: JobSpec) -> tuple[Gpus, Gpus, list[str]]:
    """Return the GPUs in total, the GPUs on each node, and the other items of --gres."""
    from_gres, other_gres = split_gres(spec.gres or "")
    if from_gres and spec.gpus_per_node:
        raise InputError("--gres and --gpus-per-node both ask for GPUs", fix="keep one of them")
    per_node = _parse_optional_gpus(spec.gpus_per_node or from_gres, "--gpus-per-node")
    total = _parse_optional_gpus(spec.gpus, "--gpus")
    if total.type and per_node.type and total.type != per_node.type:
        raise InputError("--gpus and --gpus-per-node name different types", fix="keep one of them")
    return total, per_node, other_gres


def _list_gpu_types(kinds: list[NodeKind]) -> set[str]:
    """Return the types of GPU on these nodes. The type is empty where Slurm knows none."""
    return {name for kind in kinds for name, _ in kind.gpus}


def _prefer_whole_gpus(kinds: list[NodeKind]) -> list[NodeKind]:
    """Leave out the nodes that have only MIG slices, unless there are no others."""
    return [kind for kind in kinds if kind.has_whole_gpus] or kinds


class Placement:
    """The partitions, the GPU type, the constraint and the account of one job. Making it chooses them all."""

    def __init__(self, spec: JobSpec, profile: Profile, cluster: ClusterFacts, trusts_filter: bool = False) -> None:
        """Place a job. With `trusts_filter`, the site's submit filter is expected to move it to a fitting partition."""
        self.spec = spec
        self.profile = profile
        self.cluster = _add_profile_gpus(cluster, profile)
        self.flavor = profile.flavors.get(spec.flavor or "", Flavor())
        self.notes: list[str] = []
        self.is_known = bool(cluster.nodes and cluster.partitions)  # Some sites keep these private.
        self.is_left_to_filter = False
        # When strict, the limits that a QOS or a flag might lift hold too, so that another partition is tried.
        self.is_strict = False
        self.qos = spec.qos
        self.constraint = spec.constraint
        self.partition = spec.partition  # This is what sbatch is told.
        self.partitions: list[Partition] = []  # These are where the job may then run.

        total, per_node, self.other_gres = _read_gpu_options(spec)
        self.gpus = total.number or None
        self.gpus_per_node = per_node.number or None
        self.wants_gpus = bool(self.gpus or self.gpus_per_node)
        self.gpu_flag = "--gpus-per-node" if self.gpus_per_node else "--gpus"
        self.gpu_type: str | None = None
        self._apply_site_rules(total.type or per_node.type)
        if self.is_known:
            self._choose_partitions(trusts_filter or profile.routes_jobs)
        self._name_gpu_type()

    def _apply_site_rules(self, typed_gpu_type: str | None) -> None:
        rule = GpuType()
        gpu_type = typed_gpu_type or (self.profile.default_gpu_type or "").lower()
        if self.wants_gpus and gpu_type:
            rule = self._find_rule(gpu_type.lower())
            self.gpu_type = self._choose_type_for_slurm(gpu_type)
        self.partition = self.partition or rule.partition
        self._add_constraints(rule)
        self.account = self._choose_account(rule)

    def _find_rule(self, gpu_type: str) -> GpuType:
        """Return how the site chooses this type of GPU, if it does so by other means than the type's name."""
        rules = self.profile.gpu_types
        if not rules:
            return GpuType()
        if gpu_type not in rules:
            suggested = Gpus(self.gpus_per_node or self.gpus or 1, next(iter(rules)))
            title = f"{self.profile.site} has no {gpu_type} GPUs"
            raise InputError(title, f"It has {', '.join(rules)}.", f"{self.gpu_flag} {suggested}")
        return rules[gpu_type]

    def _choose_type_for_slurm(self, gpu_type: str) -> str | None:
        """Return the type to name in the request, unless the site chooses GPUs in another way."""
        if self.profile.gpu_types:
            return None
        if self.profile.node_gpus and not any(_list_gpu_types(self.cluster.nodes)):
            self.notes.append(f"Slurm knows no types of GPU here, so the partition decides if it is {gpu_type}.")
            return None
        return gpu_type

    def _choose_account(self, rule: GpuType) -> str | None:
        account = self.spec.account
        if not account and self.spec.project:
            account = self.spec.project.strip().lower()
        if account and "@" not in account:
            account += rule.account_suffix
        if self.profile.account_required and not account:
            raise InputError(f"{self.profile.site} needs an account for every job", fix="--account PROJECT")
        return account

    def _add_constraints(self, rule: GpuType) -> None:
        self._require(rule.constraint)
        if self.wants_gpus:
            self._require(self.profile.gpu_constraint)
        elif not self.spec.constraint:
            self._require(self.profile.cpu_constraint)
        if any(self.flavor.architecture in kind.features for kind in self.cluster.nodes):
            self._require(self.flavor.architecture)

    def _require(self, features: str | None) -> None:
        self.constraint = constraints.add_features(self.constraint, features)

    def list_kinds(self, gpus_per_node: int | None = None) -> list[NodeKind]:
        """Return the kinds of node that the job may get."""
        return self._list_fitting_kinds(self.partitions, gpus_per_node)

    def count_most_gpus(self) -> int:
        """Return the most GPUs of the job's type on one node that the job may get, or 0 if that is unknown."""
        return max((kind.count_gpus(self.gpu_type) for kind in self.list_kinds()), default=0)

    def _list_fitting_kinds(self, partitions: list[Partition], gpus_per_node: int | None = None) -> list[NodeKind]:
        kinds = constraints.filter_kinds(self.cluster.nodes_in(partitions), self.constraint, self.cluster.nodes)
        if not self.wants_gpus or not self._can_count_gpus(kinds):
            return kinds
        least = gpus_per_node or self.gpus_per_node or 1
        kinds = [kind for kind in kinds if kind.count_gpus(self.gpu_type) >= least]
        return kinds if self.gpu_type else _prefer_whole_gpus(kinds)

    def _can_count_gpus(self, kinds: list[NodeKind]) -> bool:
        """Return whether a node that shows no GPUs certainly has none."""
        if self.profile.gpu_request != "none":
            return True
        # Where Slurm shows no GPUs, a partition that the user names may have some that the profile does not know.
        judged = kinds if self.spec.partition else self.cluster.nodes
        return any(kind.gpus for kind in judged)

    def _list_fitting_partitions(self) -> list[Partition]:
        return [partition for partition in self.cluster.partitions if self._list_fitting_kinds([partition])]

    def _list_default_partitions(self) -> list[Partition]:
        return [partition for partition in self.cluster.partitions if partition.default]

    def _choose_partitions(self, trusts_filter: bool) -> None:
        names = (self.partition or "").split(",")
        self.partitions = [self._find_partition(name) for name in names if name]
        if not self.partitions:
            self._choose_unnamed(trusts_filter)
        if not self.wants_gpus:
            return
        if not self.list_kinds():
            raise self._make_gpu_error()
        if self.flavor.gpu_memory:
            self._choose_by_memory(self.flavor.gpu_memory)

    def _find_partition(self, name: str) -> Partition:
        partition = self.cluster.partition(name)
        if partition:
            return partition
        names = [other.name for other in self.cluster.partitions]
        fix = f"--partition {nearest(name, names) or names[0]}"
        raise ImpossibleError(f'there is no partition "{name}"', f"There are: {', '.join(names)}.", fix)

    def _choose_unnamed(self, trusts_filter: bool) -> None:
        """Place a job that names no partition: in the default one, or else in the only open one that fits."""
        default = self._list_default_partitions()
        fitting = self._prefer_enough_gpu_memory(self._list_fitting_partitions())
        open_ones = [partition for partition in fitting if partition.open]
        if trusts_filter:
            self._leave_to_filter(open_ones or fitting, default)
        elif any(partition.default for partition in fitting):
            self.partitions = default
        elif len(open_ones) == 1:
            self._use_only_partition(open_ones[0])
        elif default:
            self.partitions = default
        else:
            self._leave_to_filter(open_ones or fitting, default)

    def _use_only_partition(self, partition: Partition) -> None:
        self.partitions = [partition]
        self.partition = partition.name
        wanted = "GPUs" if self.wants_gpus else "nodes"
        self.notes.append(f'Using partition "{partition.name}", the only one with such {wanted}.')

    def _leave_to_filter(self, fitting: list[Partition], default: list[Partition]) -> None:
        """Name no partition, and expect the site to choose one of those that fit, if there are any."""
        self.is_left_to_filter = bool(fitting)
        self.partitions = fitting or default or self.cluster.partitions

    def _prefer_enough_gpu_memory(self, partitions: list[Partition]) -> list[Partition]:
        size = self.flavor.gpu_memory
        if not size or not self.wants_gpus:
            return partitions
        from computeai_hpc.jobs.planning import gpu_memory

        enough = []
        for partition in partitions:
            if gpu_memory.may_have(size, self.gpu_type, self._list_fitting_kinds([partition])):
                enough.append(partition)
        return enough or partitions

    def _choose_by_memory(self, size: str) -> None:
        from computeai_hpc.jobs.planning import gpu_memory

        try:
            choice = gpu_memory.choose(size, self.gpu_type, self.list_kinds())
        except InputError as error:
            if self.gpu_type and self.gpu_type.lower() not in str(self.flavor.gpus).lower():
                return  # The user's own type overrides the flavor.
            raise ImpossibleError(error.title, error.detail, error.fix) from None
        self.gpu_type = choice.gpu_type or self.gpu_type
        self._require(choice.constraint)
        if choice.note:
            self.notes.append(choice.note)

    def _name_gpu_type(self) -> None:
        """Spell the type as Slurm does. Name a type for a job without one, if Slurm might give it a MIG slice."""
        names = _list_gpu_types(self.cluster.nodes_in(self.partitions))
        if self.gpu_type:
            spellings = {name.lower(): name for name in names}
            self.gpu_type = spellings.get(self.gpu_type.lower(), self.gpu_type)
        elif self.wants_gpus and any(map(is_slice, names)):
            self._avoid_slices()

    def _avoid_slices(self) -> None:
        whole = {name for name in _list_gpu_types(self.list_kinds()) if not is_slice(name)}
        if len(whole) == 1 and "" not in whole:
            self.gpu_type = whole.pop()
        elif whole:
            self.notes.append(f"{self.where.capitalize()} also has MIG slices. For whole GPUs, name their type.")

    def choose_qos(self, nodes: int, gpus: int) -> None:
        """Give a job that names no QOS the profile's: the shared one, if the job takes half of one node at most."""
        if self.qos:
            return
        if self.profile.shared_qos and nodes == 1 and 0 < gpus <= self.count_most_gpus() / 2:
            self.qos = self.profile.shared_qos
        else:
            self.qos = self.profile.usual_qos

    @property
    def may_exceed_partition(self) -> bool:
        """Return whether the job names a QOS, which may override a partition's limits."""
        return bool(self.spec.qos) and not self.is_strict

    @property
    def partitions_for_defaults(self) -> list[Partition]:
        """Return the partitions whose limits the defaults keep to.

        A filter chooses by the request, so the main partition counts, and not a small one for debugging.
        """
        if not self.is_left_to_filter:
            return self.partitions
        return [max(self.partitions, key=self._measure_partition)]

    def _measure_partition(self, partition: Partition) -> tuple[float, int]:
        seconds = min(partition.max_seconds or math.inf, _A_DAY)
        nodes = sum(kind.count for kind in self._list_fitting_kinds([partition]))
        return seconds, nodes

    def list_qos_limits(self, partitions: list[Partition]) -> list[QosLimits]:
        """Return the limits of the job's QOS in each partition, where the partition's own QOS goes first."""
        cluster = self.cluster
        name = self.qos or cluster.default_qos.get((self.account or "").lower(), "normal")
        own = cluster.qos.get(name, QosLimits())
        return [own.under(cluster.qos.get(partition.qos or "", QosLimits())) for partition in partitions]

    @property
    def where(self) -> str:
        """Return the words for the job's partitions in a message."""
        if len(self.partitions) == 1:
            return f'partition "{self.partitions[0].name}"'
        return "these partitions"

    def _make_gpu_error(self) -> ImpossibleError:
        from computeai_hpc.jobs.planning.gpu_shortage import GpuShortage

        shortage = GpuShortage(
            gpu_type=self.gpu_type,
            total=self.gpus,
            per_node=self.gpus_per_node,
            flag=self.gpu_flag,
            nodes=self.spec.nodes,
            constraint=self.constraint,
            where=self.where,
            kinds=self.cluster.nodes_in(self.partitions),
            other_partitions=[partition.name for partition in self._list_fitting_partitions()],
        )
        return ImpossibleError(shortage.describe_request(), shortage.describe_stock(), shortage.suggest())
