"""Make one request of --gpu-types or of several partitions, which starts wherever there is room first. Pure."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, NodeKind, Partition
from computeai_hpc.cluster.schedulers.slurm.node_groups import NodeGroup
from computeai_hpc.cluster.site.policy import Policy
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.units import format_duration
from computeai_hpc.errors import InputError, UnreachableError
from computeai_hpc.jobs.planning import candidates, constraints, gpu_types, node_shares, resources, type_selection
from computeai_hpc.jobs.planning.candidates import Place
from computeai_hpc.jobs.planning.gpu_types import NamedType
from computeai_hpc.jobs.planning.partitions import Placement
from computeai_hpc.jobs.planning.resources import ChosenResources
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Resources


class Survey(NamedTuple):
    """What is known of a cluster beyond its facts."""

    list_groups: Callable[[], list[NodeGroup]]
    check_access: Callable[[Resources], None]  # It raises InputError if the user's account cannot have these.


class FirstFree:
    """Chooses the resources of a job that has several types of GPU or several partitions to start on."""

    def __init__(self, launcher: str, profile: Profile, policy: Policy, cluster: ClusterFacts, survey: Survey) -> None:
        self._launcher = launcher
        self._profile = profile
        self._policy = policy
        self._cluster = cluster
        self._survey = survey
        self._groups: list[NodeGroup] = []

    def resolve(self, spec: JobSpec) -> ChosenResources:
        """Return what to ask Slurm for. Raise InputError if the job can run in none of its places."""
        types = self._find_types(spec)
        names = list(dict.fromkeys(filter(None, map(str.strip, (spec.partition or "").split(",")))))
        spec = replace(spec, gpu_types=None, partition=",".join(names) or None)
        if not types and len(names) < 2:
            return self._resolve_plainly(spec)
        self._place(spec)  # This refuses a partition that does not exist.
        try:
            return self._resolve_in(spec, candidates.list_places(types, names, self._profile, self._cluster))
        except UnreachableError:
            if types:
                raise
            # A dry run still succeeds, and Slurm can take a list of partitions as it is.
            return self._resolve_plainly(spec)

    def _resolve_in(self, spec: JobSpec, places: list[Place]) -> ChosenResources:
        found = candidates.find(spec, places, self._fit)
        if not found.fitting:
            raise found.choose_refusal()
        allocation, notes = self._merge(spec, found.fitting)
        return ChosenResources(allocation, list(dict.fromkeys([*found.list_notes(), *notes])))

    def _find_types(self, spec: JobSpec) -> list[NamedType]:
        if not spec.gpu_types:
            return []
        names = gpu_types.read_names(spec.gpu_types)
        is_local = not self._cluster.version and not self._cluster.nodes
        if not gpu_types.wants_whole_gpus(spec) or is_local:
            return []
        if len(names) > 1:
            # A node that is newer than the cached facts must be excluded too.
            self._groups = self._survey.list_groups()
            self._cluster = replace(self._cluster, nodes=[group.kind for group in self._groups])
        return gpu_types.find_all(spec, self._profile, self._cluster)

    def _resolve_plainly(self, spec: JobSpec) -> ChosenResources:
        return resources.resolve(spec, self._launcher, self._profile, self._policy, self._cluster)

    def _place(self, spec: JobSpec) -> Placement:
        """Return the partitions and the QOS of a job, whichever GPUs it has."""
        plain = replace(spec, gpus=None, gpus_per_node=None, gres=None)
        return Placement(plain, self._profile, self._cluster)

    def _fit(self, spec: JobSpec) -> Resources:
        asked = self._resolve_plainly(spec).allocation
        candidates.check_qos(self._place(replace(spec, partition=asked.partition, qos=asked.qos)), asked)
        self._survey.check_access(asked)
        return asked

    def _merge(self, spec: JobSpec, fitting: dict[Place, Resources]) -> ChosenResources:
        """Return one request that can start in any of these places."""
        _check_same_charge(fitting)
        first = next(iter(fitting.values()))
        names = self._name_partitions(fitting)
        partitions = self._cluster.partitions_for(",".join(names.values()))
        self._cluster = node_shares.without_partial_defaults(self._cluster, partitions, first)
        spec = replace(spec, nodes=first.nodes, qos=first.qos)
        of_each_type = self._resolve_each_type(spec, names)
        asked = _take_least([chosen.allocation for chosen in of_each_type.values()])
        seconds, time_notes = _choose_seconds(spec, fitting, self._cluster)
        asked = replace(asked, seconds=seconds, partition=self._join_partitions(list(names.values()), asked))
        notes = [note for chosen in of_each_type.values() for note in chosen.notes] + time_notes
        placement = self._place(replace(spec, partition=asked.partition))
        if len(of_each_type) > 1:
            asked, kinds, type_notes = self._keep_to_types(spec, asked, of_each_type)
            notes += type_notes
        else:
            kinds = self._list_kinds_of_one_type(asked, placement.partitions)
            asked = self._name_types(asked, next(iter(of_each_type)))
        if len(fitting) > 1:
            asked, share_notes = node_shares.follow_node(asked, placement, kinds, self._policy)
            notes += share_notes
        return ChosenResources(asked, notes)

    def _name_partitions(self, fitting: dict[Place, Resources]) -> dict[Place, str]:
        """Return the partition of each place. It is empty for all of them if the site may choose for all."""
        if not any(asked.partition for asked in fitting.values()):
            return dict.fromkeys(fitting, "")
        return {place: asked.partition or self._find_unnamed(place) for place, asked in fitting.items()}

    def _find_unnamed(self, place: Place) -> str:
        """Return the partition that a type would get without naming one, since a list must name it."""
        cluster = self._cluster
        gpu_type = place.gpu_type
        having = [one for one in cluster.partitions if gpu_type and any(map(gpu_type.is_on, cluster.nodes_in([one])))]
        if not having:
            raise InputError("the partitions of these types of GPU are not known", fix="--partition A,B")
        return max(having, key=lambda partition: (partition.default, partition.open)).name

    def _resolve_each_type(self, spec: JobSpec, names: dict[Place, str]) -> dict[NamedType | None, ChosenResources]:
        """Plan each type in all of its partitions, with the CPUs that suit every type. Memory may depend on those."""
        lists: dict[NamedType | None, list[str]] = {}
        for place, name in names.items():
            lists.setdefault(place.gpu_type, []).append(name)
        specs = {gpu_type: Place(gpu_type, ",".join(own) or None).narrow(spec) for gpu_type, own in lists.items()}
        cpus = _take_least([self._resolve_plainly(one).allocation for one in specs.values()]).cpus_per_task
        return {gpu_type: self._resolve_plainly(replace(one, cpus_per_task=cpus)) for gpu_type, one in specs.items()}

    def _join_partitions(self, names: list[str], asked: Resources) -> str | None:
        names = list(dict.fromkeys(filter(None, names)))
        source = self._policy.disabled.get("partition_lists")
        if source and len(names) > 1:
            title = f"these types of GPU are in different partitions: {', '.join(names)}"
            raise InputError(title, f"Lists of partitions are turned off by {source}.", f"--partition {names[0]}")
        known = list(filter(None, map(self._cluster.partition, names)))
        if asked.gpus and asked.cpus_per_task is None and known:
            names = [partition.name for partition in node_shares.order_by_default_cpus(known)]
        return ",".join(names) or None

    def _list_kinds_of_one_type(self, asked: Resources, partitions: list[Partition]) -> list[NodeKind]:
        kinds = constraints.filter_kinds(self._cluster.nodes_in(partitions), asked.constraint, self._cluster.nodes)
        return [kind for kind in kinds if kind.count_gpus(asked.gpu_type)]

    def _name_types(self, asked: Resources, gpu_type: NamedType | None) -> Resources:
        """Add what a job needs to say which type it got, where its request to Slurm names none."""
        if gpu_type and not asked.gpu_type:
            return replace(asked, gpu_types=[gpu_type.name])
        names = (asked.partition or "").split(",")
        if not asked.gpus or asked.gpu_type or len(names) < 2:
            return asked
        lists: dict[str, list[str]] = {}
        for group in self._survey.list_groups():
            types = [name for name, _ in group.kind.gpus]
            if len(types) == 1 and types[0] and not set(names).isdisjoint(group.kind.partitions):
                lists.setdefault(types[0].lower(), []).append(group.names)
        return replace(asked, nodes_by_type={name: ",".join(nodes) for name, nodes in lists.items()})

    def _keep_to_types(
        self, spec: JobSpec, asked: Resources, of_each_type: dict[NamedType | None, ChosenResources]
    ) -> tuple[Resources, list[NodeKind], list[str]]:
        """Return the request for any of these types and no other, the nodes that it may get, and notes."""
        wanted = [
            type_selection.Wanted(gpu_type, chosen.allocation.constraint)
            for gpu_type, chosen in of_each_type.items()
            if gpu_type
        ]
        shared = constraints.add_features(spec.constraint, self._profile.gpu_constraint)
        # Slurm uses the features of --prefer in place of the constraint.
        is_replaced = any(flag.strip().startswith("--pref") for flag in spec.sbatch or [])
        may_extend = constraints.may_extend(shared) and not is_replaced
        reachable = self._list_reachable(asked.partition, None if is_replaced else shared)
        selection = type_selection.select(wanted, reachable, replace(asked, constraint=shared), may_extend)
        _check_each_has_nodes(selection, reachable)
        asked = replace(
            asked,
            gpu_type=None,
            gpu_types=list(selection.kinds_by_type),
            nodes_by_type={name: self._name_nodes(kinds) for name, kinds in selection.kinds_by_type.items()},
            constraint=selection.constraint,
            excluded_nodes=self._name_nodes(selection.excluded) or None,
        )
        notes = []
        if selection.may_mix:
            notes.append("The job's nodes may have different types of GPU, since no feature tells the types apart.")
        return asked, [kind for kinds in selection.kinds_by_type.values() for kind in kinds], notes

    def _list_reachable(self, partition: str | None, constraint: str | None) -> list[NodeKind]:
        """Return the nodes that a request for GPUs of no type may get."""
        cluster = self._cluster
        partitions = cluster.partitions_for(partition)
        if cluster.submit_filter or self._profile.routes_jobs or not partitions:
            kinds = cluster.nodes  # The site may move the job.
        else:
            kinds = cluster.nodes_in(partitions)
        if self._profile.gpu_request not in ("srun", "none"):
            kinds = [kind for kind in kinds if kind.gpus]
        return constraints.filter_kinds(kinds, constraint, cluster.nodes)

    def _name_nodes(self, kinds: list[NodeKind]) -> str:
        return ",".join(group.names for group in self._groups if group.kind in kinds)


def _check_same_charge(fitting: dict[Place, Resources]) -> None:
    """Refuse places that need different accounts or QOSes, of which a job has one."""
    names = {place: place.gpu_type.name if place.gpu_type else place.partition for place in fitting}
    first = next(iter(fitting))
    for place, asked in fitting.items():
        both = f"{names[first]} and {names[place]}"
        if asked.account != fitting[first].account:
            detail = f"They are charged to {fitting[first].account} and {asked.account}, and a job has one account."
            raise InputError(f"one job cannot wait for both {both} here", detail, f"--gpu-types {names[first]}")
        if asked.qos != fitting[first].qos:
            raise InputError(f"{both} would get different QOSes", fix=f"--qos {asked.qos} or {fitting[first].qos}")


def _check_each_has_nodes(selection: type_selection.Selection, reachable: list[NodeKind]) -> None:
    for name, kinds in selection.kinds_by_type.items():
        others = {other for kind in reachable if kind.count_gpus(name) for other, _ in kind.gpus}
        unnamed = sorted({other.lower() for other in others} - set(selection.kinds_by_type))
        if unnamed and not kinds:
            raise InputError(
                f"every node with {name} GPUs also has {', '.join(unnamed)}",
                "Slurm might give the job any GPU of such a node.",
                f"--gpus {name}:N, or add {','.join(unnamed)} to --gpu-types",
            )


def _take_least(requests: list[Resources]) -> Resources:
    """Return the first request, with the CPUs and the memory that fit wherever any of them does."""
    cpus = min((asked.cpus_per_task for asked in requests if asked.cpus_per_task), default=None)
    memory_mb = min((asked.memory_mb for asked in requests if asked.memory_mb is not None), default=None)
    return replace(requests[0], cpus_per_task=cpus, memory_mb=memory_mb)


def _choose_seconds(
    spec: JobSpec, fitting: dict[Place, Resources], cluster: ClusterFacts
) -> tuple[int | None, list[str]]:
    """Return the time limit, and a note if it is a default that one partition has shortened."""
    limited = [asked for asked in fitting.values() if asked.seconds]
    if not limited:
        return None, []
    shortest = min(limited, key=lambda asked: asked.seconds or 0)
    longest = max(asked.seconds or 0 for asked in limited)
    if shortest.seconds == longest:
        return longest, []
    if spec.time:
        # This is under --time-min. Slurm cuts a slice to what the job's partition allows, if it takes the job at all.
        return shortest.seconds if cluster.checks_every_partition else longest, []
    limit = format_duration(shortest.seconds or 0)
    return shortest.seconds, [f"The time limit is {limit}, which suits every partition. For more, give --time."]
