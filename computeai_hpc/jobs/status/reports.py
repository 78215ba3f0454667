"""Reports of jobs, sweeps and tasks. Their fields are what `--json` prints."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import log
from computeai_hpc.errors import printable
from computeai_hpc.jobs.planning.batch_file import one_line
from computeai_hpc.jobs.status import (
    advice,
    given_options,
    idle_gpus,
    job_state,
    restarts,
    roles,
    slices,
    task_state,
    warnings,
)
from computeai_hpc.jobs.status.failure_groups import FailureGroup, group_failures
from computeai_hpc.jobs.status.inference import RowProgress, report_rows
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.runtime.supervisor import working_folder
from computeai_hpc.spec.granted import Granted
from computeai_hpc.spec.plan import Code, Fork, Resources
from computeai_hpc.storage.workspace import forks, overview, whole_job
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Added, Cause, Limit, RankExit, Stopping

_LONGEST_COMMAND = 2000


class AttemptStatus(msgspec.Struct, frozen=True, kw_only=True):
    number: int
    slurm_id: str | None
    nodes: str
    ranks: int
    started: float
    seconds: float
    cause: Cause | None  # It is None while the attempt runs.
    resume_epoch: int | None  # These two are what the script was offered.
    resume_checkpoint: str | None
    origin: str  # In words, what the script was seen to start from.
    loaded: str | None  # The checkpoint that the script was seen to load.
    added: list[str]  # The arguments that the probe gave the script.
    set_aside: list[str]
    put_back: list[str]
    failure: RankExit | None
    granted: Granted | None = None


class RoleStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    first_rank: int
    command: str
    states: list[str]  # Each rank's state in the last attempt: waiting, running, succeeded, failed or stopped.


class TaskStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    task: int
    state: JobState
    cause: Cause | None
    parameters: dict[str, str]
    slurm_ids: list[str]
    attempts: list[AttemptStatus]


class JobStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    id: str
    state: JobState
    slurm_ids: list[str] = []
    attempts: list[AttemptStatus] = []
    attempts_in_all: int = 0  # These two are summed over a sweep's tasks.
    seconds_in_all: float = 0
    summary: str = ""
    next: str | None = None  # The command to type.
    cause: Cause | None = None
    limit: Limit | None = None
    reason: str | None = None  # Slurm's reason, while the job waits.
    expected_start: int | None = None
    warnings: list[str] = []
    idle_gpus: int = 0  # So many of its GPUs are idle now, and have been for gpu_idle_warning.
    restart: str | None = None  # What a restart would do, while the job is not over.
    drill: str | None = None
    slices: str | None = None  # How far a job with --time-min has come.
    progress: RowProgress | None = None  # Only the job of `infer` has this.
    query_error: str | None = None  # With an error, the state is only the last one known.
    scheduler: str | None = None
    slurm_cluster: str | None = None  # It is None for the login node's own cluster.
    submitted: float | None = None
    command: str = ""
    options: dict[str, given_options.Shown] = {}  # These are as they were given, under their keys in job.toml.
    rerun_of: str | None = None
    fork: Fork | None = None
    resources: Resources | None = None
    roles: list[RoleStatus] = []
    images: dict[str, str] = {}  # Each image with its file, which is named by its digest.
    code: Code | None = None
    datasets: list[str] = []
    shared_code: list[str] = []
    model: str | None = None
    awaits_model: bool = False  # The last supervisor has yet to choose the model and copy it.
    folders: dict[str, str] = {}
    purge_days: int | None = None
    purge_from: float | None = None
    parameters: dict[str, str] = {}  # Only a task of a sweep has these.
    # Only a whole sweep has the rest. Its attempts are listed under its tasks.
    tasks: list[TaskStatus] = []
    counts: dict[JobState, int] = {}
    failures: list[FailureGroup] = []

    @property
    def has_queue(self) -> bool:
        """Return whether the job went to a scheduler with a queue. The scheduler of a damaged job is unknown."""
        return self.scheduler is not None and make_scheduler(self.scheduler).has_queue

    @property
    def is_local(self) -> bool:
        """Return whether the job runs as local processes."""
        return self.scheduler is not None and not self.has_queue

    @property
    def is_over(self) -> bool:
        return self.state not in (JobState.PENDING, JobState.RUNNING)


class JobReading(NamedTuple):
    status: JobStatus
    tasks: list[tuple[TaskRecords, TaskState]]  # The tasks that were read for the report, if any were.


def report_job(site: Site, ref: JobRef, fresh: bool = False, brief: bool = False) -> JobStatus:
    """Report a job or a task. If `brief`, a large sweep lists only one of the tasks that wait together."""
    try:
        return _read_job(site, ref, Queue(site, fresh), brief).status
    except DamagedJobError as error:
        return _report_damage(ref.job, error)


def report_jobs(site: Site, jobs: Iterable[JobFolder], brief: bool = False) -> list[JobStatus]:
    """Report these jobs, with one query to Slurm. If `brief`, a large sweep that has ended has only its totals."""
    queue = Queue(site)
    readings = (read_listed_job(site, job, queue, brief) for job in jobs)
    return [reading.status for reading in readings if reading]


def read_listed_job(site: Site, job: JobFolder, queue: Queue, brief: bool) -> JobReading | None:
    """Read one job of a listing. Return None if it has been removed since it was listed."""
    try:
        if brief and (totals := _report_totals(JobRecords(job))):
            return JobReading(totals, [])
        return _read_job(site, JobRef(job), queue, brief)
    except DamagedJobError as error:
        return JobReading(_report_damage(job, error), []) if job.path.exists() else None


def _report_totals(records: JobRecords) -> JobStatus | None:
    """Report a large sweep that has ended from its overview. Return None if the job has no current overview."""
    totals = overview.summarise_sweep(records)
    if totals is None:
        return None
    counts = job_state.count_states(TaskState(JobState(state), tasks=count) for state, count in totals.counts.items())
    plan = records.submissions[max(records.submissions)].plan
    with log.on_error("cannot mark a sweep as finished", OSError):
        job_state.mark_finished(records)
    return JobStatus(
        name=records.job.name,
        id=records.folder.id,
        state=next(iter(counts)),
        slurm_ids=records.slurm_ids,
        attempts_in_all=totals.attempts,
        seconds_in_all=totals.seconds,
        scheduler=plan.scheduler,
        slurm_cluster=plan.cluster,
        submitted=records.job.time,
        resources=None if plan.kind.runs_user_script else plan.allocation,
        counts=counts,
    )


def _report_damage(job: JobFolder, error: DamagedJobError) -> JobStatus:
    # The folder may be a stray one with any name, and JSON takes only text.
    return JobStatus(
        name=printable(job.find_name()),
        id=printable(job.id),
        state=JobState.UNKNOWN,
        summary=printable(error.title),
        next=printable(error.fix),
    )


def report_attempts(task: TaskRecords, state: TaskState) -> list[AttemptStatus]:
    """Report all of a task's attempts, oldest first."""
    last = task.last
    return [_report_attempt(task, attempt, state if attempt is last else None) for attempt in task.attempts]


