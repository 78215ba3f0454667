"""What a cluster has, from scontrol."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping

import msgspec

from computeai_hpc.cluster.schedulers.slurm import commands, tres
from computeai_hpc.common import log
from computeai_hpc.common.units import slurm_seconds
from computeai_hpc.errors import ComputeAIError

_SLICE = re.compile(r"(\d)g\.\d+gb", re.I)
_SLICES_OF_A_GPU = 7
# A partition with these settings takes any user's job.
_OPEN_PARTITION = {"State": "UP", "Hidden": "NO", "AllowGroups": "ALL", "AllowAccounts": "ALL", "ReqResv": "NO"}


def is_slice(gpu_type: str) -> bool:
    """Return whether this names a MIG slice, such as a100_1g.10gb."""
    return _SLICE.search(gpu_type) is not None


class NodeKind(msgspec.Struct, frozen=True, kw_only=True):
    """Nodes that are alike. Those that are down count too: they may come back."""

    count: int = 0
    cpus: int
    threads: int = 1  # Slurm counts so many CPUs for each core.
    architecture: str = ""
    memory_mb: int
    gpus: tuple[tuple[str, int], ...] = ()  # Each type with its count. The type is "" where the site names none.
    shards: int = 0
    features: tuple[str, ...] = ()
    partitions: tuple[str, ...] = ()

    @property
    def has_whole_gpus(self) -> bool:
        """Return whether the node has a GPU that is not a MIG slice."""
        return not all(is_slice(name) for name, _ in self.gpus)

    def count_gpus(self, gpu_type: str | None) -> int:
        """Count its GPUs of a type. With no type, MIG slices count only on a node that has nothing else."""
        if gpu_type:
            return sum(count for name, count in self.gpus if name.lower() == gpu_type.lower())
        if self.has_whole_gpus:
            return sum(count for name, count in self.gpus if not is_slice(name))
        return sum(count for _, count in self.gpus)

    def shares(self, gpu_type: str | None) -> int:
        """Return the number of equal parts into which the node divides, for jobs with one such GPU."""
        if not self.has_whole_gpus or is_slice(gpu_type or ""):
            return sum(count for _, count in self.gpus)
        sevenths = 0
        for name, count in self.gpus:
            size = _SLICE.search(name)
            if size:
                sevenths += int(size[1]) * count
        return self.count_gpus(None) + math.ceil(sevenths / _SLICES_OF_A_GPU)


class QosLimits(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The limits of one QOS that a single job can run into."""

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
    """The settings of one partition. A limit that is None is not set."""

    name: str
    default: bool = False
    open: bool = True  # It is up, visible, and not kept for certain accounts or groups.
    max_seconds: int | None = None
    max_nodes: int | None = None
    max_cpus_per_node: int | None = None
    max_memory_per_node: int | None = None
    max_memory_per_cpu: int | None = None
    cpus_per_gpu: int | None = None  # The site's own default.
    sets_memory: bool = False  # The site has its own default for each GPU.
    preempt_mode: str = "OFF"
    grace_seconds: int = 0
    priority_tier: int = 0  # Jobs in a higher tier go first, whatever their priority.
    qos: str | None = None
    allowed_accounts: tuple[str, ...] = ()  # If there are none, all accounts are allowed.
    denied_accounts: tuple[str, ...] = ()
    whole_nodes: bool = False
    default_memory_per_cpu: int | None = None

    def admits(self, accounts: set[str]) -> bool:
        """Return whether a job may run here, given its account and the accounts that stand for that one."""
        if self.allowed_accounts:
            return not accounts.isdisjoint(self.allowed_accounts)
        return accounts.isdisjoint(self.denied_accounts)


class ClusterFacts(msgspec.Struct, frozen=True, kw_only=True):
    """What planning needs to know about a cluster. Site.cluster() caches it."""

    name: str
    version: str = ""
    accounting: bool = False
    submit_filter: bool = False  # The site has a plugin, which may move a job to another partition.
    tracks_memory: bool = True
    kill_wait: int = 30
    max_array_size: int = 1001
    max_job_count: int = 10_000
    enforces_limits: bool = False
    checks_every_partition: bool = False  # sbatch refuses a job that is over a limit of any partition in its list.
    counts_hours_ahead: bool = False  # Slurm holds a job whose time limit would overrun the hours of its account.
    counted: tuple[str, ...] = ()  # The resources that accounting records.
    appends_logs: bool = False
    partitions: list[Partition] = []
    nodes: list[NodeKind] = []
    qos: dict[str, QosLimits] = {}
    default_qos: dict[str, str] = {}  # The user's, in each account. "" stands for their default account.

    @property
    def release(self) -> tuple[int, ...]:
        """Return Slurm's release, such as (24, 11)."""
        return parse_release(self.version)

    def partition(self, name: str) -> Partition | None:
        """Return the partition of this name, if there is one."""
        return next((partition for partition in self.partitions if partition.name == name), None)

    def partitions_for(self, asked: str | None) -> list[Partition]:
        """Return the partitions that a --partition list names, or with no list the default partition."""
        if not asked:
            return [partition for partition in self.partitions if partition.default]
        return [partition for partition in self.partitions if partition.name in asked.split(",")]

    def nodes_in(self, partitions: list[Partition]) -> list[NodeKind]:
        """Return the kinds of node that any of these partitions has."""
        names = {partition.name for partition in partitions}
        return [kind for kind in self.nodes if not names.isdisjoint(kind.partitions)]


