"""Plan: a JobSpec resolved for one cluster. It is what --dry-run shows, what is stored, and what runs."""

import os
from functools import cached_property
from typing import Literal, NamedTuple

import msgspec

from computeai_hpc.common.units import format_duration, plural, slurm_size
from computeai_hpc.spec import job_kinds
from computeai_hpc.spec.goals import Goal
from computeai_hpc.spec.job import is_share
from computeai_hpc.spec.tasks import Runs, TaskSet


class LauncherTraits(NamedTuple):
    """What planning needs to know. runtime/rank/launchers.py has what each tells a rank."""

    meets_at_master: bool = False
    one_on_each_node: bool = False  # by default
    ports: int = 0  # Each rank needs so many free ones.
    starts_its_own: bool = False  # The command starts its own workers, so there is one rank on each node.
    srun_flags: tuple[str, ...] = ()


LAUNCHERS = {
    "torch": LauncherTraits(meets_at_master=True),
    "deepspeed": LauncherTraits(meets_at_master=True),
    "tensorflow": LauncherTraits(one_on_each_node=True, ports=1),
    "mpi": LauncherTraits(srun_flags=("--mpi=pmix",)),
    "ray": LauncherTraits(one_on_each_node=True, ports=3, starts_its_own=True),
    "none": LauncherTraits(one_on_each_node=True, starts_its_own=True),
}
SchedulerName = Literal["slurm", "local"]
NOT_WORTH_A_RETRY = 78  # the exit status by which a service says so
GIVES_UP = "COMPUTEAI_GIVES_UP"  # A job that has this variable means the same by that status.


class PlanSection(msgspec.Struct, frozen=True, kw_only=True):
    pass


class Resources(PlanSection, frozen=True, kw_only=True):
    ranks: int
    nodes: int | None  # None where Slurm may spread the ranks as it likes
    ranks_per_node: int | None
    gpus: int = 0
    gpus_per_node: int | None = None
    gpu_type: str | None = None
    other_gres: list[str] = []
    cpus_per_task: int | None = None
    memory_mb: int | None = None
    memory_per: Literal["node", "cpu", "gpu"] = "node"
    seconds: int | None = None
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None

    @property
    def has_gpu(self) -> bool:
        return bool(self.gpus) or any(map(is_share, self.other_gres))

    def describe(self) -> str:
        parts = [plural(self.ranks, "rank") + (f" on {plural(self.nodes, 'node')}" if self.nodes else "")]
        if self.gpus:
            gpus = plural(self.gpus_per_node or self.gpus, f"{self.gpu_type or ''} GPU".strip())
            parts.append(f"{gpus} per node" if self.gpus_per_node and self.nodes != 1 else gpus)
        parts += filter(is_share, self.other_gres)
        if self.cpus_per_task:
            parts.append(f"{plural(self.cpus_per_task, 'CPU')} per rank")
        if self.memory_mb:
            parts.append(
                f"{slurm_size(self.memory_mb)} per {'node' if self.memory_per == 'node' else self.memory_per.upper()}"
            )
        if self.seconds:
            parts.append(format_duration(self.seconds))
        return ", ".join(parts + ([f"partition {self.partition}"] if self.partition else []))


def by_need(parts: list[Resources]) -> list[int]:
    """The order of a heterogeneous job's parts in Slurm. It plans whole nodes for each in turn, so a modest part that
    came first could take a node that a later one needs, and the job would wait for ever."""
    return sorted(range(len(parts)), key=lambda at: (not parts[at].gpu_type, -parts[at].gpus))


class Container(PlanSection, frozen=True, kw_only=True):
    runtime: Literal["apptainer", "pyxis"]
    program: str
    reference: str
    path: str  # named by its digest
    mounts: list[str]
    srun_flags: list[str] = []  # The profile's, for the step that Pyxis needs.


class PlannedRole(PlanSection, frozen=True, kw_only=True):
    name: str
    ranks: int
    gpus: int  # of each
    command: list[bytes]
    launcher: str
    container: Container | None
    ports: dict[str, int]
    min_succeeded: int
    min_failed: int


