"""What advice rests on: the measurements of a job, and what its site lets it ask for."""

import os
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind
from computeai_hpc.cluster.site.policy import Policy
from computeai_hpc.common import files
from computeai_hpc.common.units import parse_duration
from computeai_hpc.jobs.report import resource_use
from computeai_hpc.jobs.report.resource_use import NodeRun, NodeUse
from computeai_hpc.jobs.report.time_split import TimeReport
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import CheckpointRules, Plan, Recovery, Resources
from computeai_hpc.storage.workspace.history import TaskRecords, find_latest
from computeai_hpc.storage.workspace.records import Cause, Continued, Outlook, Way


class MeasuredTask(NamedTuple):
    task: TaskRecords
    times: TimeReport
    runs: list[NodeRun]


class Room(NamedTuple):
    """What the job may ask for next time."""

    policy: Policy
    nodes: list[NodeKind]  # The job may land on any of these kinds. There are none if that is unknown.
    takes_memory: bool = True  # The site accepts --mem.
    has_queue: bool = True


class Evidence(msgspec.Struct, frozen=True, kw_only=True):
    """What was measured of a job, or of all tasks of a sweep. None stands for "cannot be judged"."""

    spec: JobSpec
    asked: Resources
    recovery: Recovery
    checkpoints: CheckpointRules
    words: list[str] = []  # This is the command.
    times: TimeReport
    tasks: int = 1
    gpu_percent: float | None = None
    cpu_share: float | None = None  # The busiest node used this share of the job's CPUs there.
    peak_cpus: float = 0.0  # No sample saw more CPUs busy on a node.
    peak_memory: int | None = None
    memory_bound: int | None = None  # No node is known to have needed more so far.
    memory_limit: int | None = None
    cpus_per_rank: int | None = None
    time_limit: int | None = None  # This is --time, which a pack multiplies and slices divide.
    is_saved_by_probe: bool = False  # --save-every decides how much work an interruption loses.
    # These are known only if every task has completed, and was watched throughout.
    whole_seconds: float | None = None  # The longest task took so long, over all of its attempts.
    needed_memory: int | None = None
    used_gpus: list[int] | None = None  # These are the numbers of the GPUs that were used on any node.


def gather(measured: list[MeasuredTask], times: TimeReport, node_memory: int | None) -> Evidence:
    """Collect the evidence of a job's tasks. `times` is their sum. `node_memory` is the limit if Slurm has set none."""
    latest = find_latest(one.task for one in measured)
    plan = latest.plan
    spec = latest.submission.spec
    runs = [run for one in measured for run in one.runs]
    nodes = resource_use.summarise_nodes(runs)
    has_run_out = any(_ran_out(one.task) for one in measured)
    # What one task has used says nothing of what its Slurm job needs for several at once.
    has_shared = any(one.task.plan.tasks_per_gpu > 1 for one in measured)
    found = Evidence(
        spec=spec,
        asked=plan.allocation,
        recovery=plan.recovery,
        checkpoints=plan.checkpoints,
        words=list(map(os.fsdecode, plan.program.command)),
        times=times,
        tasks=sum(bool(one.times.allocated) for one in measured),
        gpu_percent=resource_use.average_gpu_use(runs),
        cpu_share=max((node.cpus / node.cpu_limit for node in nodes if node.cpu_limit), default=None),
        peak_cpus=max((sample.cpus for run in runs for sample in run.samples), default=0.0),
        peak_memory=max((node.peak_memory + node.shm_files for node in nodes), default=None),
        memory_bound=None if has_run_out or has_shared else resource_use.bound_memory(runs),
        memory_limit=min((node.memory_limit for node in nodes if node.memory_limit), default=node_memory),
        cpus_per_rank=_count_cpus_per_rank(plan.allocation, nodes),
        time_limit=parse_duration(spec.time, "--time") if spec.time else _find_default_limit(plan),
        is_saved_by_probe=any(map(_is_saved_by_probe, measured)),
    )
    return _add_whole_run(found, measured, plan)


def _add_whole_run(found: Evidence, measured: list[MeasuredTask], plan: Plan) -> Evidence:
    """Add what only a run from the beginning to the end can show."""
    if not all(_is_whole_run(one, plan.allocation) for one in measured):
        return found
    found = replace(found, whole_seconds=max(one.times.allocated for one in measured))
    if not all(resource_use.is_well_sampled(one.task, one.runs) for one in measured):
        return found
    # The disk of a local copy may be memory, and is filled before the first sample.
    needed = None if plan.inputs.local_disks else found.memory_bound
    return replace(found, needed_memory=needed, used_gpus=_list_used_gpus(measured, plan.allocation))


def _count_cpus_per_rank(asked: Resources, nodes: list[NodeUse]) -> int | None:
    is_fixed = asked.cpus_per_task and not asked.cpus_follow_node
    if is_fixed or not asked.ranks_per_node:
        return asked.cpus_per_task
    on_node = min((node.cpu_limit for node in nodes if node.cpu_limit), default=0)
    return on_node // asked.ranks_per_node or None


def _find_default_limit(plan: Plan) -> int | None:
    is_packed = plan.array is not None and plan.array.pack > 1
    return None if is_packed else plan.allocation.seconds


def _is_whole_run(measured: MeasuredTask, asked: Resources) -> bool:
    """Return whether a task did all of its work from the beginning to the end, with the ranks that it has now."""
    task = measured.task
    if not task.has_completed:
        return False
    first = task.attempts[0]
    if first.offered or isinstance(first.verdict, Continued):
        return False
    # A request that was cancelled in the queue has done none of the work.
    earlier = (task.submissions[attempt.started.request].plan.allocation for attempt in task.attempts)
    shape = (asked.ranks, asked.gpus, asked.gpu_type)
    return all((other.ranks, other.gpus, other.gpu_type) == shape for other in earlier)


def _ran_out(task: TaskRecords) -> bool:
    return any(attempt.ended and attempt.ended.cause is Cause.OUT_OF_MEMORY for attempt in task.attempts)


def _list_used_gpus(measured: list[MeasuredTask], asked: Resources) -> list[int] | None:
    used: set[int] = set()
    for one in measured:
        last_runs = [run for run in one.runs if run.attempt is one.task.last]
        if len(resource_use.summarise_gpus(last_runs)) != asked.gpus:
            return None
        # Another attempt may have had the same card under another number.
        gpus = [gpu for run in one.runs for gpu in resource_use.summarise_gpus([run])]
        if any(gpu.index is None or gpu.percent is None for gpu in gpus):
            return None
        used |= {gpu.index or 0 for gpu in gpus if not gpu.is_unused}
    return sorted(used)


def _is_saved_by_probe(measured: MeasuredTask) -> bool:
    """Return whether a task has repeated work between the probe's saves."""
    attempts = measured.task.attempts if measured.times.time.repeated else []
    outlooks = (files.read_if_whole(attempt.folder.outlook, Outlook) for attempt in attempts)
    return any(outlook and outlook.way is Way.FIT for outlook in outlooks)
