"""The commands' options as keyword arguments, for type checkers and editors. tests/api keeps them in step."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from os import PathLike
from typing import Protocol, TypedDict


class Referable(Protocol):
    """A job or a version, which stands for its name wherever an option takes one."""

    @property
    def reference(self) -> str: ...


PathText = str | PathLike[str]
Duration = str | timedelta
Word = str | int | float | PathLike[str]
Words = str | Iterable[Word]  # One text is split as a shell would split it.
Several = str | Iterable[str]  # One text is one item.
References = str | Referable | Iterable[str | Referable]
SeveralPaths = PathText | Iterable[PathText]


class BasicResourceOptions(TypedDict, total=False):
    """What every kind of job can ask the scheduler for."""

    project: str | None
    flavor: str | None
    gpus: int | str | None
    gpu_types: Several | None
    gres: str | None
    cpus_per_task: int | None
    mem: str | None
    time: Duration | None
    total_time: Duration | None
    clusters: str | None
    partition: Several | None
    account: str | None
    qos: str | None
    constraint: str | None
    sbatch: Several | None


class ResourceOptions(BasicResourceOptions, total=False):
    """What a deployment, like a training job, can ask the scheduler for."""

    mem_per_cpu: str | None
    mem_per_gpu: str | None


class HostEnvironmentOptions(TypedDict, total=False):
    """What a job runs in, short of a container."""

    python: PathText | None
    conda: PathText | None
    module: Several | None
    setup: Several | None
    env: Mapping[str, Word] | None


class EnvironmentOptions(HostEnvironmentOptions, total=False):
    """What a deployment, like a training job, runs in."""

    image: PathText | None


class ResumeOptions(ResourceOptions, EnvironmentOptions, total=False):
    """The options of `computeai resume`."""

    nodes: int | None
    gpus_per_node: int | str | None
    ntasks: int | None
    ntasks_per_node: int | None
    time_min: Duration | None
    srun: Several | None
    launcher: str | None
    end_after: int | str | None

    max_parallel: int | None
    pack: int | None
    tasks_per_gpu: int | None
    stop_early: bool | None
    budget: float | str | None
    after: References | None

    setup_once: Several | None
    teardown: Several | None
    registry_auth: PathText | None
    map_path: Several | None
    pai_variables: bool | None
    link: SeveralPaths | None
    in_place: bool | None
    check: bool | None

    data: References | None
    model: References | None
    local_copy: bool | None
    register: bool | None

    requeue: bool | None
    retries: int | None
    save_time: Duration | None
    stall_timeout: Duration | None
    max_attempts: int | None
    probe: bool | None
    save_every: Duration | None
    drill: bool | None
    resume_args: str | None
    checkpoint_dir: PathText | None
    checkpoint_pattern: str | None
    keep_last: int | None
    keep_best: str | None


class RunOptions(ResumeOptions, total=False):
    """The options of `computeai run`."""

    name: str | None
    sweep: Mapping[str, object] | Several | None
    sweep_file: PathText | None
    encoding: str | None
    array: str | None
    trials: int | None
    sweep_seed: int | None
    sampler: str | None
    goal: str | None
    stop_after: int | None
    from_: str | Referable | None
    overwrite: bool | None


class ModelOptions(TypedDict, total=False):
    """How a model is called, where its file does not say."""

    input_tensor: Several | None
    output_tensor: Several | None
    loader: str | None


class ServerOptions(TypedDict, total=False):
    """The options of `computeai serve` about the engine, the servers, the price and batching."""

    engine: str | None
    replicas: int | None
    host_network: bool | None
    idle_timeout: Duration | None
    max_request_size: str | None
    tls: bool | None
    max_batch_size: int | None
    queue_delay: Duration | None
    instances: int | None
    example: PathText | None
    price_in: float | None
    price_out: float | None
    price_requests: float | None
    price_cache_read: float | None
    price_cache_write: float | None


class ChangeOptions(ResourceOptions, ModelOptions, ServerOptions, total=False):
    """The options of `computeai deployments update` and `start`."""

    python: PathText | None


class InferOptions(BasicResourceOptions, HostEnvironmentOptions, ModelOptions, total=False):
    """The options of `computeai infer`."""

    name: str | None
    column: Several | None
    id: str | None
    encoding: str | None
    shards: int | None
    batch_size: int | None
    max_bad: float | None
    max_tokens: int | None
    system: str | None
    trust_remote_code: bool | None

    time_min: Duration | None
    max_parallel: int | None
    after: References | None
    retries: int | None
    stall_timeout: Duration | None


class DeploymentOptions(ResourceOptions, EnvironmentOptions, ModelOptions, ServerOptions, total=False):
    """The options of `computeai serve`."""

    name: str | None
    health: str | None