def _report_attempt(task: TaskRecords, attempt: AttemptRecords, state: TaskState | None) -> AttemptStatus:
    """Report an attempt. Only the task's last attempt is given the task's state."""
    started = attempt.started
    offered = attempt.offered
    added = attempt.last(Added)
    is_running = state is not None and state.state is JobState.RUNNING and not attempt.ended
    seconds = max(0, time.time() - started.time) if is_running else attempt.seconds
    return AttemptStatus(
        number=attempt.number,
        slurm_id=started.slurm_id,
        nodes=started.nodes,
        granted=started.granted,
        ranks=started.ranks,
        started=started.time,
        seconds=round(seconds, 1),
        cause=None if is_running else _find_cause(attempt, state),
        resume_epoch=offered.epoch if offered else None,
        resume_checkpoint=offered.path if offered else None,
        origin=restarts.describe_start(task, attempt),
        loaded=restarts.find_loaded_checkpoint(attempt),
        added=added.words if added else [],
        set_aside=attempt.set_aside,
        put_back=attempt.put_back,
        failure=attempt.ended.failure if attempt.ended else None,
    )


def _find_cause(attempt: AttemptRecords, state: TaskState | None) -> Cause:
    """Return why an attempt that no longer runs has ended."""
    if attempt.ended:
        return attempt.ended.cause
    if state and state.cause:
        return state.cause
    stopping = attempt.last(Stopping)
    return stopping.cause if stopping else Cause.LOST


def _report_roles(task: TaskRecords, state: JobState) -> list[RoleStatus]:
    rank_states = roles.read_rank_states(task, state) if task.plan.roles else []
    reports = []
    first_rank = 0
    for role in task.plan.roles:
        states = rank_states[first_rank : first_rank + role.ranks]
        command = roles.format_command(role.command)
        reports.append(RoleStatus(name=role.name, first_rank=first_rank, command=command, states=states))
        first_rank += role.ranks
    return reports


def _read_job(site: Site, ref: JobRef, queue: Queue, brief: bool) -> JobReading:
    tasks = job_state.read_task_states(ref, queue, brief)
    first, first_state = tasks[0]
    report = _start_report(site, ref, tasks, queue.for_cluster(first.records.cluster))
    if first_state.settled:
        report = _add_model(report, ref, first.job.name, brief)
    if ref.task is not None or not first.records.sweep:
        return JobReading(_add_task(report, first, first_state), tasks)
    if all(state.settled for _, state in tasks):
        overview.keep([(task, state.state) for task, state in tasks])
    return JobReading(_add_sweep(report, tasks), tasks)


