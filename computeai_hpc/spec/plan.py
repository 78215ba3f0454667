"""Plan: a JobSpec resolved for one cluster. It is what --dry-run shows, what is stored, and what runs."""

import os
import re
from collections.abc import Mapping
from typing import Literal

import msgspec

from computeai_hpc.common.units import format_duration, plural, slurm_size
from computeai_hpc.spec import job_kinds
from computeai_hpc.spec.arrays import Array, Sweep
from computeai_hpc.spec.goals import Goal
from computeai_hpc.spec.job import is_share
from computeai_hpc.spec.launchers import LAUNCHERS
from computeai_hpc.spec.search import StopRules

SchedulerName = Literal["slurm", "local"]
ServiceKind = Literal["deployment", "session"]
MemoryPer = Literal["node", "cpu", "gpu"]
NOT_WORTH_A_RETRY = 78  # A service exits with this status when no other attempt would help.
GIVES_UP = "COMPUTEAI_GIVES_UP"  # A job that has this variable means the same by that status.


class Resources(msgspec.Struct, frozen=True, kw_only=True):
    """What a job asks the scheduler for."""

    ranks: int
    nodes: int | None  # None lets Slurm spread the ranks as it likes.
    ranks_per_node: int | None
    gpus: int = 0
    gpus_per_node: int | None = None
    gpu_type: str | None = None
    gpu_types: list[str] = []  # The job takes any of these, and then asks Slurm for GPUs of no type.
    nodes_by_type: dict[str, str] = {}  # Each of those types has its nodes, as a list such as n[1-4].
    excluded_nodes: str | None = None  # These have other types.
    other_gres: list[str] = []
    cpus_per_task: int | None = None
    cpus_follow_node: bool = False  # The ranks divide all the CPUs that the job gets, which may be more.
    whole_nodes: bool = False
    memory_mb: int | None = None
    memory_per: MemoryPer = "node"
    seconds: int | None = None
    min_seconds: int | None = None  # Slurm may shorten the time limit to this, and the job then goes on in slices.
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None

    @property
    def has_gpu(self) -> bool:
        """Return whether the job has a GPU, or a share of a GPU."""
        return bool(self.gpus) or any(map(is_share, self.other_gres))

    def count_cpus_per_rank(self, environ: Mapping[str, str]) -> int | None:
        """Return the CPUs that each rank has, given the job's variables. The job's smallest node decides."""
        if not self.cpus_follow_node or not self.ranks_per_node:
            return self.cpus_per_task
        # Slurm writes 16(x2),32 for two nodes with 16 CPUs and one with 32.
        counts = re.findall(r"(?:^|,)(\d+)", environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        return min(map(int, counts), default=0) // self.ranks_per_node or self.cpus_per_task

    def describe(self, is_shared: bool = False) -> str:
        """Return the request as one line for people. `is_shared` says that several tasks of one rank have it."""
        ranks = plural(self.ranks, "rank")
        if self.nodes:
            ranks += f" on {plural(self.nodes, 'node')}"
        parts = [] if is_shared else [ranks]
        if self.gpus:
            parts.append(self._describe_gpus())
        parts += filter(is_share, self.other_gres)
        if self.whole_nodes:
            parts.append("all of each node's CPUs")
        elif self.cpus_per_task:
            each = "" if is_shared else " per rank"
            parts.append(plural(self.cpus_per_task, "CPU") + each)
        if self.memory_mb == 0:
            parts.append("all of each node's memory")
        if self.memory_mb:
            unit = {"node": "node", "cpu": "CPU", "gpu": "GPU"}[self.memory_per]
            parts.append(f"{slurm_size(self.memory_mb)} per {unit}")
        if self.seconds:
            parts.append(format_duration(self.seconds))
        if self.min_seconds:
            parts.append(f"slices of {format_duration(self.min_seconds)} or more")
        if self.partition:
            parts.append(f"partition {self.partition.replace(',', ' or ')}")
        return ", ".join(parts)

    def _describe_gpus(self) -> str:
        noun = f"{self.gpu_type or ' or '.join(self.gpu_types)} GPU".strip()
        gpus = plural(self.gpus_per_node or self.gpus, noun)
        if self.gpus_per_node and self.nodes != 1:
            return f"{gpus} per node"
        return gpus


def order_by_need(parts: list[Resources]) -> list[int]:
    """Return the positions of a heterogeneous job's parts, with the most demanding part first.

    Slurm plans whole nodes for each part in turn. A modest part that came first could take a node that a later part
    needs, and the job would wait for ever.
    """
    return sorted(range(len(parts)), key=lambda position: (not parts[position].gpu_type, -parts[position].gpus))


class Container(msgspec.Struct, frozen=True, kw_only=True):
    """The image that a rank runs in, and the folders that the rank sees there."""

    runtime: Literal["apptainer", "pyxis"]
    program: str
    reference: str
    path: str  # The file is named by its digest.
    mounts: list[str]
    srun_flags: list[str] = []  # These are the profile's flags, for the step that Pyxis needs.


class PlannedRole(msgspec.Struct, frozen=True, kw_only=True):
    """Those ranks of a job that share one command."""

    name: str
    ranks: int
    gpus: int  # Each rank has this many.
    command: list[bytes]
    launcher: str
    container: Container | None
    ports: dict[str, int]
    min_succeeded: int
    min_failed: int


class Program(msgspec.Struct, frozen=True, kw_only=True):
    """What the ranks run, and in which environment."""

    command: list[bytes]  # These are bytes, because an argument need not be text.
    launcher: str
    setup: list[str] = []
    loads: list[str] = []  # These load modules and conda for the next two, which run once for all ranks.
    setup_once: list[str] = []
    teardown: list[str] = []
    variables: dict[str, str] = {}
    python_folder: str | None = None  # This goes first on PATH, so that torchrun is the chosen Python's.
    container: Container | None = None
    pai_variables: bool = False
    node_caches: list[str] = []  # These variables name a private folder on each rank's node.

    @property
    def argv(self) -> list[str]:
        return [os.fsdecode(word) for word in self.command]

    @property
    def calls_function(self) -> bool:
        """Return whether the command is the Executor's worker, which calls a pickled function."""
        return b"computeai_hpc.executor.worker" in self.command

    @property
    def has_batch_shell(self) -> bool:
        """Return whether one shell must run around all ranks."""
        return bool(self.setup_once or self.teardown)


class Code(msgspec.Struct, frozen=True, kw_only=True):
    """The project that a job runs in, and what its frozen copy holds."""

    project: str
    subfolder: str = "."  # The user submitted from this folder of the project.
    snapshot: str | None = None  # None means that the job runs in place.
    files: int = 0
    size: int = 0
    linked: list[str] = []
    guarded: list[str] = []  # The user did not ask for these links, so a write must not go through them.
    environments: list[str] = []
    left_out: list[str] = []
    commit: str | None = None
    dirty: bool = False


class Recovery(msgspec.Struct, frozen=True, kw_only=True):
    """When a job goes on after an interruption or a failure, and for how long."""

    enabled: bool = True
    retries: int = 0
    slices: bool = False  # The job goes on past its time limit.
    total_seconds: int | None = None
    save_seconds: int = 120
    stall_seconds: int | None = None
    max_attempts: int = 100
    may_resubmit: bool = True
    kill_wait: int = 30  # Slurm lets ranks go on for so long after it has ended the job.
    drill: bool = False
    service: ServiceKind | None = None  # Read this through `Plan.kind`.


class IdleRules(msgspec.Struct, frozen=True, kw_only=True):
    """What happens when a job's GPUs sit idle. None means never, or nowhere."""

    flag_seconds: float | None = None
    end_seconds: float | None = None
    project_folder: str | None = None  # The job fills in {project}, and leaves its summary there.


class CheckpointRules(msgspec.Struct, frozen=True, kw_only=True):
    """Where a job's checkpoints are, which are kept, and how the script is told to load one."""

    resume_args: list[str] = []
    folder: str | None = None
    pattern: str | None = None
    keep_last: int | None = None
    keep_best: str | None = None
    best_is_lowest: bool = True
    copy_limit: int = 0  # This is in bytes.
    probe: bool = False
    save_every: int = 900  # The probe saves a training loop after this many seconds.

    @property
    def goal(self) -> Goal | None:
        """Return what --keep-best ranks by."""
        if not self.keep_best:
            return None
        return Goal(self.keep_best, self.best_is_lowest)


class Wrapped(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of a user's own sbatch script."""

    options: list[bytes]  # These come from the command line, and go to sbatch.
    truncates: bool  # sbatch would have emptied the logs at the start.


def qualified(project: str, name: str) -> str:
    """Return PROJECT:NAME, or only the name if it is the user's own."""
    return f"{project}:{name}" if project else name


class Pin(msgspec.Struct, frozen=True, kw_only=True):
    """The version of a dataset, a model or shared code that every attempt gets."""

    name: str
    version: int
    entry: str  # This is its name in DATASET_DIR or CODE_DIR.
    path: str
    linked: bool = False
    project: str = ""

    def __str__(self) -> str:
        return f"{qualified(self.project, self.name)}@{self.version}"


class Inputs(msgspec.Struct, frozen=True, kw_only=True):
    """All that a job takes from the registry."""

    datasets: list[Pin] = []
    code: list[Pin] = []
    models: list[Pin] = []  # The job starts from the first.
    local_disks: list[str] = []  # --local-copy uses the first of these that a node has.
    size: int = 0  # The datasets have this many bytes.


class Registry(msgspec.Struct, frozen=True, kw_only=True):
    """Where a job's model goes once the job has completed."""

    durable: str
    copy_limit: int


class Cost(msgspec.Struct, frozen=True, kw_only=True):
    """The most that a job can cost at the site's prices."""

    hourly: float
    hours: float  # This counts all tasks and attempts.
    most: float
    currency: str


class Fork(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint of another job that --from names."""

    job: str
    id: str  # This is ID/TASK.
    checkpoint: str
    epoch: int | None = None
    step: int | None = None
    variables: list[str] = []  # The script was seen to ask for these resume variables.
    loaded: bool | None = None  # Only a report has this, once the script has shown whether it starts from there.

    def describe(self) -> str:
        return f"{self.checkpoint} of {self.job}"

    def describe_use(self) -> str:
        """Return the checkpoint for people, with no more than was seen of its use."""
        remarks = {True: "", False: ", which the script did not use", None: ", not seen to be loaded"}
        return self.describe() + remarks[self.loaded]


class Ancestry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Which other jobs a job comes from, by the names that they had at its submit."""

    rerun_of: str | None = None
    first_name: str | None = None  # This job began the chain of reruns, and the model is registered under its name.
    fork: Fork | None = None
    task_of: tuple[int, int] | None = None  # The job repeats the task of this number, of a sweep with so many tasks.


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that was decided about a job at its submit."""

    name: str
    scheduler: SchedulerName
    cluster: str | None = None  # None means the login node's own cluster.
    allocation: Resources
    program: Program
    code: Code
    recovery: Recovery
    checkpoints: CheckpointRules
    idle: IdleRules = IdleRules()
    inputs: Inputs = Inputs()
    registry: Registry | None = None
    roles: list[PlannedRole] = []
    components: list[Resources] = []  # A job with roles has these. Several make the job heterogeneous.
    end_after: int = 0  # The job completes once this many ranks have succeeded.
    sweep: Sweep | None = None
    array: Array | None = None
    goal: Goal | None = None
    stopping: StopRules = StopRules()
    after: list[str] = []  # Each is the id of a job, or ID/TASK.
    ancestry: Ancestry = Ancestry()  # Only the plan of a job's first request has this.
    wrapped: Wrapped | None = None
    directives: list[str] = []
    srun_flags: list[str] = []
    master_addr: str = "{address}"
    offline: bool = False
    fills_paths: bool = False  # Without this, {job.output} and its kind are plain text.
    cost: Cost | None = None
    notes: list[str] = []

    def find_role(self, rank: int) -> tuple[PlannedRole, int]:
        """Return a rank's role, and the rank's number within that role."""
        for role in self.roles:
            if rank < role.ranks:
                return role, rank
            rank -= role.ranks
        raise IndexError(rank)

    @property
    def containers(self) -> list[Container]:
        """Return the containers of the program and of the roles."""
        every = [self.program.container, *(role.container for role in self.roles)]
        return [container for container in every if container]

    def count_ports(self, role: PlannedRole | None) -> dict[str, int]:
        """Return how many free ports a rank of this role needs under each name."""
        ports = dict(role.ports) if role else {}
        launcher = LAUNCHERS[self.program.launcher]
        if launcher.ports:
            ports["launcher"] = launcher.ports
        return ports

    @property
    def told_goal(self) -> Goal | None:
        """Return what the user has said makes a model the best: --goal, or else --keep-best."""
        return self.goal or self.checkpoints.goal

    @property
    def gpus_per_rank(self) -> int:
        return self.allocation.gpus // self.allocation.ranks

    @property
    def tasks_per_gpu(self) -> int:
        """Return how many tasks of a sweep share the allocation at once."""
        return self.array.tasks_per_gpu if self.array else 1

    @property
    def has_rank_variables(self) -> bool:
        """Return whether to set RANK and its kind, by which frameworks take a process for one GPU's part of a run."""
        if self.roles:
            return True
        launcher = LAUNCHERS[self.program.launcher]
        if launcher.starts_its_own:
            return False
        is_alone_with_several_gpus = self.allocation.ranks <= 1 and self.allocation.gpus > 1
        return not (launcher.single_rank_may_spawn and is_alone_with_several_gpus)

    @property
    def kind(self) -> job_kinds.JobKind:
        """Return the kind of job that the stored fields describe."""
        if self.wrapped:
            return job_kinds.USER_SCRIPT
        if self.recovery.service == "deployment":
            return job_kinds.DEPLOYMENT
        if self.recovery.service == "session":
            return job_kinds.SESSION
        return job_kinds.TRAINING

    def gives_up_with(self, status: int) -> bool:
        """Return whether this exit status means that no other attempt would help."""
        may_give_up = self.kind.is_service or GIVES_UP in self.program.variables
        return may_give_up and status == NOT_WORTH_A_RETRY
