"""Where a job may run: its GPUs' type, its partitions, and the site's rules for those. Pure."""

import math
import re
from collections import Counter

import msgspec

from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, NodeKind, Partition, QosLimits, is_slice
from computeai_hpc.cluster.site.profile import Flavor, GpuType, Profile
from computeai_hpc.common.units import Gpus, parse_gpus, plural
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.spec.job import JobSpec, split_gres

_FEATURE = r"[\w.:-]+"
_A_DAY = 86400


class ImpossibleError(InputError):
    """Refused on facts about the cluster, which may be out of date."""


def _with_told_gpus(cluster: ClusterFacts, profile: Profile) -> ClusterFacts:
    """Add the GPUs that the profile knows of, where Slurm shows none."""
    if not profile.node_gpus:
        return cluster
    kinds = []
    for kind in cluster.nodes:
        count = max((profile.node_gpus.get(name, 0) for name in kind.partitions), default=0)
        kinds.append(msgspec.structs.replace(kind, gpus=(("", count),)) if count and not kind.gpus else kind)
    return msgspec.structs.replace(cluster, nodes=kinds)


def _has_features(kind: NodeKind, constraint: str) -> bool:
    """Judge constraints of the forms a&b and (a|b)&c. Any other is left to Slurm."""
    terms = re.split("[&,]", constraint)
    if not all(re.fullmatch(rf"{_FEATURE}|\({_FEATURE}(\|{_FEATURE})*\)", term) for term in terms):
        return True
    return all(set(term.strip("()").split("|")) & set(kind.features) for term in terms)