class Program(PlanSection, frozen=True, kw_only=True):
    command: list[bytes]  # bytes, because an argument need not be text
    launcher: str
    setup: list[str] = []
    loads: list[str] = []  # These load modules and conda for the next two, which run once for all ranks.
    setup_once: list[str] = []
    teardown: list[str] = []
    variables: dict[str, str] = {}
    python_folder: str | None = None  # goes first on PATH, so that torchrun is the chosen Python's
    container: Container | None = None
    pai_variables: bool = False
    node_caches: list[str] = []  # These variables name a private folder on each rank's node.

    @property
    def argv(self) -> list[str]:
        return [os.fsdecode(word) for word in self.command]

    @property
    def has_batch_shell(self) -> bool:
        return bool(self.setup_once or self.teardown)


class Code(PlanSection, frozen=True, kw_only=True):
    project: str
    subfolder: str = "."  # where in the project the user stood
    snapshot: str | None = None  # None when run in place
    files: int = 0
    size: int = 0
    linked: list[str] = []
    guarded: list[str] = []  # Of those, the ones that the user did not ask for. A write must not go through.
    environments: list[str] = []
    left_out: list[str] = []
    commit: str | None = None
    dirty: bool = False


class Recovery(PlanSection, frozen=True, kw_only=True):
    enabled: bool = True
    retries: int = 0
    slices: bool = False  # whether the job goes on past its time limit
    total_seconds: int | None = None
    save_seconds: int = 120
    stall_seconds: int | None = None
    max_attempts: int = 100
    may_resubmit: bool = True
    kill_wait: int = 30  # Slurm lets ranks go on for so long after it has ended the job.
    drill: bool = False
    service: Literal["deployment", "session"] | None = None  # neither has checkpoints; the first has successors


class CheckpointRules(PlanSection, frozen=True, kw_only=True):
    resume_args: list[str] = []
    folder: str | None = None
    pattern: str | None = None
    keep_last: int | None = None
    keep_best: str | None = None
    best_is_lowest: bool = True
    copy_limit: int = 0  # bytes
    probe: bool = False
    save_every: int = 900  # Seconds between the probe's saves of a training loop.

    @property
    def goal(self) -> Goal | None:
        return Goal(self.keep_best, self.best_is_lowest) if self.keep_best else None


class Axis(PlanSection, frozen=True, kw_only=True):
    name: str
    items: list[str | tuple[int, int, int, int]]  # a value; or a range's first, count, step and width


class Sweep(PlanSection, frozen=True, kw_only=True):
    """All of a job's tasks. A plain --array has no parameters."""

    tasks: Runs
    axes: list[Axis] = []
    columns: list[str] = []  # of the sweep file, whose rows are stored beside the plan
    appended: list[str] = []

    @property
    def names(self) -> list[str]:
        return [*self.columns, *(axis.name for axis in self.axes)]


