"""The report of a job, a sweep or a task. Its fields are what `report --json` prints."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.common.units import MEGABYTE, plural
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.jobs.report import advice, evidence, resource_use
from computeai_hpc.jobs.report.evidence import MeasuredTask, Room
from computeai_hpc.jobs.report.options import Advice
from computeai_hpc.jobs.report.resource_use import GpuUse, NodeUse
from computeai_hpc.jobs.report.task_times import report_time
from computeai_hpc.jobs.report.time_split import TimeReport, TimeSplit
from computeai_hpc.jobs.status import job_state, shared_gpus, task_state
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.runtime.supervisor.working_folder import locate_working_folder
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.history import TaskRecords, find_latest


class TaskSummary(msgspec.Struct, frozen=True, kw_only=True):
    """One task's line in the report of a sweep."""

    name: str
    state: JobState
    time: TimeSplit
    allocated: float
    goodput: float | None
    gpu_percent: float | None
    peak_memory: int | None
    slow_ranks: list[int]


class JobReport(TimeReport, frozen=True, kw_only=True):
    """Where a job's time and resources went. A sweep's times are the sums of its tasks'."""

    name: str
    id: str
    state: JobState
    attempts: int
    gpu_percent: float | None = None  # This is the mean of all GPUs over all of the time.
    shared_gpu_seconds: float | None = None  # A sweep with --tasks-per-gpu has held GPUs for so long in all.
    gpus: list[GpuUse] = msgspec.field(default_factory=list)
    nodes: list[NodeUse] = msgspec.field(default_factory=list)
    advice: list[Advice] = msgspec.field(default_factory=list)
    tasks: list[TaskSummary] = msgspec.field(default_factory=list)  # Only a whole sweep has these.
    # The script works in the folder "work". "output" and "checkpoints" are listed if they hold anything.
    folders: dict[str, str] = msgspec.field(default_factory=dict)
    query_error: str | None = None  # With an error, the state is only the last one known.


def report_job(site: Site, ref: JobRef) -> JobReport:
    """Report a job from its files. Slurm is asked only what `status` would ask."""
    queue = Queue(site)
    found = job_state.read_task_states(ref, queue)
    now = time.time()
    measured = [
        MeasuredTask(task, report_time(task, now if state.is_live else None), resource_use.read_runs(task))
        for task, state in found
    ]
    first = measured[0].task
    is_sweep = ref.task is None and first.records.sweep is not None
    times = add_up([one.times for one in measured]) if is_sweep else measured[0].times
    runs = [run for one in measured for run in one.runs]
    times = msgspec.structs.replace(times, unknown=_explain_unknown(measured))
    own_queue = queue.for_cluster(first.records.cluster)
    has_asked_slurm = own_queue.is_loaded and any(task_state.needs_slurm(task) for task, _ in found)
    states = [state.state for _, state in found]
    return JobReport(
        **msgspec.structs.asdict(times),
        name=first.job.name if is_sweep else first.name,
        id=ref.id,
        state=next(iter(job_state.count_states(state for _, state in found))),
        attempts=sum(len(one.task.attempts) for one in measured),
        gpu_percent=resource_use.average_gpu_use(runs),
        shared_gpu_seconds=_measure_shared_gpus([one.task for one in measured]) if is_sweep else None,
        gpus=resource_use.summarise_gpus(runs),
        nodes=resource_use.summarise_nodes(runs),
        advice=_advise(site, measured, times),
        tasks=list(map(_summarise_task, measured, states)) if is_sweep else [],
        folders=_list_folders(first, is_sweep),
        query_error=own_queue.view.error if has_asked_slurm else None,
    )


def _measure_shared_gpus(tasks: list[TaskRecords]) -> float | None:
    if any(submission.plan.tasks_per_gpu > 1 for submission in tasks[0].records.submissions.values()):
        return shared_gpus.measure_held_seconds(tasks)
    return None


def _list_folders(task: TaskRecords, is_sweep: bool) -> dict[str, str]:
    if is_sweep:
        return {"work": str(task.folder.tasks)}
    others = {"output": task.task.output, "checkpoints": task.task.checkpoints}
    used = {name: str(path) for name, path in others.items() if files.names_in(path)}
    return {"work": str(locate_working_folder(task))} | used


