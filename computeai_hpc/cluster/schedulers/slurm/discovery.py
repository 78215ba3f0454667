"""What a cluster has, from scontrol."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from computeai_hpc.cluster.schedulers.slurm import commands, tres
from computeai_hpc.common.units import slurm_seconds
from computeai_hpc.errors import ComputeAIError

_SLICE = re.compile(r"(\d)g\.\d+gb", re.I)
_SLICES_OF_A_GPU = 7


def is_slice(gpu_type: str) -> bool:
    """Say whether this names a MIG slice, such as a100_1g.10gb."""
    return _SLICE.search(gpu_type) is not None


class NodeKind(msgspec.Struct, frozen=True, kw_only=True):
    """Nodes that are alike. Those that are down count too: they may come back."""

    count: int = 0
    cpus: int
    threads: int = 1  # Slurm counts so many CPUs for each core.
    architecture: str = ""
    memory_mb: int
    gpus: tuple[tuple[str, int], ...] = ()  # the type is "" where the site names none
    shards: int = 0
    features: tuple[str, ...] = ()
    partitions: tuple[str, ...] = ()

    @property
    def has_whole_gpus(self) -> bool:
        return not all(is_slice(name) for name, _ in self.gpus)

    def gpus_of(self, gpu_type: str | None) -> int:
        """Count its GPUs of a type. With no type, MIG slices count only on a node that has nothing else."""
        if gpu_type:
            return sum(count for name, count in self.gpus if name.lower() == gpu_type.lower())
        return sum(count for name, count in self.gpus if not (self.has_whole_gpus and is_slice(name)))

    def shares(self, gpu_type: str | None) -> int:
        """Return the number of equal parts into which the node divides, for jobs with one such GPU."""
        if not self.has_whole_gpus or is_slice(gpu_type or ""):
            return sum(count for _, count in self.gpus)
        sevenths = sum(int(size[1]) * count for name, count in self.gpus if (size := _SLICE.search(name)))
        return self.gpus_of(None) + math.ceil(sevenths / _SLICES_OF_A_GPU)


class QosLimits(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    max_seconds: int | None = None
    per_job: tres.Amounts = {}
    per_user: tres.Amounts = {}
    per_node: tres.Amounts = {}

    def under(self, partitions: "QosLimits") -> "QosLimits":
        """Return the limits that hold in a partition, whose QOS overrides a job's."""
        return QosLimits(
            max_seconds=partitions.max_seconds or self.max_seconds,
            per_job=self.per_job | partitions.per_job,
            per_user=self.per_user | partitions.per_user,
            per_node=self.per_node | partitions.per_node,
        )