class Placement:
    def __init__(self, spec: JobSpec, profile: Profile, cluster: ClusterFacts, trusts_filter: bool = False) -> None:
        """With `trusts_filter`, the site's submit filter is expected to move the job to a partition that suits it."""
        self.spec = spec
        self.profile = profile
        self.cluster = _with_told_gpus(cluster, profile)
        self.flavor = profile.flavors.get(spec.flavor or "", Flavor())
        self.notes: list[str] = []
        self.is_known = bool(cluster.nodes and cluster.partitions)  # Some sites keep these private.
        self.is_left_to_filter = False
        self.is_strict = False  # Limits that a QOS or a flag might lift then hold, so that another partition is chosen.
        self.qos = spec.qos
        self._read_gpus()
        self._apply_site_rules()
        self._choose_partitions(trusts_filter or profile.routes_jobs)
        if self.flavor.gpu_memory and self.wants_gpus and self.is_known:
            self._choose_by_memory(self.flavor.gpu_memory)
        self._name_gpu_type()

    def _read_gpus(self) -> None:
        spec = self.spec
        from_gres, self.other_gres = split_gres(spec.gres or "")
        if from_gres and spec.gpus_per_node:
            raise InputError("--gres and --gpus-per-node both ask for GPUs", fix="keep one of them")
        typed = spec.gpus_per_node or from_gres
        per_node = parse_gpus(typed, "--gpus-per-node") if typed else Gpus(0)
        total = parse_gpus(spec.gpus, "--gpus") if spec.gpus else Gpus(0)
        if total.type and per_node.type and total.type != per_node.type:
            raise InputError("--gpus and --gpus-per-node name different types", fix="keep one of them")
        self.gpus = total.number or None
        self.gpus_per_node = per_node.number or None
        self.wants_gpus = bool(self.gpus or self.gpus_per_node)
        self.gpu_type = (total.type or per_node.type) if self.wants_gpus else None
        self.gpu_flag = "--gpus-per-node" if self.gpus_per_node else "--gpus"

    def _apply_site_rules(self) -> None:
        named = (self.gpu_type or self.profile.default_gpu_type or "").lower() if self.wants_gpus else ""
        rule = self._rule_for(named)
        self.gpu_type = self._type_for_slurm(self.gpu_type or named)
        self.partition = self.spec.partition or rule.partition
        self._add_constraints(rule)
        self.account = self._account_for(rule)

    def _rule_for(self, gpu_type: str) -> GpuType:
        profile = self.profile
        if gpu_type and profile.gpu_types and gpu_type not in profile.gpu_types:
            fix = f"{self.gpu_flag} {Gpus(self.gpus_per_node or self.gpus or 1, next(iter(profile.gpu_types)))}"
            raise InputError(f"{profile.site} has no {gpu_type} GPUs", f"It has {', '.join(profile.gpu_types)}.", fix)
        return profile.gpu_types.get(gpu_type, GpuType())

    def _type_for_slurm(self, gpu_type: str) -> str | None:
        """Return the type to name in the request, unless the site chooses GPUs in another way."""
        if not gpu_type or self.profile.gpu_types:
            return None
        if self.profile.node_gpus and not any(name for kind in self.cluster.nodes for name, _ in kind.gpus):
            self.notes.append(f"Slurm knows no types of GPU here, so the partition decides if it is {gpu_type}.")
            return None
        return gpu_type

    def _account_for(self, rule: GpuType) -> str | None:
        account = self.spec.account or (self.spec.project and self.spec.project.strip().lower())
        if account and "@" not in account:
            account += rule.account_suffix
        if self.profile.account_required and not account:
            raise InputError(f"{self.profile.site} needs an account for every job", fix="--account PROJECT")
        return account

    def _add_constraints(self, rule: GpuType) -> None:
        spec, profile = self.spec, self.profile
        self.constraint = spec.constraint
        self._require(rule.constraint)
        self._require(profile.gpu_constraint if self.wants_gpus else None)
        if not self.wants_gpus and not spec.constraint:
            self._require(profile.cpu_constraint)
        if any(self.flavor.architecture in kind.features for kind in self.cluster.nodes):
            self._require(self.flavor.architecture)

    def _require(self, features: str | None) -> None:
        """Add to the constraint, unless the user's own names this already."""
        if not features or features in re.findall(_FEATURE, self.constraint or ""):
            return
        terms = [term for term in (self.constraint, features) if term]
        if len(terms) > 1:
            terms = [f"({term})" if "|" in term and "(" not in term else term for term in terms]
        self.constraint = "&".join(terms)

    def _with_features(self, kinds: list[NodeKind]) -> list[NodeKind]:
        constraint = self.constraint or ""
        if re.fullmatch(rf"{_FEATURE}(\|{_FEATURE})+", constraint):
            constraint = f"({constraint})"
        # Where no node has the features, a filter may read them, or Slurm will refuse them in its own words.
        if not constraint or not any(_has_features(kind, constraint) for kind in self.cluster.nodes):
            return kinds
        return [kind for kind in kinds if _has_features(kind, constraint)]

    def _fitting(self, partitions: list[Partition], gpus_per_node: int | None = None) -> list[NodeKind]:
        kinds = self._with_features(self.cluster.nodes_in(partitions))
        # Where Slurm shows no GPUs, a partition that the user names may have some that the profile does not know.
        known = kinds if self.spec.partition else self.cluster.nodes
        shows_gpus = self.profile.gpu_request != "none" or any(kind.gpus for kind in known)
        if self.wants_gpus and shows_gpus:
            least = gpus_per_node or self.gpus_per_node or 1
            kinds = [kind for kind in kinds if kind.gpus_of(self.gpu_type) >= least]
            whole = [kind for kind in kinds if kind.has_whole_gpus]
            # A MIG slice is no GPU, unless it is asked for or there is nothing else.
            kinds = kinds if self.gpu_type else whole or kinds
        return kinds

    def kinds(self, gpus_per_node: int | None = None) -> list[NodeKind]:
        """Return the kinds of node that the job may get."""
        return self._fitting(self.partitions, gpus_per_node)

    def _choose_partitions(self, trusts_filter: bool) -> None:
        names = (self.partition or "").split(",") if self.is_known else []
        self.partitions = [self._named(name) for name in names if name]
        if self.is_known and not self.partitions:
            self._choose_unnamed(trusts_filter)
        if self.is_known and self.wants_gpus and not self.kinds():
            raise self._no_such_gpus()

    def _choose_unnamed(self, trusts_filter: bool) -> None:
        every = self.cluster.partitions
        default = [partition for partition in every if partition.default]
        fitting = self._with_enough_memory([partition for partition in every if self._fitting([partition])])
        open_ones = [partition for partition in fitting if partition.open]
        if not trusts_filter and any(partition in fitting for partition in default):
            self.partitions = default
        elif not trusts_filter and len(open_ones) == 1:
            self.partitions = open_ones
            self.partition = open_ones[0].name
            what = "GPUs" if self.wants_gpus else "nodes"
            self.notes.append(f'Using partition "{self.partition}", the only one with such {what}.')
        elif fitting and (trusts_filter or not default):
            self.partitions = open_ones or fitting
            self.is_left_to_filter = True
        else:
            self.partitions = default or every

    def _with_enough_memory(self, partitions: list[Partition]) -> list[Partition]:
        size = self.flavor.gpu_memory
        if not size or not self.wants_gpus:
            return partitions
        from computeai_hpc.jobs.planning import gpu_memory

        return [
            one for one in partitions if gpu_memory.may_have(size, self.gpu_type, self._fitting([one]))
        ] or partitions

    def _choose_by_memory(self, size: str) -> None:
        from computeai_hpc.jobs.planning import gpu_memory

        try:
            choice = gpu_memory.choose(size, self.gpu_type, self.kinds())
        except InputError as error:
            if self.gpu_type and self.gpu_type.lower() not in str(self.flavor.gpus).lower():
                return  # The user's own type overrides the flavor.
            raise ImpossibleError(error.title, error.detail, error.fix) from None
        self.gpu_type = choice.gpu_type or self.gpu_type
        self._require(choice.constraint)
        if choice.note:
            self.notes.append(choice.note)

    def _name_gpu_type(self) -> None:
        """Spell the type as Slurm does. With no type, Slurm might give the job a MIG slice."""
        names = {name for kind in self.cluster.nodes_in(self.partitions) for name, _ in kind.gpus}
        if self.gpu_type:
            self.gpu_type = next((name for name in names if name.lower() == self.gpu_type.lower()), self.gpu_type)
            return
        whole = {name for kind in self.kinds() for name, _ in kind.gpus if not is_slice(name)}
        if not self.wants_gpus or not whole or not any(map(is_slice, names)):
            return
        if len(whole) == 1 and "" not in whole:
            self.gpu_type = whole.pop()
        else:
            self.notes.append(f"{self.where.capitalize()} also has MIG slices. For whole GPUs, name their type.")

    def choose_qos(self, nodes: int, gpus: int) -> None:
        """Give a job that names no QOS the profile's: the shared one, if it takes half of one node at most."""
        if self.qos:
            return
        most = max((kind.gpus_of(self.gpu_type) for kind in self.kinds()), default=0)
        if self.profile.shared_qos and nodes == 1 and 0 < gpus <= most / 2:
            self.qos = self.profile.shared_qos
        else:
            self.qos = self.profile.usual_qos

    @property
    def may_exceed_partition(self) -> bool:
        """Say whether the job names a QOS, which may override a partition's limits."""
        return bool(self.spec.qos) and not self.is_strict

    @property
    def defaults_from(self) -> list[Partition]:
        """Return the partitions whose limits the defaults keep to.

        A filter chooses by the request, so the main partition counts, and not a small one for debugging.
        """
        if not self.is_left_to_filter:
            return self.partitions

        def size(partition: Partition) -> tuple[float, int]:
            seconds = min(partition.max_seconds or math.inf, _A_DAY)
            return seconds, sum(kind.count for kind in self._fitting([partition]))

        return [max(self.partitions, key=size)]

    def qos_limits(self, partitions: list[Partition]) -> list[QosLimits]:
        """Return the limits of the job's QOS, under those of each partition's."""
        cluster = self.cluster
        name = self.qos or cluster.default_qos.get((self.account or "").lower(), "normal")
        own = cluster.qos.get(name, QosLimits())
        return [own.under(cluster.qos.get(partition.qos or "", QosLimits())) for partition in partitions]

    def _named(self, name: str) -> Partition:
        if partition := self.cluster.partition(name):
            return partition
        names = [partition.name for partition in self.cluster.partitions]
        fix = f"--partition {nearest(name, names) or names[0]}"
        raise ImpossibleError(f'there is no partition "{name}"', f"There are: {', '.join(names)}.", fix)

    @property
    def where(self) -> str:
        return f'partition "{self.partitions[0].name}"' if len(self.partitions) == 1 else "these partitions"

    def _no_such_gpus(self) -> ImpossibleError:
        stock = Counter[tuple[str, int]]()
        for kind in self.cluster.nodes_in(self.partitions):
            stock.update(dict.fromkeys(kind.gpus, kind.count))
        has = " and ".join(f"{name or 'GPUs'} ({plural(n, 'node')}, {each} each)" for (name, each), n in stock.items())
        same = [each for name, each in stock if self.gpu_type is None or name.lower() == self.gpu_type.lower()]
        words = [self.gpu_type, "GPUs"]
        if same and max(same) < (self.gpus_per_node or 0):
            words.insert(0, str(self.gpus_per_node))
        elif same:
            words.append(f"and the features {self.constraint}")
        title = f"no node in {self.where} has {' '.join(filter(None, words))}"
        return ImpossibleError(
            title, f"It has {has or 'no GPUs'}.", self._other_gpus(list(stock), max(same, default=0))
        )

    def _other_gpus(self, stock: list[tuple[str, int]], most_of_type: int) -> str:
        """Suggest a request that the cluster can meet."""
        kinds = self.cluster.nodes_in(self.partitions)
        count = self.gpus_per_node or self.gpus or 1
        if elsewhere := [partition.name for partition in self.cluster.partitions if self._fitting([partition])]:
            return " or ".join(f"--partition {name}" for name in elsewhere[:4])
        if most_of_type >= (self.gpus_per_node or 1):
            return "another --constraint"
        if most_of_type:
            there_are = sum(kind.count for kind in kinds if kind.gpus_of(self.gpu_type) >= most_of_type)
            nodes = min(math.ceil(count * (self.spec.nodes or 1) / most_of_type), there_are)
            return f"--nodes {nodes} --gpus-per-node {Gpus(most_of_type, self.gpu_type)}"
        return self._other_type(stock, kinds, count)

    def _other_type(self, stock: list[tuple[str, int]], kinds: list[NodeKind], count: int) -> str:
        if not stock:
            return f"leave out {self.gpu_flag}"
        if any(self.gpu_type in kind.features for kind in kinds):
            return f"--constraint {self.gpu_type} {self.gpu_flag} {count}"
        typed = (self.gpu_type or "").lower()
        name = max((name for name, _ in stock), key=lambda name: sum(letter in typed for letter in name.lower()))
        most = max(each for other, each in stock if other == name)
        return f"{self.gpu_flag} {Gpus(min(count, most) if self.gpus_per_node else count, name or None)}"
