"""From what was asked for to nodes, ranks, CPUs and memory. Pure. Only the certainly impossible is refused."""

import math
import re
from collections import Counter
from collections.abc import Callable

from computeai_hpc.errors import InputError, nearest
from computeai_hpc.schedulers.slurm.discovery import Cluster, NodeKind, Partition
from computeai_hpc.sites.policy import Policy
from computeai_hpc.sites.profile import Flavor, GpuType, Profile
from computeai_hpc.spec.job import JobSpec, flag, split_gres
from computeai_hpc.spec.plan import LAUNCHERS, Allocation
from computeai_hpc.spec.units import (
    MEGABYTE,
    Gpus,
    format_duration,
    parse_duration,
    parse_gpus,
    parse_size,
    plural,
    slurm_size,
)

DEFAULT_SECONDS = 4 * 3600
MAX_LOCAL_RANKS = 256


class ImpossibleError(InputError):
    """Refused on facts about the cluster, which may be out of date."""


class Resources:
    def __init__(self, spec: JobSpec, launcher: str, profile: Profile, policy: Policy, cluster: Cluster) -> None:
        self.notes: list[str] = []
        self._spec, self._launcher, self._profile, self._policy = spec, launcher, profile, policy
        self._cluster = cluster
        self._flavor = profile.flavors.get(spec.flavor or "", Flavor())
        self._known = bool(
            cluster.nodes and cluster.partitions
        )  # false without Slurm, and where the site keeps them private
        self._read_gpus()
        self._apply_site_rules()
        self._choose_partitions()
        self._lay_out()
        self._check_nodes()
        cpus = self._cpus()
        memory_mb, memory_per = self._memory(cpus)
        self.allocation = Allocation(
            ranks=self._ranks,
            nodes=self._nodes,
            ranks_per_node=self._ranks_per_node,
            gpus=self._total or 0,
            gpus_per_node=self._per_node,
            gpu_type=self._type,
            other_gres=self._other_gres,
            cpus_per_task=cpus,
            memory_mb=memory_mb,
            memory_per=memory_per,  # type: ignore[arg-type]
            seconds=self._seconds(),
            partition=self._partition,
            account=self._account,
            qos=spec.qos,
            constraint=self._constraint,
        )

    def _read_gpus(self) -> None:
        spec = self._spec
        from_gres, self._other_gres = split_gres(spec.gres or "")
        if from_gres and spec.gpus_per_node:
            raise InputError("--gres and --gpus-per-node both ask for GPUs", fix="keep one of them")
        typed = spec.gpus_per_node or from_gres
        per_node = parse_gpus(typed, "--gpus-per-node") if typed else Gpus(0)
        total = parse_gpus(spec.gpus, "--gpus") if spec.gpus else Gpus(0)
        if total.type and per_node.type and total.type != per_node.type:
            raise InputError("--gpus and --gpus-per-node name different types", fix="keep one of them")
        self._total, self._per_node = total.number or None, per_node.number or None
        self._wants_gpus = bool(self._total or self._per_node)
        self._type = (total.type or per_node.type) if self._wants_gpus else None
        self._gpu_flag = "--gpus-per-node" if self._per_node else "--gpus"

    def _apply_site_rules(self) -> None:
        spec, profile = self._spec, self._profile
        named = (self._type or profile.default_gpu_type or "").lower() if self._wants_gpus else ""
        if named and profile.gpu_types and named not in profile.gpu_types:
            fix = f"{self._gpu_flag} {Gpus(self._per_node or self._total or 1, next(iter(profile.gpu_types)))}"
            raise InputError(f"{profile.site} has no {named} GPUs", f"It has {', '.join(profile.gpu_types)}.", fix)
        rule = profile.gpu_types.get(named, GpuType())
        self._type = None if profile.gpu_types else self._type or named or None
        self._partition = spec.partition or rule.partition
        wanted = [spec.constraint, rule.constraint, profile.gpu_constraint if self._wants_gpus else None]
        if any(self._flavor.architecture in kind.features for kind in self._cluster.nodes):
            wanted.append(self._flavor.architecture)
        # A constraint of the user's own that already names the site's is left as it is.
        extra = [c for c in wanted[1:] if c and c not in re.split(r"[^\w.-]+", spec.constraint or "")]
        own = f"({spec.constraint})" if extra and "|" in (spec.constraint or "") else spec.constraint
        self._constraint = "&".join(filter(None, [own, *extra])) or None
        self._account = spec.account or (spec.project and spec.project.strip().lower())
        if self._account and "@" not in self._account:
            self._account += rule.account_suffix
        if profile.account_required and not self._account:
            raise InputError(f"{profile.site} needs an account for every job", fix="--account PROJECT")

    def _fitting(self, partitions: list[Partition]) -> list[NodeKind]:
        kinds = self._cluster.nodes_in(partitions)
        if self._constraint and re.fullmatch(r"[\w.-]+([&,][\w.-]+)*", self._constraint):
            features = set(re.split("[&,]", self._constraint))
            kinds = [kind for kind in kinds if features <= set(kind.features)] or kinds
        if self._wants_gpus and self._profile.gpu_request != "none":
            kinds = [kind for kind in kinds if kind.gpus_of(self._type) >= (self._per_node or 1)]
        return kinds

    def _choose_partitions(self) -> None:
        cluster = self._cluster
        self._partitions = [self._named(name) for name in (self._partition or "").split(",") if name and self._known]
        if not self._partitions and self._known:
            default = [partition for partition in cluster.partitions if partition.default]
            self._partitions = cluster.partitions if cluster.submit_filter or not default else default
            others = [p for p in cluster.partitions if p.open and self._fitting([p])]
            if not self._fitting(self._partitions) and len(others) == 1:
                self._partitions, self._partition = others, others[0].name
                self.notes.append(f'Using partition "{self._partition}", the only one with such GPUs.')
        self._kinds = self._fitting(self._partitions)
        if self._known and not self._kinds and self._wants_gpus:
            raise self._no_such_gpus()
        spellings = (
            name for kind in self._kinds for name, _ in kind.gpus if name.lower() == (self._type or "-").lower()
        )
        self._type = next(spellings, self._type)

    def _named(self, name: str) -> Partition:
        if partition := self._cluster.partition(name):
            return partition
        names = [partition.name for partition in self._cluster.partitions]
        fix = f"--partition {nearest(name, names) or names[0]}"
        raise ImpossibleError(f'there is no partition "{name}"', f"There are: {', '.join(names)}.", fix)

    @property
    def _where(self) -> str:
        return f'partition "{self._partitions[0].name}"' if len(self._partitions) == 1 else "these partitions"

    def _no_such_gpus(self) -> ImpossibleError:
        kinds = self._cluster.nodes_in(self._partitions)
        stock = Counter[tuple[str, int]]()
        for kind in kinds:
            stock.update(dict.fromkeys(kind.gpus, kind.count))
        has = " and ".join(f"{name or 'GPUs'} ({plural(n, 'node')}, {each} each)" for (name, each), n in stock.items())
        same = [each for name, each in stock if self._type is None or name.lower() == self._type.lower()]
        what = " ".join(filter(None, [str(self._per_node) if same else "", self._type, "GPUs"]))
        count = self._per_node or self._total or 1
        if elsewhere := [p.name for p in self._cluster.partitions if self._fitting([p])]:
            fix = " or ".join(f"--partition {name}" for name in elsewhere[:4])
        elif same:
            there_are = sum(kind.count for kind in kinds if kind.gpus_of(self._type) >= max(same))
            nodes = min(math.ceil(count * (self._spec.nodes or 1) / max(same)), there_are)
            fix = f"--nodes {nodes} --gpus-per-node {Gpus(max(same), self._type)}"
        elif stock and any(self._type in kind.features for kind in kinds):
            fix = f"--constraint {self._type} {self._gpu_flag} {count}"
        elif stock:
            typed = (self._type or "").lower()
            name = max((name for name, _ in stock), key=lambda name: sum(c in typed for c in name.lower()))
            most = max(each for other, each in stock if other == name)
            fix = f"{self._gpu_flag} {Gpus(min(count, most) if self._per_node else count, name or None)}"
        else:
            fix = f"leave out {self._gpu_flag}"
        return ImpossibleError(f"no node in {self._where} has {what}", f"It has {has or 'no GPUs'}.", fix)

    def _lay_out(self) -> None:
        spec, nodes, total, per_node = self._spec, self._spec.nodes, self._total, self._per_node
        if total and per_node:
            if total % per_node or (nodes and nodes * per_node != total):
                raise InputError("--gpus, --gpus-per-node and --nodes do not agree", fix="leave out --gpus")
            nodes = total // per_node
        elif total:
            if not self._known and self._cluster.version and not nodes and total > 1:
                detail = "This site keeps its nodes private, so it is not known how many GPUs one has."
                raise InputError(f"--gpus {total} needs a number of nodes here", detail, "--nodes N")
            largest = max((kind.gpus_of(self._type) for kind in self._kinds), default=total) or total
            nodes = nodes or math.ceil(total / largest)
            if not nodes <= total <= nodes * largest:
                fix = f"--nodes {math.ceil(total / largest)}"
                title = f"{plural(total, 'GPU')} cannot be spread over {plural(nodes, 'node')}"
                raise ImpossibleError(title, f"A node has at most {largest}, and each needs at least one.", fix)
            per_node = None if total % nodes else total // nodes
        is_one_each = LAUNCHERS[self._launcher].one_on_each_node and not spec.ntasks
        each = spec.ntasks_per_node or (1 if is_one_each else per_node)
        if not nodes and (each or not spec.ntasks):
            nodes = math.ceil((spec.ntasks or 1) / (each or 1))
        if self._launcher == "none":
            if (spec.ntasks_per_node or 1) > 1 or (spec.ntasks or 1) > (nodes or 1):
                detail = "With --launcher none, which torchrun and accelerate get by default, there is one per node."
                raise InputError("this command cannot be given a number of ranks", detail, "--launcher torch")
            each = 1
        uneven = bool(total) and not per_node
        if uneven and (each or spec.ntasks not in (None, total) or self._profile.gpu_request in ("srun", "none")):
            raise InputError(f"{total} GPUs do not divide among {nodes} nodes", fix="--nodes N --gpus-per-node M")
        self._ranks = spec.ntasks or (total if uneven else None) or (nodes or 1) * (each or 1)
        if nodes and not nodes <= self._ranks <= nodes * (spec.ntasks_per_node or self._ranks):
            raise InputError(f"--ntasks {self._ranks} does not fit {plural(nodes, 'node')}", fix="leave out --ntasks")
        self._nodes = spec.nodes if uneven else nodes
        self._ranks_per_node = self._ranks // nodes if nodes and self._ranks % nodes == 0 else None
        self._per_node, self._total = per_node, total or (per_node or 0) * (nodes or 1)
        self._kinds = self._fitting(self._partitions)
        self._fewest_nodes = nodes or 1

    def _check_nodes(self) -> None:
        if not self._known:
            if self._ranks > MAX_LOCAL_RANKS and not self._cluster.version:
                detail = f"Without Slurm the limit is {MAX_LOCAL_RANKS}."
                raise InputError(f"{self._ranks} ranks are too many for one machine", detail, "--ntasks 2")
            return
        most = sum(kind.count for kind in self._kinds)
        if not self._spec.qos:  # which may override a partition's limits
            most = min(most, max(partition.max_nodes or most for partition in self._partitions))
        if self._kinds and self._fewest_nodes > most:
            such = f" with {Gpus(self._per_node or 1, self._type)} GPUs" if self._wants_gpus else ""
            raise ImpossibleError(
                f"a job in {self._where} cannot have {plural(self._fewest_nodes, 'node')}{such}",
                f"The most is {most}.",
                f"--gpus {Gpus(most * max(k.gpus_of(self._type) for k in self._kinds), self._type)}"
                if self._gpu_flag == "--gpus" and self._wants_gpus
                else f"--nodes {most}",
            )

    def _share(self, of: Callable[[NodeKind], int]) -> int | None:
        """For each GPU, on the node where that is least, so that the default rules out no node."""
        with_gpus = [kind for kind in self._kinds if kind.gpus] if self._wants_gpus else []
        return min((of(kind) // kind.gpus_of(None) for kind in with_gpus if kind.gpus_of(None)), default=None)

    def _least(self, limit: Callable[[Partition], int | None], *others: int | None) -> int | None:
        return min(filter(None, [*map(limit, self._partitions), *others]), default=None)

    def _cpus(self) -> int | None:
        ranks = self._ranks_per_node or 1
        if asked := self._spec.cpus_per_task or (self._flavor.cpus and max(1, self._flavor.cpus // ranks)):
            most = max((kind.cpus for kind in self._kinds), default=None)
            if most and asked * ranks > most:
                title = f"no node in {self._where} has {asked * ranks} CPUs"
                detail = f"That is {plural(ranks, 'rank')} of {asked}; the largest has {most}."
                raise ImpossibleError(title, detail, f"--cpus-per-task {max(1, most // ranks)}")
            return asked
        share = self._share(lambda kind: kind.cpus)
        site_decides = not self._profile.cpu_share or self._policy.lock_on("cpus_per_task")
        if not share or site_decides or any(partition.sets_cpus for partition in self._partitions):
            return None
        if self._per_node and not self._ranks_per_node:
            ranks = math.ceil(self._ranks / self._fewest_nodes)
        on_node = self._least(lambda partition: partition.max_cpus_per_node, share * (self._per_node or 1)) or 1
        return max(1, min(on_node // ranks, self._policy.ceiling("cpus_per_task") or on_node))

    def _memory(self, cpus: int | None) -> tuple[int | None, str]:
        spec = self._spec
        asked = {key: text for key in ("mem", "mem_per_cpu", "mem_per_gpu") if (text := getattr(spec, key))}
        if len(asked) > 1:
            raise InputError(f"{' and '.join(map(flag, asked))} cannot be used together", fix="keep one of them")
        for key, text in asked.items():
            if not self._profile.memory_flags:
                detail = "Memory there follows from the number of CPUs."
                raise InputError(f"{self._profile.site} refuses {flag(key)}", detail, "--cpus-per-task instead")
            megabytes = math.ceil(parse_size(text, flag(key)) / MEGABYTE)
            most = max((kind.memory_mb for kind in self._kinds), default=megabytes)
            if megabytes > most and self._cluster.tracks_memory:
                title = f"no node in {self._where} has {slurm_size(megabytes)} of memory"
                raise ImpossibleError(title, f"The largest has {slurm_size(most)}.", f"--mem {slurm_size(most)}")
            return megabytes, key.partition("_per_")[2] or "node"
        share = self._share(lambda kind: kind.memory_mb)
        site_decides = not self._profile.memory_flags or not self._cluster.tracks_memory or self._policy.lock_on("mem")
        if not share or site_decides or any(partition.sets_memory for partition in self._partitions):
            return None, "node"
        # Memory beyond MaxMemPerCPU would make Slurm add CPUs, and charge for them.
        per_cpu = self._least(lambda partition: partition.max_memory_per_cpu)
        by_cpus = per_cpu and per_cpu * (cpus or 1) * (self._ranks_per_node or 1)
        ceiling = (self._policy.ceiling("mem") or 0) // MEGABYTE // (1 if self._per_node else self._total or 1)
        wanted = share * (self._per_node or 1)
        least = self._least(lambda partition: partition.max_memory_per_node, wanted, by_cpus, ceiling)
        return least, "node" if self._per_node else "gpu"

    def _seconds(self) -> int | None:
        limits = [partition.max_seconds or math.inf for partition in self._partitions] or [math.inf]
        if self._spec.time is None:
            ceiling = self._policy.ceiling("time")
            return int(min(DEFAULT_SECONDS, max(limits), ceiling or math.inf)) if self._known else ceiling
        seconds = parse_duration(self._spec.time, "--time")
        if seconds > max(limits) and not self._spec.qos:
            limit, asked = format_duration(max(limits)), format_duration(seconds)
            raise ImpossibleError(
                f"--time {self._spec.time} is over the limit of {self._where}",
                f"The limit is {limit}. Slurm might accept the job, and would never start it.",
                f"--time {limit} --total-time {asked}, which goes on in slices",
            )
        return seconds
