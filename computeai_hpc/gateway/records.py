"""A deployment's files. docs/files.md describes them; new fields need defaults."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Container
from computeai_hpc.store.records import Price, Usage
from computeai_hpc.workspace import files
from computeai_hpc.workspace.history import History
from computeai_hpc.workspace.layout import Workspace

FORMAT = 1
GATEWAY = "computeai_hpc.gateway.main"
BUCKETS_PER_DOUBLING = 8  # of a latency in microseconds
BEAT_EVERY = 2
SILENT_AFTER = 30  # also what the clocks of two hosts may differ by


Kind = Literal["triton", "language", "http", "router"]


class Record(msgspec.Struct, frozen=True, kw_only=True):
    pass


class Engine(Record, frozen=True, kw_only=True):
    kind: Literal["wheel", "program", "apptainer", "pyxis"]
    path: str
    container: Container | None = None  # An image has one once it has been pulled.


class Deployment(Record, frozen=True, kw_only=True):
    format: int = FORMAT
    name: str
    id: str  # its job's too
    time: float
    secret: str  # the owner's own key, and how a server proves itself to `connect`
    kind: Kind = "triton"
    engine: Engine | None = None  # Triton
    replicas: int = 1  # These two are its first job's.
    gpus: int = 0
    idle_seconds: int | None = None
    request_limit: int
    tls: Literal["own", "site"] | None = None
    no_tls: bool = False  # The user has opted out.
    site_certificate: tuple[str, str] | None = None  # its file, and its key's
    on_slurm: bool = True
    in_foreground: bool = False  # it has no job
    listens_everywhere: bool = False  # In the foreground, the user has asked for more than loopback.
    owner: str = ""
    project: str | None = None
    project_folder: str | None = None

    @property
    def is_on_network(self) -> bool:
        return self.listens_everywhere if self.in_foreground else self.on_slurm


class ServiceJob(Record, frozen=True, kw_only=True):
    """A job of a deployment. Other resources take another job, and the earlier one ends once that serves."""

    id: str
    replicas: int = 1
    gpus: int = 0
    spec: JobSpec | None = None  # This is as the user gave it, without our defaults.
    folder: str = ""  # It was submitted from here.
    on_host_network: bool = False  # Its server's own port is on the node's loopback, so it takes the whole node.
    takes_over: bool = False  # An earlier job still ran when it was submitted, and stays if this one fails.
    settings: Deployment | None = None  # These hold in place of deployment.json's, but for the secret.


class Batching(Record, frozen=True, kw_only=True):
    max_batch_size: int = 32
    queue_delay_microseconds: int = 0
    instances: int = 1


class Command(Record, frozen=True, kw_only=True):
    """How to start a server other than Triton. process.py fills in {port} and the like."""

    words: list[str]
    health: str = "/"
    variables: dict[str, str] = {}
    engine: str = ""
    extra: list[str] = []  # those of its words that the user added
    model_name: str = "{name}"  # what the engine calls the model
    base: str = ""  # the path of an adapter's model
    programs: str | None = None  # goes first on PATH
    container: Container | None = None
    folder: str | None = None  # of a user's own service
    host_network: bool = False
    gpu_check: list[str] = []  # Runs first where there are GPUs. If it fails, its output says why they cannot be used.
    fills_gpus: bool = False  # It takes all of its GPUs' memory, so no second one loads beside it.

    @property
    def needs_port(self) -> bool:
        return not any("{socket}" in word for word in self.words)


class Revision(Record, frozen=True, kw_only=True):
    """revisions/N.json: what to serve from now on."""

    model: str  # NAME@VERSION, or a repository's path
    path: str
    format: str  # "repository" for one that is taken as it is
    version: int = 1
    usage: Usage = Usage()
    python: str = "python3"
    spare_python: str | None = None  # for ONNX, should the job's own have no onnxruntime
    batching: Batching = Batching()
    example: tuple[str, bytes] | None = None  # a file's name and content, for the test inference
    price: Price = Price()
    command: Command | None = None
    base: str = ""  # of an adapter
    job: ServiceJob | None = None  # No other job loads it. None is the first.
    registered: Usage | None = None  # What the registry said, so that a later `models set` is noticed.
    loader_folder: str | None = None  # A --loader that was given for this deployment was read here.


class Allowance(msgspec.Struct, frozen=True):
    amount: float
    per: Literal["", "s", "min", "h", "day", "month"] = ""

    def __str__(self) -> str:
        return f"{self.amount:,.10g}{f'/{self.per}' if self.per else ' in all'}"


class Key(Record, frozen=True, kw_only=True):
    """keys/SHA256.json. A key is 256 random bits, so a slow hash would add nothing."""

    name: str
    start: str  # its first letters, by which its holder can tell it
    time: float
    expires: float | None = None
    requests: int | None = None  # at most so many
    per_seconds: int = 1
    holder: str = ""
    project: str | None = None  # that owes for its use
    tokens: Allowance | None = None
    spend: Allowance | None = None


class Spent(msgspec.Struct, frozen=True):
    until: float  # the end of its period
    amount: float


class Use(msgspec.Struct):
    requests: int = 0
    last: float = 0
    spent: dict[str, Spent] = {}


class Tally(msgspec.Struct, kw_only=True):
    requests: int = 0
    errors: int = 0
    refused: int = 0  # for want of a key
    latencies: dict[int, int] = {}  # by bucket
    inferences: int = 0
    batches: int = 0
    keys: dict[str, Use] = {}  # by hash


class Server(msgspec.Struct, kw_only=True):
    """servers/ID.json, renewed every BEAT_EVERY."""

    job: str = ""  # Its job's id, unless that is the deployment's first.
    replica: int
    attempt: int
    state: Literal["starting", "ready", "leaving", "gone"] = "starting"
    host: str
    port: int
    slurm_id: str | None = None
    certificate: str | None = None
    revision: int = 0
    time: float = 0
    active: float = 0  # the last request, or when the service came up
    problem: str | None = None  # why it could not load the model
    warnings: list[str] = []
    max_batch_size: int | None = None  # 0 if it does not batch.
    typed_request: str | None = None  # A short request in JSON that its model has answered.
    awaits_successor: bool = False  # The next revision does not fit beside this one.
    tally: Tally = msgspec.field(default_factory=Tally)

    @property
    def id(self) -> str:
        return f"{self.replica}-{self.attempt}-{self.job}".removesuffix("-")

    @property
    def is_alive(self) -> bool:
        return self.state != "gone" and time.time() - self.time < SILENT_AFTER

    @property
    def is_ready(self) -> bool:
        return self.state == "ready" and self.is_alive

    @property
    def url(self) -> str:
        return f"http{'s' * bool(self.certificate)}://{self.host}:{self.port}"


class Notice(Record, frozen=True, kw_only=True):
    """deployments/ID/REPLICA-ATTEMPT.json in a project's folder: what members may know of a server."""

    format: int = FORMAT
    name: str
    owner: str
    model: str
    state: str
    url: str
    time: float
    requests: int
    errors: int
    holders: dict[str, int]

    @property
    def is_alive(self) -> bool:
        return self.state != "gone" and time.time() - self.time < SILENT_AFTER