def _explain_unknown(measured: list[MeasuredTask]) -> list[str]:
    """Return each sentence on what is not known once, with a count if it holds only for some of a sweep's tasks."""
    started = [one for one in measured if one.task.attempts] or measured
    counts = Counter[str]()
    for one in started:
        counts.update([*one.times.unknown, *resource_use.explain_unknown(one.task, one.runs)])
    sentences = [
        text if count == len(started) else f"{plural(count, 'task')} of {len(started):,}: {text}"
        for text, count in counts.items()
    ]
    judged = sum(one.times.goodput is not None for one in started)
    if 0 < judged < len(started):
        sentences.append(f"The goodput is that of {judged:,} of the {len(started):,} tasks that have run.")
    return sentences


def add_up(reports: list[TimeReport]) -> TimeReport:
    """Add up the times of a sweep's tasks. A part is unknown if it is unknown for every task that has run."""
    started = [report for report in reports if report.allocated] or reports
    parts = {name: _sum_known(getattr(one.time, name) for one in started) for name in TimeSplit.__struct_fields__}
    parts["queue"] = _sum_known(report.time.queue for report in reports)
    return TimeReport(
        time=TimeSplit(**parts),
        wall=sum(report.wall for report in reports),
        allocated=sum(report.allocated for report in reports),
        unsplit=sum(report.unsplit for report in reports),
        goodput=_average_goodput(started),
        steps=sum(report.steps or 0 for report in reports) or None,
        shutdown=_sum_known(report.shutdown for report in reports),
        unsaved=sum(report.unsaved for report in reports),
        loader_workers=max(started, key=lambda report: report.time.data or 0.0).loader_workers,
    )


def _average_goodput(reports: list[TimeReport]) -> float | None:
    judged = [(report.goodput, report.allocated) for report in reports if report.goodput is not None]
    allocated = sum(seconds for _, seconds in judged)
    return sum(goodput * seconds for goodput, seconds in judged) / allocated if allocated else None


def _sum_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _summarise_task(measured: MeasuredTask, state: JobState) -> TaskSummary:
    times = measured.times
    return TaskSummary(
        name=measured.task.name,
        state=state,
        time=times.time,
        allocated=times.allocated,
        goodput=times.goodput,
        gpu_percent=resource_use.average_gpu_use(measured.runs),
        peak_memory=max((node.peak_memory for node in resource_use.summarise_nodes(measured.runs)), default=None),
        slow_ranks=[slow.rank for slow in times.slow_ranks or []],
    )


def _advise(site: Site, measured: list[MeasuredTask], times: TimeReport) -> list[Advice]:
    plan = find_latest(one.task for one in measured).plan
    # The options of `run` do not govern the resources of a service, of roles or of a user's own sbatch script.
    if not times.allocated or plan.kind.is_service or plan.kind.runs_user_script or plan.roles:
        return []
    has_queue = make_scheduler(plan.scheduler).has_queue
    room = Room(
        policy=site.settings.policy,
        nodes=_list_node_kinds(site, plan) if has_queue else [],
        takes_memory=has_queue and site.profile.memory_flags,
        has_queue=has_queue,
    )
    return advice.advise(evidence.gather(measured, times, _find_node_memory(room)), room)


def _find_node_memory(room: Room) -> int | None:
    """Return the bytes of the smallest node that the job may get. Without a queue, that is this machine."""
    if room.has_queue:
        return min((kind.memory_mb * MEGABYTE for kind in room.nodes), default=None)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _list_node_kinds(site: Site, plan: Plan) -> list[NodeKind]:
    """Return the kinds of node that the same request could get, by the facts that its submit has cached."""
    asked = plan.allocation
    with log.on_error("the advice cannot go by the cluster's nodes", ComputeAIError):
        cluster = site.on(plan.cluster).cluster()
        defaults = [partition.name for partition in cluster.partitions if partition.default]
        partitions = set(asked.partition.split(",") if asked.partition else defaults)
        kinds = [kind for kind in cluster.nodes if partitions.intersection(kind.partitions)]
        types: Sequence[str | None] = asked.gpu_types or [asked.gpu_type]
        return [kind for kind in kinds if max(map(kind.count_gpus, types)) >= (asked.gpus_per_node or 0)]
    return []
