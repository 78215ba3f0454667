"""The settings of a site. site-config/generic.toml explains each."""

from typing import Annotated, Literal

import msgspec

# This is PyTorch's own name for a build.
TorchBuild = Annotated[str, msgspec.Meta(pattern=r"^(cpu|xpu|cu\d{3}|rocm\d+(\.\d+)+)$")]


class GpuType(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to ask for one type of GPU, at a site that does not name the type in GRES."""

    constraint: str | None = None
    partition: str | None = None
    account_suffix: str = ""
    torch_build: TorchBuild | None = None


class Flavor(msgspec.Struct, frozen=True, kw_only=True):
    """What a job gets on each node."""

    description: str = ""
    cpus: Annotated[int, msgspec.Meta(ge=1)] | None = None
    mem: int | str | None = None
    gpus: int | str | None = None  # It is written as for --gpus-per-node. A MIG slice is a type.
    share: Annotated[str, msgspec.Meta(pattern=r"^(shard|mps)(:[\w.+-]+)?:\d+$")] | None = None
    gpu_memory: str | None = None
    architecture: str | None = None
    partition: str | None = None
    constraint: str | None = None
    qos: str | None = None


class Tool(msgspec.Struct, frozen=True, kw_only=True):
    """An outside program that computeai installs. With a command, it is an engine that speaks OpenAI's protocol.

    A command may use {model}, {name}, {gpus}, {cpus}, and {port} or {socket}. {devices} lists the GPUs' numbers,
    and {config} is a private file that the command may write.
    """

    requirements: list[str] = []  # pip installs these.
    conda: str = ""  # Where there are no requirements, this package is installed from conda-forge.
    conda_builds: dict[str, str] = {}  # These are the package's builds for "cpu", "cu12", "cu13" and "rocm".
    cuda: int | None = None  # Its wheels are built for this CUDA alone, and it chooses its own PyTorch.
    glibc: Annotated[str, msgspec.Meta(pattern=r"^\d+\.\d+$")] | None = None  # Its wheels need this, or a later one.
    size: str = "0"  # This is about what it takes on disk, without PyTorch.
    files: int = 0
    command: list[str] = []
    adapter_command: list[str] = []  # It serves the adapter {model} on the model {base}.
    options_of: Literal["vllm", "sglang"] | None = None  # It has that engine's options, which are fitted to the model.
    gpu_check: list[str] = []  # It runs before the command, and fails if the GPUs cannot be used.
    fills_gpus: bool = False  # It takes all of its GPUs' memory.
    health: str = "/health"
    variables: dict[str, str] = {}
    model_name: str = "{name}"  # Requests to the engine must call the model this.
    adapter_name: str | None = None  # Requests call an adapter this, where that differs.
    formats: list[str] = msgspec.field(default_factory=lambda: ["huggingface"])
    untried: bool = False


Priced = Annotated[str, msgspec.Meta(pattern=r"^(cpu|mem|shard|mps|gpu(:[a-z0-9_.+-]+)?)$")]


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    """Every setting of a site, with its built-in value."""

    site: str = "generic"
    description: str = ""
    untried: bool = False
    cluster_names: list[str] = []
    scheduler: Literal["auto", "slurm", "local"] = "auto"

    scratch: str | None = None
    durable: str = "~/.local/share"
    purge_days: Annotated[int, msgspec.Meta(ge=1)] | None = None
    offline: bool = False

    gpu_request: Literal["gres", "gpus-per-node", "gpus", "srun", "none"] = "gres"
    gpu_constraint: str | None = None
    cpu_constraint: str | None = None
    partitions: list[str] = []
    routes_jobs: bool = False
    node_gpus: dict[str, Annotated[int, msgspec.Meta(ge=1)]] = {}
    usual_qos: str | None = None
    shared_qos: str | None = None
    gpu_types: dict[str, GpuType] = {}
    default_gpu_type: str | None = None
    memory_flags: bool = True
    cpu_share: bool = True
    counts_cores: bool = False
    cpus_per_gpu: Annotated[int, msgspec.Meta(ge=1)] | None = None
    hides_gpus: bool = False
    node_caches: list[str] = []
    account_required: bool = False
    submit_from_nodes: bool = True
    master_addr: str = "{address}"
    srun_flags: list[str] = []
    template: str | None = None

    project_folder: Annotated[str, msgspec.Meta(pattern=r"^[/~$].*\{project\}")] | None = None
    project_summaries: bool = True
    site_catalogue: Annotated[str, msgspec.Meta(pattern=r"^[/~$]")] | None = None
    flavors: dict[str, Flavor] = {}
    prices: dict[Priced, Annotated[float, msgspec.Meta(ge=0)]] = {}
    currency: str = ""

    pyslurm: bool = False
    query_interval: Annotated[float, msgspec.Meta(ge=0)] = 30
    snapshot_max_size: str = "200M"
    link_over: str = "10M"
    checkpoint_copy_max: str = "2G"
    model_copy_max: str = "5G"
    local_disk: str | None = None
    triton: str | None = None
    tools: dict[str, str] = {}
    engines: dict[str, Tool] = {}
    torch_build: TorchBuild | None = None
    torch_index: str | None = None
    container_runtime: Literal["apptainer", "pyxis"] = "apptainer"
    container_mounts: list[str] = []
    path_map: dict[str, str] = {}
    service_total_time: str = "3d"
    service_idle_timeout: str = "4h"
    session_idle_timeout: str = "1h"
    gpu_idle_warning: str = "10m"
    gpu_idle_timeout: str = "never"
    tls_certificate: str | None = None
    tls_key: str | None = None
    archive_max_size: str = "10T"
    archive_max_files: Annotated[int, msgspec.Meta(ge=1)] = 5_000_000
    archive_max_ratio: Annotated[int, msgspec.Meta(ge=1)] = 200