class Partition(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    default: bool = False
    open: bool = True  # up, visible, and not kept for certain accounts or groups
    max_seconds: int | None = None
    max_nodes: int | None = None
    max_cpus_per_node: int | None = None
    max_memory_per_node: int | None = None
    max_memory_per_cpu: int | None = None
    cpus_per_gpu: int | None = None  # The site's own default.
    sets_memory: bool = False  # The site has its own default for each GPU.
    preempt_mode: str = "OFF"
    grace_seconds: int = 0
    qos: str | None = None
    allowed_accounts: tuple[str, ...] = ()  # none for all
    denied_accounts: tuple[str, ...] = ()
    whole_nodes: bool = False
    default_memory_per_cpu: int | None = None

    def admits(self, accounts: set[str]) -> bool:
        if self.allowed_accounts:
            return not accounts.isdisjoint(self.allowed_accounts)
        return accounts.isdisjoint(self.denied_accounts)


class ClusterFacts(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    version: str = ""
    accounting: bool = False
    submit_filter: bool = False  # the site's plugin may move a job to another partition
    tracks_memory: bool = True
    kill_wait: int = 30
    max_array_size: int = 1001
    max_job_count: int = 10_000
    enforces_limits: bool = False
    counts_hours_ahead: bool = False
    counted: tuple[str, ...] = ()  # the resources that accounting records
    appends_logs: bool = False
    partitions: list[Partition] = []
    nodes: list[NodeKind] = []
    qos: dict[str, QosLimits] = {}
    default_qos: dict[str, str] = {}  # The user's, in each account. "" stands for their default account.

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    def partition(self, name: str) -> Partition | None:
        return next((partition for partition in self.partitions if partition.name == name), None)

    def partitions_for(self, asked: str | None) -> list[Partition]:
        return [p for p in self.partitions if (p.name in asked.split(",") if asked else p.default)]

    def nodes_in(self, partitions: list[Partition]) -> list[NodeKind]:
        return [kind for kind in self.nodes if any(p.name in kind.partitions for p in partitions)]


def _shown(what: str, environ: Mapping[str, str]) -> str:
    try:
        return commands.run(["scontrol", "--all", "--oneliner", "show", what], environ)
    except commands.SlurmRefusal as refusal:
        if not commands.is_private(refusal.detail):
            raise
        return ""


def node_kinds(environ: Mapping[str, str]) -> list[NodeKind]:
    """One for each node."""
    return list(map(node_kind, rows_of(_shown("node", environ), "NodeName")))


def gpu_types_by_node(environ: Mapping[str, str]) -> dict[str, list[str]]:
    rows = rows_of(_shown("node", environ), "NodeName")
    return {row["NodeName"]: [name.lower() for name, _ in gres_of(row.get("Gres", ""), "gpu")] for row in rows}


def host_names(node_list: str, environ: Mapping[str, str]) -> list[str]:
    """Spell out a list such as n[1-4]. scontrol does that without asking the controller."""
    if "[" not in node_list:
        return node_list.split(",")
    return commands.run(["scontrol", "show", "hostnames", node_list], environ).split()


def discover(environ: Mapping[str, str], nodes_of: Callable[[str], list[NodeKind]]) -> ClusterFacts:
    """`nodes_of` is told the version of Slurm."""
    config = settings_of(commands.run(["scontrol", "show", "config"], environ))
    return _cluster(config, _shown("partition", environ), nodes_of(config.get("SLURM_VERSION", "")))


def node_addresses(template: str, hosts: dict[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """From nodes' names, each with its host's. Neither need resolve; the address at which Slurm reaches it does."""
    known = {}
    if "{address}" in template:
        with suppress(ComputeAIError):
            shown = commands.run(["scontrol", "--oneliner", "show", "node", ",".join(hosts)], environ, timeout=15)
            known = {row["NodeName"]: row.get("NodeAddr") for row in rows_of(shown, "NodeName")}
    return {
        node: template.replace("{address}", known.get(node) or host).replace("{hostname}", host.split(".")[0])
        for node, host in hosts.items()
    }


def node_address(template: str, node_name: str, host_name: str, environ: Mapping[str, str]) -> str:
    return node_addresses(template, {node_name: host_name}, environ)[node_name]


def settings_of(config_text: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) *= (.*)$", config_text, re.M))


def _cluster(config: dict[str, str], partitions_text: str, nodes: list[NodeKind]) -> ClusterFacts:
    kinds = Counter(nodes)
    array_tasks = re.findall(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    return ClusterFacts(
        name=config.get("ClusterName", "cluster"),
        version=config.get("SLURM_VERSION", ""),
        accounting="slurmdbd" in config.get("AccountingStorageType", ""),
        submit_filter=any(config.get(key, "(null)") != "(null)" for key in ("JobSubmitPlugins", "CliFilterPlugins")),
        tracks_memory="MEMORY" in config.get("SelectTypeParameters", "").upper(),
        kill_wait=_number(config.get("KillWait", "").removesuffix(" sec")) or 30,
        max_array_size=min(int(size) for size in (config.get("MaxArraySize", "1001"), *array_tasks)),
        max_job_count=_number(config.get("MaxJobCount")) or 10_000,
        enforces_limits=bool(re.search("limits|safe", config.get("AccountingStorageEnforce", ""))),
        counts_hours_ahead="safe" in config.get("AccountingStorageEnforce", ""),
        counted=tuple(map(tres.short, _names(config.get("AccountingStorageTRES")))),
        appends_logs=config.get("JobFileAppend", "0").lower() in ("1", "yes"),
        partitions=[_partition(row, config) for row in rows_of(partitions_text, "PartitionName")],
        nodes=[msgspec.structs.replace(kind, count=count) for kind, count in kinds.items()],
    )


def rows_of(text: str, key: str) -> list[dict[str, str]]:
    # Reversed, so that a real field wins over a look-alike in the free text of Reason or Comment.
    lines = (line for line in text.splitlines() if line.startswith(f"{key}="))
    return [dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line))) for line in lines]


def _number(text: str | None) -> int | None:
    return int(text) or None if text and text.isdecimal() else None


def _names(text: str | None) -> tuple[str, ...]:
    return tuple(text.split(",")) if text and text != "(null)" else ()


def gres_of(text: str, name: str) -> list[tuple[str, int]]:
    """The types and counts of one kind in a node's list. The type is "" where the site names none."""
    plain = re.sub(r"\(null\):|\([^)]*\)|:no_consume", "", text)
    return [(kind, int(count)) for kind, count in re.findall(rf"(?:^|,){name}:(?:([^:,]+):)?(\d+)(?=,|$)", plain)]


def threads_of(cpus: int, cores: int, threads_per_core: int) -> int:
    """Return the CPUs of a core. A site may configure fewer than it has threads, and then Slurm counts cores."""
    return threads_per_core if cpus > cores else 1


def node_kind(row: dict[str, str]) -> NodeKind:
    cores = (_number(row.get("Sockets")) or 1) * (_number(row.get("CoresPerSocket")) or 1)
    return NodeKind(
        threads=threads_of(_number(row.get("CPUTot")) or 1, cores, _number(row.get("ThreadsPerCore")) or 1),
        architecture=row.get("Arch", ""),
        cpus=_number(row.get("CPUEfctv")) or _number(row.get("CPUTot")) or 1,
        memory_mb=(_number(row.get("RealMemory")) or 1) - (_number(row.get("MemSpecLimit")) or 0),
        gpus=tuple(gres_of(row.get("Gres", ""), "gpu")),
        shards=sum(count for _, count in gres_of(row.get("Gres", ""), "shard")),
        features=_names(row.get("AvailableFeatures")),
        partitions=_names(row.get("Partitions")),
    )


def _partition(row: dict[str, str], config: dict[str, str]) -> Partition:
    job_defaults = row.get("JobDefaults", "") + config.get("JobDefaults", "")
    cpus_per_gpu = re.search(r"DefCpuPerGPU=(\d+)", job_defaults)
    ordinary = {"State": "UP", "Hidden": "NO", "AllowGroups": "ALL", "AllowAccounts": "ALL", "ReqResv": "NO"}
    return Partition(
        name=row["PartitionName"],
        default=row.get("Default") == "YES",
        open=all(row.get(key, value) == value for key, value in ordinary.items()),
        max_seconds=slurm_seconds(row.get("MaxTime", "")),
        max_nodes=_number(row.get("MaxNodes")),
        max_cpus_per_node=_number(row.get("MaxCPUsPerNode")),
        max_memory_per_node=_number(row.get("MaxMemPerNode")) or _number(config.get("MaxMemPerNode")),
        max_memory_per_cpu=_number(row.get("MaxMemPerCPU")) or _number(config.get("MaxMemPerCPU")),
        cpus_per_gpu=int(cpus_per_gpu[1]) if cpus_per_gpu else None,
        sets_memory="DefMemPerGPU" in job_defaults,
        preempt_mode=row.get("PreemptMode", "OFF"),
        qos=None if row.get("QoS", "N/A") == "N/A" else row["QoS"],
        grace_seconds=_number(row.get("GraceTime")) or 0,
        allowed_accounts=() if row.get("AllowAccounts") == "ALL" else _names(row.get("AllowAccounts", "").lower()),
        denied_accounts=_names(row.get("DenyAccounts", "").lower()),
        whole_nodes=row.get("OverSubscribe") == "EXCLUSIVE" or row.get("Exclusive") == "NODE",
        default_memory_per_cpu=_number(row.get("DefMemPerCPU")) or _number(config.get("DefMemPerCPU")),
    )
