"""What a deployment's files hold. docs/files.md describes them; new fields need defaults."""

import time
from typing import Literal

import msgspec

from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Container
from computeai_hpc.storage.versions.records import ModelUsage, Price

FORMAT = 1
BUCKETS_PER_DOUBLING = 8  # Latencies, in microseconds, are counted in buckets on a logarithmic scale.
BEAT_EVERY = 2  # A server renews its record this often, in seconds.
SILENT_AFTER = 30  # A server whose record is older is taken for dead. This allows for clocks that differ.


Kind = Literal["triton", "language", "http", "router"]  # serving/gateway/kinds.py has a class for each.
LimitPeriod = Literal["", "s", "min", "h", "day", "month"]  # A limit with the period "" holds for all time.
PERIOD_SECONDS = {"s": 1, "min": 60, "h": 3600, "day": 86400}


class DeploymentRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The base of the stored records that never change in memory."""


class TritonInstall(DeploymentRecord, frozen=True, kw_only=True):
    """Where Triton comes from: our own copy of its wheel, a program on the host, or an image."""

    kind: Literal["wheel", "program", "apptainer", "pyxis"]
    path: str
    container: Container | None = None  # An image has one once it has been pulled.


class Deployment(DeploymentRecord, frozen=True, kw_only=True):
    """deployment.json: the settings with which a deployment was made."""

    format: int = FORMAT
    name: str
    id: str  # Its first job has the same id.
    time: float
    secret: str  # This is the owner's own key, and a server proves itself to `connect` with it.
    kind: Kind = "triton"
    engine: TritonInstall | None = None  # Only Triton's deployments have one.
    replicas: int = 1  # These two are its first job's.
    gpus: int = 0
    idle_seconds: int | None = None
    request_limit: int
    tls: Literal["own", "site"] | None = None
    no_tls: bool = False  # The user has opted out.
    site_certificate: tuple[str, str] | None = None  # These are the files of the certificate and of its key.
    on_slurm: bool = True
    in_foreground: bool = False  # It runs in a terminal, and has no job.
    listens_everywhere: bool = False  # In the foreground, the user has asked for more than loopback.
    owner: str = ""
    project: str | None = None
    project_folder: str | None = None

    @property
    def is_on_network(self) -> bool:
        """Return whether its servers listen on more than loopback."""
        return self.listens_everywhere if self.in_foreground else self.on_slurm


class ServiceJob(DeploymentRecord, frozen=True, kw_only=True):
    """A job of a deployment. Other resources take another job, and the earlier one ends once that serves."""

    id: str
    replicas: int = 1
    gpus: int = 0
    spec: JobSpec | None = None  # This is as the user gave it, without our defaults.
    folder: str = ""  # It was submitted from here.
    on_host_network: bool = False  # Its server's own port is on the node's loopback, so it takes the whole node.
    takes_over: bool = False  # An earlier job still ran when it was submitted, and stays if this one fails.
    settings: Deployment | None = None  # These hold in place of deployment.json's, but for the secret.


class Batching(DeploymentRecord, frozen=True, kw_only=True):
    """How Triton joins requests, and how many copies of the model it runs on each device."""

    max_batch_size: int = 32
    queue_delay_microseconds: int = 0
    instances: int = 1


class Command(DeploymentRecord, frozen=True, kw_only=True):
    """How to start a server other than Triton. process.py fills in {port} and the like."""

    words: list[str]
    health: str = "/"
    variables: dict[str, str] = {}
    engine: str = ""
    extra: list[str] = []  # The user added these words.
    model_name: str = "{name}"  # The engine knows the model by this name.
    base: str = ""  # For an adapter, this is the path of its base model.
    programs: str | None = None  # This folder goes first on PATH.
    container: Container | None = None
    folder: str | None = None  # A user's own service runs in this folder.
    host_network: bool = False
    gpu_check: list[str] = []  # Runs first where there are GPUs. If it fails, its output says why they cannot be used.
    fills_gpus: bool = False  # It takes all of its GPUs' memory, so no second one loads beside it.

    @property
    def needs_port(self) -> bool:
        return not any("{socket}" in word for word in self.words)


class Revision(DeploymentRecord, frozen=True, kw_only=True):
    """revisions/N.json: what to serve from now on."""

    model: str  # NAME@VERSION, or a repository's path
    path: str
    format: str  # "repository" for one that is taken as it is
    version: int = 1
    usage: ModelUsage = ModelUsage()
    python: str = "python3"
    spare_python: str | None = None  # This runs an ONNX model if the job's own Python has no onnxruntime.
    batching: Batching = Batching()
    example: tuple[str, bytes] | None = None  # a file's name and content, for the test inference
    price: Price = Price()
    command: Command | None = None
    base: str = ""  # For an adapter, this is the NAME@VERSION of its base model.
    job: ServiceJob | None = None  # No other job loads it. None is the first.
    registered: ModelUsage | None = None  # What the registry said, so that a later `models set` is noticed.
    loader_folder: str | None = None  # A --loader that was given for this deployment was read here.


class Allowance(msgspec.Struct, frozen=True):
    """A limit on a key's tokens or spend, for each period or in all."""

    amount: float
    per: LimitPeriod = ""

    def __str__(self) -> str:
        period = f"/{self.per}" if self.per else " in all"
        return f"{self.amount:,.10g}{period}"


class Key(DeploymentRecord, frozen=True, kw_only=True):
    """keys/SHA256.json. A key is 256 random bits, so a slow hash would add nothing."""

    name: str
    start: str  # The holder can recognise the key by these first letters.
    time: float
    expires: float | None = None
    requests: int | None = None  # It may make this many requests in `per_seconds`.
    per_seconds: int = 1
    holder: str = ""
    project: str | None = None  # This project owes for the key's use.
    tokens: Allowance | None = None
    spend: Allowance | None = None


class Spent(msgspec.Struct, frozen=True):
    """How much of an allowance has been used in one period."""

    until: float  # the end of its period
    amount: float


class Use(msgspec.Struct):
    """One caller's use of one server."""

    requests: int = 0
    last: float = 0
    spent: dict[str, Spent] = {}


class RequestCounts(msgspec.Struct, kw_only=True):
    """What one server has answered since it started."""

    requests: int = 0
    errors: int = 0
    refused: int = 0  # These requests had no valid key.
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
    tally: RequestCounts = msgspec.field(default_factory=RequestCounts)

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
        scheme = "https" if self.certificate else "http"
        return f"{scheme}://{self.host}:{self.port}"


class Notice(DeploymentRecord, frozen=True, kw_only=True):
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
    # The rest lets a member with a key follow the deployment.
    id: str = ""
    kind: Kind = "triton"
    request_limit: int = 0
    server: Server | None = None  # It has only the address, the state and the certificate.

    @property
    def is_alive(self) -> bool:
        return self.state != "gone" and time.time() - self.time < SILENT_AFTER


class Directory(DeploymentRecord, frozen=True, kw_only=True):
    """What `connect` needs to know."""

    deployment: Deployment
    servers: list[Server]  # those that are ready
    leaving: list[Server] = []  # those that still finish their calls
    keys: dict[str, Key]
    is_over: bool
    price: Price = Price()
    # It is another member's, so it has no keys. The secret is the caller's own key, or else is empty.
    is_shared: bool = False


class LoadResult(DeploymentRecord, frozen=True, kw_only=True):
    """verdicts/N.json: whether revision N loaded when it was new, on every replica."""

    problem: str | None = None