def discover(environ: Mapping[str, str], query_nodes: Callable[[str], list[NodeKind]]) -> ClusterFacts:
    """Ask Slurm what the cluster has. `query_nodes` is given Slurm's version, and returns the kind of each node."""
    config = query_config(environ)
    partitions = parse_rows(_show_all("partition", environ), "PartitionName")
    nodes = query_nodes(config.get("SLURM_VERSION", ""))
    return _make_facts(config, partitions, nodes)


def query_config(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the settings of slurm.conf, as the controller has them."""
    output = commands.run(["scontrol", "show", "config"], environ)
    return dict(re.findall(r"^(\w+) *= (.*)$", output, re.M))


def node_rows(environ: Mapping[str, str]) -> list[dict[str, str]]:
    """Return scontrol's fields for each node."""
    return parse_rows(_show_all("node", environ), "NodeName")


def node_kinds(environ: Mapping[str, str]) -> list[NodeKind]:
    """Return the kind of each node."""
    return [node_kind(row) for row in node_rows(environ)]


def gpu_types_by_node(environ: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the types of GPU that each node has, in lower case."""
    rows = node_rows(environ)
    return {row["NodeName"]: [name.lower() for name, _ in parse_gres(row.get("Gres", ""), "gpu")] for row in rows}


def host_names(node_list: str, environ: Mapping[str, str]) -> list[str]:
    """Spell out a list such as n[1-4]. scontrol does that without asking the controller."""
    if "[" not in node_list:
        return node_list.split(",")
    return commands.run(["scontrol", "show", "hostnames", node_list], environ).split()


def node_addresses(
    template: str, hosts: dict[str, str], environ: Mapping[str, str], known: dict[str, str]
) -> dict[str, str]:
    """Fill in {address} and {hostname} in the template for each node. `hosts` has each node's host name.

    Neither a node's name nor its host name need resolve, but the address at which Slurm reaches the node does.
    Slurm is asked only if `known` lacks one of these addresses, and its answer is added there.
    """
    if "{address}" in template and not hosts.keys() <= known.keys():
        with log.on_error("cannot find the nodes' addresses, so their host names are used", ComputeAIError):
            output = commands.run(["scontrol", "--oneliner", "show", "node", ",".join(hosts)], environ, timeout=15)
            known |= {row["NodeName"]: row.get("NodeAddr", "") for row in parse_rows(output, "NodeName")}
    return {
        node: template.replace("{address}", known.get(node) or host).replace("{hostname}", host.split(".")[0])
        for node, host in hosts.items()
    }


def node_address(template: str, node_name: str, host_name: str, environ: Mapping[str, str]) -> str:
    """Fill in {address} and {hostname} in the template for one node."""
    return node_addresses(template, {node_name: host_name}, environ, known={})[node_name]


def parse_release(version: str) -> tuple[int, ...]:
    """Return the first two numbers of a version such as 24.11.5."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def parse_rows(text: str, key: str) -> list[dict[str, str]]:
    """Parse the lines of `scontrol --oneliner` that begin with this key into their fields."""
    lines = [line for line in text.splitlines() if line.startswith(f"{key}=")]
    # The fields are reversed, so that a real one wins over a look-alike in the free text of Reason or Comment.
    return [dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line))) for line in lines]


def parse_gres(text: str, name: str) -> list[tuple[str, int]]:
    """Return the types and counts of one resource in a node's GRES. The type is "" where the site names none."""
    plain = re.sub(r"\(null\):|\([^)]*\)|:no_consume", "", text)
    return [(kind, int(count)) for kind, count in re.findall(rf"(?:^|,){name}:(?:([^:,]+):)?(\d+)(?=,|$)", plain)]


def count_threads(cpus: int, cores: int, threads_per_core: int) -> int:
    """Return the CPUs of a core. A site may configure fewer CPUs than it has threads, and then Slurm counts cores."""
    return threads_per_core if cpus > cores else 1