class Array(PlanSection, frozen=True, kw_only=True, dict=True):
    """The tasks of one submission. An element runs `pack` of them, and a part is one sbatch."""

    runs: Runs
    pack: int = 1
    part_size: int | None = None  # None for one array whose indexes are the tasks' own numbers
    max_parallel: int | None = None
    seconds: int | None = None  # for an element

    @cached_property
    def tasks(self) -> TaskSet:
        return TaskSet(self.runs)

    @property
    def elements(self) -> int:
        return -(-len(self.tasks) // self.pack)

    @property
    def parts(self) -> int:
        return -(-self.elements // self.part_size) if self.part_size else 1

    def place(self, task: int) -> tuple[int, int]:
        """Its part, and its element's index there."""
        return divmod(self.tasks.position(task) // self.pack, self.part_size) if self.part_size else (0, task)

    def tasks_at(self, part: int, index: int) -> list[int]:
        if not self.part_size:
            return [index]
        first = (part * self.part_size + index) * self.pack
        return [self.tasks[position] for position in range(first, min(first + self.pack, len(self.tasks)))]

    @cached_property
    def _in_order(self) -> list[int]:
        return list(self.tasks)

    def tasks_in(self, part: int, elements: Runs) -> set[int]:
        """As `tasks_at`, for many elements at once."""
        if not self.part_size:
            return set(TaskSet(elements))
        first, pack = part * self.part_size, self.pack
        return set[int]().union(
            *(
                self._in_order[(first + start) * pack + turn : (first + stop) * pack : step * pack]
                for start, stop, step in elements
                for turn in range(pack)
            )
        )

    def indexes(self, part: int) -> str:
        if not self.part_size:
            return str(self.tasks)
        return f"0-{min(self.part_size, self.elements - part * self.part_size) - 1}"


class Wrapped(PlanSection, frozen=True, kw_only=True):
    """Of a user's own sbatch script."""

    options: list[bytes]  # from the command line, for sbatch
    truncates: bool  # whether sbatch would have emptied the logs at the start


def qualified(project: str, name: str) -> str:
    return f"{project}:{name}" if project else name


class Pin(PlanSection, frozen=True, kw_only=True):
    name: str
    version: int
    entry: str  # its name in DATASET_DIR or CODE_DIR
    path: str
    linked: bool = False
    project: str = ""

    def __str__(self) -> str:
        return f"{qualified(self.project, self.name)}@{self.version}"


class Inputs(PlanSection, frozen=True, kw_only=True):
    datasets: list[Pin] = []
    code: list[Pin] = []
    models: list[Pin] = []  # the first is the one that the job starts from
    local_disks: list[str] = []  # for --local-copy: the first of these that a node has
    size: int = 0  # of the datasets


class Registry(PlanSection, frozen=True, kw_only=True):
    """Where a job's model goes once it has completed."""

    durable: str
    copy_limit: int


class Cost(PlanSection, frozen=True, kw_only=True):
    hourly: float
    hours: float  # of all tasks and attempts
    most: float
    currency: str


class Plan(PlanSection, frozen=True, kw_only=True):
    name: str
    scheduler: SchedulerName
    cluster: str | None = None  # It is None for the login node's own.
    allocation: Resources
    program: Program
    code: Code
    recovery: Recovery
    checkpoints: CheckpointRules
    inputs: Inputs = Inputs()
    registry: Registry | None = None
    roles: list[PlannedRole] = []
    components: list[Resources] = []  # of a job with roles; several make it heterogeneous
    end_after: int = 0  # so many ranks that succeed complete it
    sweep: Sweep | None = None
    array: Array | None = None
    after: list[str] = []  # ids of jobs, or ID/TASK
    wrapped: Wrapped | None = None
    directives: list[str] = []
    srun_flags: list[str] = []
    master_addr: str = "{address}"
    offline: bool = False
    cost: Cost | None = None
    notes: list[str] = []

    def role_of(self, rank: int) -> tuple[PlannedRole, int]:
        """And the rank's number within it."""
        for role in self.roles:
            if rank < role.ranks:
                return role, rank
            rank -= role.ranks
        raise IndexError(rank)

    @property
    def containers(self) -> list[Container]:
        return [one for one in (self.program.container, *(role.container for role in self.roles)) if one]

    def ports_of(self, role: PlannedRole | None) -> dict[str, int]:
        ports = dict(role.ports) if role else {}
        if count := LAUNCHERS[self.program.launcher].ports:
            ports["launcher"] = count
        return ports

    @property
    def gpus_per_rank(self) -> int:
        return self.allocation.gpus // self.allocation.ranks

    @property
    def has_rank_variables(self) -> bool:
        """Say whether to set RANK and its kind, by which frameworks take a process for one GPU's part of a run."""
        if self.roles:
            return True
        if LAUNCHERS[self.program.launcher].starts_its_own:
            return False
        return self.program.launcher != "torch" or self.allocation.ranks > 1 or self.allocation.gpus <= 1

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
        """Say whether this exit status means that no other attempt would help."""
        may_give_up = self.kind.is_service or GIVES_UP in self.program.variables
        return may_give_up and status == NOT_WORTH_A_RETRY