def _find_first_waiting(tasks: list[tuple[TaskRecords, TaskState]]) -> QueueEntry | None:
    entries = (state.entry for _, state in tasks if state.state is JobState.PENDING)
    return next((entry for entry in entries if entry and entry.state == "PENDING"), None)


def _start_report(site: Site, ref: JobRef, tasks: list[tuple[TaskRecords, TaskState]], queue: Queue) -> JobStatus:
    """Fill in the fields that a single task and a whole sweep have in common."""
    first, first_state = tasks[0]
    example = next((task for task, state in tasks if state.state is JobState.PENDING), first)
    plan = example.plan
    purge_days = site.profile.purge_days
    waiting = _find_first_waiting(tasks)
    has_asked_slurm = queue.is_loaded and any(task_state.needs_slurm(task) for task, _ in tasks)
    return JobStatus(
        name=first.name,
        id=ref.id,
        state=first_state.state,
        reason=waiting.reason if waiting and waiting.reason else None,
        expected_start=waiting.start_time if waiting else None,
        idle_gpus=idle_gpus.count(tasks),
        progress=report_rows(tasks, is_whole_job=ref.task is None),
        query_error=queue.view.error if has_asked_slurm else None,
        scheduler=plan.scheduler,
        slurm_cluster=plan.cluster,
        submitted=first.job.time,
        options=_show_options(whole_job.find_common([task for task, _ in tasks])),
        rerun_of=first.records.first_plan.ancestry.rerun_of,
        fork=forks.report_tasks([task for task, _ in tasks]),
        resources=None if plan.kind.runs_user_script else plan.allocation,
        roles=_report_roles(first, first_state.state),
        images={container.reference: container.path for container in plan.containers},
        code=plan.code,
        datasets=list(map(str, plan.inputs.datasets)),
        shared_code=list(map(str, plan.inputs.code)),
        purge_days=purge_days,
        purge_from=purge_days and first.job.time + purge_days * 86400,
    )


def _show_options(task: TaskRecords) -> dict[str, given_options.Shown]:
    # The options of a service are in part ours, and `deployments show` has the user's.
    return {} if task.plan.kind.is_service else given_options.show(task.submission.spec)


def _add_model(report: JobStatus, ref: JobRef, job_name: str, brief: bool) -> JobStatus:
    # The mark is read first, because it is removed after the model has been recorded.
    is_marked = not brief and ref.task is None and ref.job.uncatalogued.exists()
    model, problems = warnings.on_model(ref.job, job_name)
    return msgspec.structs.replace(report, model=model, warnings=problems, awaits_model=is_marked and not problems)


def _add_task(report: JobStatus, task: TaskRecords, state: TaskState) -> JobStatus:
    attempts = report_attempts(task, state)
    summary, next_command = advice.summarise_task(task, state, report.reason)
    return msgspec.structs.replace(
        report,
        slurm_ids=task.slurm_ids,
        attempts=attempts,
        attempts_in_all=len(attempts),
        seconds_in_all=sum(attempt.seconds for attempt in attempts),
        summary=summary,
        next=next_command,
        cause=state.cause,
        limit=state.limit,
        restart=restarts.describe_restart(task),
        warnings=warnings.on_task(task, state) + report.warnings + warnings.on_damage(task.records),
        drill=restarts.describe_drill(task),
        slices=slices.describe_slices(task),
        command=one_line(task.argv, _LONGEST_COMMAND),
        parameters=task.records.parameters(task.index),
        folders={
            "work": str(working_folder.locate_working_folder(task)),
            "output": str(task.task.output),
            "checkpoints": str(task.task.checkpoints),
            "job": str(task.folder.path),
        },
    )


def _add_sweep(report: JobStatus, tasks: list[tuple[TaskRecords, TaskState]]) -> JobStatus:
    records = tasks[0][0].records
    task_reports = [
        TaskStatus(
            name=task.name,
            task=task.index,
            state=state.state,
            cause=state.cause,
            parameters=records.parameters(task.index),
            slurm_ids=task.slurm_ids,
            attempts=report_attempts(task, state),
        )
        for task, state in tasks
    ]
    counts = job_state.count_states(state for _, state in tasks)
    summary, next_command = advice.summarise_sweep(tasks, counts, report.reason)
    return msgspec.structs.replace(
        report,
        name=records.job.name,
        command=one_line(records.first_plan.program.argv, _LONGEST_COMMAND),
        state=next(iter(counts)),
        slurm_ids=records.slurm_ids,
        summary=summary,
        next=next_command,
        warnings=warnings.on_sweep(tasks) + report.warnings,
        attempts_in_all=sum(len(task.attempts) for task in task_reports),
        seconds_in_all=sum(attempt.seconds for task in task_reports for attempt in task.attempts),
        tasks=task_reports,
        counts=counts,
        failures=group_failures(task_reports),
        folders={
            "work": str(records.folder.tasks),
            "checkpoints": str(records.folder.checkpoints),
            "output": str(records.folder.tasks),
            "job": str(records.folder.path),
        },
    )