def node_kind(row: dict[str, str]) -> NodeKind:
    """Return the kind of the node that these fields of scontrol describe."""
    sockets = _parse_amount(row.get("Sockets")) or 1
    cores_per_socket = _parse_amount(row.get("CoresPerSocket")) or 1
    cores = sockets * cores_per_socket
    total_cpus = _parse_amount(row.get("CPUTot")) or 1
    memory_mb = _parse_amount(row.get("RealMemory")) or 1
    reserved_mb = _parse_amount(row.get("MemSpecLimit")) or 0
    gres = row.get("Gres", "")
    return NodeKind(
        threads=count_threads(total_cpus, cores, _parse_amount(row.get("ThreadsPerCore")) or 1),
        architecture=row.get("Arch", ""),
        cpus=_parse_amount(row.get("CPUEfctv")) or total_cpus,
        memory_mb=memory_mb - reserved_mb,
        gpus=tuple(parse_gres(gres, "gpu")),
        shards=sum(count for _, count in parse_gres(gres, "shard")),
        features=_parse_names(row.get("AvailableFeatures")),
        partitions=_parse_names(row.get("Partitions")),
    )


def _show_all(what: str, environ: Mapping[str, str]) -> str:
    """Return scontrol's lines for all nodes or partitions, or nothing if the site keeps them private."""
    try:
        return commands.run(["scontrol", "--all", "--oneliner", "show", what], environ)
    except commands.SlurmRefusal as refusal:
        if not commands.is_private(refusal.detail):
            raise
        return ""


def _parse_amount(text: str | None) -> int | None:
    """Return a positive number, or None for 0, UNLIMITED and the like."""
    if not text or not text.isdecimal():
        return None
    return int(text) or None


def _parse_names(text: str | None) -> tuple[str, ...]:
    if not text or text == "(null)":
        return ()
    return tuple(text.split(","))


def _make_facts(config: dict[str, str], partitions: list[dict[str, str]], nodes: list[NodeKind]) -> ClusterFacts:
    array_limits = re.findall(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    array_limits.append(config.get("MaxArraySize", "1001"))
    enforced = config.get("AccountingStorageEnforce", "")
    return ClusterFacts(
        name=config.get("ClusterName", "cluster"),
        version=config.get("SLURM_VERSION", ""),
        accounting="slurmdbd" in config.get("AccountingStorageType", ""),
        submit_filter=any(config.get(key, "(null)") != "(null)" for key in ("JobSubmitPlugins", "CliFilterPlugins")),
        tracks_memory="MEMORY" in config.get("SelectTypeParameters", "").upper(),
        kill_wait=_parse_amount(config.get("KillWait", "").removesuffix(" sec")) or 30,
        max_array_size=min(map(int, array_limits)),
        max_job_count=_parse_amount(config.get("MaxJobCount")) or 10_000,
        enforces_limits="limits" in enforced or "safe" in enforced,
        checks_every_partition=config.get("EnforcePartLimits") == "ALL",
        counts_hours_ahead="safe" in enforced,
        counted=tuple(map(tres.to_short_name, _parse_names(config.get("AccountingStorageTRES")))),
        appends_logs=config.get("JobFileAppend", "0").lower() in ("1", "yes"),
        partitions=[_make_partition(row, config) for row in partitions],
        nodes=[msgspec.structs.replace(kind, count=count) for kind, count in Counter(nodes).items()],
    )


def _make_partition(row: dict[str, str], config: dict[str, str]) -> Partition:
    def own_or_clusters(key: str) -> int | None:
        return _parse_amount(row.get(key)) or _parse_amount(config.get(key))

    job_defaults = row.get("JobDefaults", "") + config.get("JobDefaults", "")
    cpus_per_gpu = re.search(r"DefCpuPerGPU=(\d+)", job_defaults)
    qos = row.get("QoS", "N/A")
    allowed_accounts = row.get("AllowAccounts", "ALL")
    return Partition(
        name=row["PartitionName"],
        default=row.get("Default") == "YES",
        open=all(row.get(key, value) == value for key, value in _OPEN_PARTITION.items()),
        max_seconds=slurm_seconds(row.get("MaxTime", "")),
        max_nodes=_parse_amount(row.get("MaxNodes")),
        max_cpus_per_node=_parse_amount(row.get("MaxCPUsPerNode")),
        max_memory_per_node=own_or_clusters("MaxMemPerNode"),
        max_memory_per_cpu=own_or_clusters("MaxMemPerCPU"),
        cpus_per_gpu=int(cpus_per_gpu[1]) if cpus_per_gpu else None,
        sets_memory="DefMemPerGPU" in job_defaults,
        preempt_mode=row.get("PreemptMode", "OFF"),
        qos=None if qos == "N/A" else qos,
        grace_seconds=_parse_amount(row.get("GraceTime")) or 0,
        priority_tier=_parse_amount(row.get("PriorityTier")) or 0,
        allowed_accounts=() if allowed_accounts == "ALL" else _parse_names(allowed_accounts.lower()),
        denied_accounts=_parse_names(row.get("DenyAccounts", "").lower()),
        whole_nodes=row.get("OverSubscribe") == "EXCLUSIVE" or row.get("Exclusive") == "NODE",
        default_memory_per_cpu=own_or_clusters("DefMemPerCPU"),
    )