class Directory(Record, frozen=True, kw_only=True):
    """What `connect` needs to know."""

    deployment: Deployment
    servers: list[Server]  # those that are ready
    leaving: list[Server] = []  # those that still finish their calls
    keys: dict[str, Key]
    is_over: bool
    price: Price = Price()


class Verdict(Record, frozen=True, kw_only=True):
    """verdicts/N.json: whether revision N loaded when it was new, on every replica."""

    problem: str | None = None


class DeploymentFolder:
    """Clients write the durable half. Servers write the half on scratch, since they may not be able to write there."""

    def __init__(self, workspace: Workspace, deployment_id: str) -> None:
        self.id, self.workspace = deployment_id, workspace
        self.path = workspace.durable / "deployments" / deployment_id
        self.spec, self.authority = self.path / "deployment.json", self.path / "ca.pem"
        self.authority_key = self.path / "ca.key"
        self.keys, self.revisions = self.path / "keys", self.path / "revisions"
        self.state = workspace.services / deployment_id
        self.servers, self.verdicts = self.state / "servers", self.state / "verdicts"
        self.idle, self.restarted = self.state / "idle", self.state / "restarted"
        self.no_namespace = workspace.cache / "no-network-namespace"  # A node of this cluster has refused one.

    @staticmethod
    def links(workspace: Workspace) -> Path:
        """Making a link there is what claims a name."""
        return workspace.deployment_names

    @classmethod
    def named(cls, workspace: Workspace, name: str) -> "DeploymentFolder | None":
        try:
            return cls(workspace, (cls.links(workspace) / name).readlink().name) if "/" not in name else None
        except (OSError, ValueError):
            return None

    @classmethod
    def of_job(cls, workspace: Workspace, history: History) -> "DeploymentFolder | None":
        """Return the deployment that a job serves, which its command names."""
        if history.plan.recovery.service != "deployment":
            return None
        argv = history.plan.program.argv
        return cls(workspace, argv[argv.index(GATEWAY) + 3])

    def directory(self) -> Directory:
        servers = self.read_servers()
        ready = [server for server in servers if server.is_ready]
        deployment = self.read()
        price = Price()
        if ready and (ready[0].revision > 1 or deployment.kind == "language"):
            revision = self.revision(ready[0].revision)
            deployment = self.settings_of(self.job_of(revision))
            price = revision.price
        return Directory(
            deployment=deployment,
            servers=ready,
            leaving=[server for server in servers if server.state == "leaving"],
            keys=self.read_keys(),
            is_over=False,
            price=price,
        )

    def read(self) -> Deployment:
        files.refuse_if_newer(self.spec, FORMAT)
        if (found := files.read_if_whole(self.spec, Deployment)) is None:
            raise ComputeAIError(f"{self.spec} is missing or damaged", fix=f"restore it, or delete {self.path}")
        return found

    # Each of these lists its folder first, which makes NFS look again.

    def revision_numbers(self) -> list[int]:
        """Newest first."""
        return sorted(
            (int(name[:-5]) for name in files.names_in(self.revisions) if name[:-5].isdecimal()), reverse=True
        )

    def revision(self, number: int) -> Revision:
        if (found := files.read_if_whole(self.revisions / f"{number}.json", Revision)) is None:
            raise ComputeAIError(f"revision {number} in {self.path} is missing or damaged", fix="serve it again")
        return found

    def verdict(self, number: int) -> Verdict | None:
        name = f"{number}.json"
        return files.read_if_whole(self.verdicts / name, Verdict) if name in files.names_in(self.verdicts) else None

    def judge(self, number: int, problem: str | None, overrules: bool = False) -> None:
        with suppress(OSError):
            (files.replace if overrules else files.create)(self.verdicts / f"{number}.json", Verdict(problem=problem))

    def usable_revisions(self) -> list[int]:
        return [n for n in self.revision_numbers() if not ((verdict := self.verdict(n)) and verdict.problem)]

    def job_of(self, revision: Revision) -> ServiceJob:
        if revision.job:
            return revision.job
        deployment = self.read()
        return ServiceJob(id=self.id, replicas=deployment.replicas, gpus=deployment.gpus)

    def settings_of(self, job: ServiceJob) -> Deployment:
        first = self.read()
        return replace(job.settings or first, secret=first.secret, replicas=job.replicas, gpus=job.gpus)

    def settings(self) -> Deployment:
        """Return those of the job that is to serve."""
        return self.settings_of(self.job_of(self.revision(self.wanted_revision())))

    def is_idle(self, job_id: str) -> bool:
        """Say whether this job has ended for want of requests. The mark names any job but the first."""
        return self.idle.exists() and (files.read_text(self.idle) or self.id) == job_id

    def revision_jobs(self) -> dict[int, ServiceJob]:
        """Return the job of each revision, newest first."""
        return {number: self.job_of(self.revision(number)) for number in self.revision_numbers()}

    def wanted_revision(self) -> int:
        return (self.usable_revisions() or self.revision_numbers())[0]

    def read_keys(self, known: dict[str, Key] | None = None) -> dict[str, Key]:
        digests = (name.removesuffix(".json") for name in files.names_in(self.keys))
        found = ((d, (known or {}).get(d) or files.read_if_whole(self.keys / f"{d}.json", Key)) for d in digests)
        return {digest: key for digest, key in found if key}

    def read_servers(self, recent: bool = True) -> list[Server]:
        """`recent` is the last few of each replica: no more than those can be alive."""
        ids = (re.fullmatch(r"([0-9]+)-([0-9]+)(-.+)?\.json", name) for name in files.names_in(self.servers))
        by_replica: dict[tuple[str, int], list[str]] = {}
        for job, replica, _, name in sorted((one[3] or "", int(one[1]), int(one[2]), one[0]) for one in ids if one):
            by_replica.setdefault((job, replica), []).append(name)
        names = (name for own in by_replica.values() for name in (own[-6:] if recent else own))
        return [server for name in names if (server := files.read_if_whole(self.servers / name, Server))]
