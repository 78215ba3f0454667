"""Reports of jobs, sweeps and tasks."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.jobs.planning.batch_file import one_line
from computeai_hpc.jobs.status import advice, job_state, restarts, task_state, warnings
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.runtime.supervisor import working_folder
from computeai_hpc.spec.plan import Code, Resources
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace import overview
from computeai_hpc.storage.workspace.history import AttemptRecords, DamagedJobError, JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from computeai_hpc.storage.workspace.records import Added, Cause, Limit, RankExit, Stopping


class AttemptStatus(msgspec.Struct, frozen=True, kw_only=True):
    number: int
    slurm_id: str | None
    nodes: str
    ranks: int
    started: float
    seconds: float
    cause: Cause | None  # None while it runs
    resume_epoch: int | None  # These two are what the script was offered.
    resume_checkpoint: str | None
    origin: str  # In words, what it was seen to start from.
    loaded: str | None  # The checkpoint that it was seen to load.
    added: list[str]  # The arguments that the probe gave the script.
    set_aside: list[str]
    put_back: list[str]
    failure: RankExit | None


class RoleStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    first_rank: int
    command: str
    states: list[str]  # of its ranks in the last attempt: waiting, running, succeeded, failed or stopped


class TaskStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    task: int
    state: JobState
    cause: Cause | None
    parameters: dict[str, str]
    slurm_ids: list[str]
    attempts: list[AttemptStatus]


class FailureGroup(msgspec.Struct, frozen=True, kw_only=True):
    cause: Cause | None
    error: str  # the last line of the first one's report
    count: int
    tasks: str
    example: str


class JobStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    id: str
    state: JobState
    slurm_ids: list[str] = []
    attempts: list[AttemptStatus] = []
    attempts_in_all: int = 0  # These two are summed over a sweep's tasks.
    seconds_in_all: float = 0
    summary: str = ""
    next: str | None = None  # the command to type
    cause: Cause | None = None
    limit: Limit | None = None
    reason: str | None = None  # Slurm's, while it waits
    expected_start: int | None = None
    warnings: list[str] = []
    restart: str | None = None  # What a restart would do, while the job is not over.
    drill: str | None = None
    query_error: str | None = None  # set when the state is only the last one known
    scheduler: str | None = None
    slurm_cluster: str | None = None  # It is None for the login node's own.
    submitted: float | None = None
    command: str = ""
    resources: Resources | None = None
    roles: list[RoleStatus] = []
    images: dict[str, str] = {}  # each with its file, which is named by its digest
    code: Code | None = None
    datasets: list[str] = []
    shared_code: list[str] = []
    model: str | None = None
    awaits_model: bool = False  # Its last supervisor has yet to choose its model and copy it.
    folders: dict[str, str] = {}
    purge_days: int | None = None
    purge_from: float | None = None
    parameters: dict[str, str] = {}  # of one task
    # Of a sweep, whose attempts are its tasks'.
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


def report_job(site: Site, address: JobRef, fresh: bool = False, brief: bool = False) -> JobStatus:
    """If `brief`, a large sweep counts all its tasks, but lists only one of those that wait together."""
    try:
        return _report(site, address, Queue(site, fresh), brief)
    except DamagedJobError as error:
        return _damaged(address.job, error)


def report_jobs(site: Site, jobs: Iterable[JobFolder], brief: bool = False) -> list[JobStatus]:
    """If `brief`, a large sweep that has ended is reported by its totals alone."""
    found, queue = [], Queue(site)
    for job in jobs:
        try:
            kept = _of_overview(JobRecords(job)) if brief else None
            found.append(kept or _report(site, JobRef(job), queue, brief))
        except DamagedJobError as error:
            if job.path.exists():  # else it was removed just now
                found.append(_damaged(job, error))
    return found


def _of_overview(records: JobRecords) -> JobStatus | None:
    kept = overview.summarise_sweep(records)
    if kept is None:
        return None
    counts = job_state.count_states(TaskState(JobState(state), tasks=count) for state, count in kept.counts.items())
    plan = records.submissions[max(records.submissions)].plan
    with suppress(OSError):
        job_state.mark_finished(records)
    return JobStatus(
        name=records.job.name,
        id=records.folder.id,
        state=next(iter(counts)),
        slurm_ids=records.slurm_ids,
        attempts_in_all=kept.attempts,
        seconds_in_all=kept.seconds,
        scheduler=plan.scheduler,
        slurm_cluster=plan.cluster,
        submitted=records.job.time,
        resources=None if plan.kind.runs_user_script else plan.allocation,
        counts=counts,
    )


def name_of(job: JobFolder) -> str:
    """For one whose own records cannot say."""
    names = files.names_in(job.workspace.names)
    return next((name for name in names if (held := job.workspace.named(name)) and held.id == job.id), job.id)


def _damaged(job: JobFolder, error: DamagedJobError) -> JobStatus:
    return JobStatus(name=name_of(job), id=job.id, state=JobState.UNKNOWN, summary=error.title, next=error.fix)


def _attempt(attempt: AttemptRecords, cause: Cause | None, running: bool) -> AttemptStatus:
    point, added, started = attempt.offered, attempt.last(Added), attempt.started
    if attempt.ended:
        cause = attempt.ended.cause
    elif running:
        cause = None
    elif cause is None:
        stopping = attempt.last(Stopping)
        cause = stopping.cause if stopping else Cause.LOST
    return AttemptStatus(
        number=attempt.number,
        slurm_id=started.slurm_id,
        nodes=started.nodes,
        ranks=started.ranks,
        started=started.time,
        seconds=round(max(0, time.time() - started.time) if running else attempt.seconds, 1),
        cause=cause,
        resume_epoch=point.epoch if point else None,
        resume_checkpoint=point.path if point else None,
        origin=restarts.origin(attempt),
        loaded=restarts.loaded(attempt),
        added=added.words if added else [],
        set_aside=attempt.set_aside,
        put_back=attempt.put_back,
        failure=attempt.ended.failure if attempt.ended else None,
    )


def attempts_of(history: TaskRecords, now: TaskState) -> list[AttemptStatus]:
    last, running = history.last, now.state is JobState.RUNNING
    return [
        _attempt(one, now.cause if one is last else None, one is last and running and not one.ended)
        for one in history.attempts
    ]


def _roles(history: TaskRecords, state: JobState) -> list[RoleStatus]:
    last, found, first = history.last, [], 0
    written = set(files.names_in(last.folder.path)) if last and history.plan.roles else set()

    def state_of(rank: int) -> str:
        if state is JobState.PENDING or last is None:
            return "waiting" if state is JobState.PENDING else "stopped"
        if (
            end := files.read_if_whole(path, RankExit) if (path := last.folder.exit(rank)).name in written else None
        ) is None:
            return "running" if state is JobState.RUNNING else "stopped"
        if end.stopped:
            return "stopped"
        return "failed" if end.code else "succeeded"

    for role in history.plan.roles:
        states = list(map(state_of, range(first, first + role.ranks)))
        words = list(map(os.fsdecode, role.command))
        command = one_line(words[-1:] if words[-2:-1] and "command -v bash" in words[-2] else words)
        found.append(RoleStatus(name=role.name, first_rank=first, command=command, states=states))
        first += role.ranks
    return found


def _model_of(address: JobRef, history: TaskRecords, now: TaskState, brief: bool) -> tuple[str | None, list[str], bool]:
    """Return the job's catalogued model, the warnings on it, and whether it is yet to come."""
    if not now.settled:
        return None, [], False
    is_marked = not brief and address.task is None and address.job.uncatalogued.exists()
    model, on_model = warnings.on_model(address.job, history.job.name)
    return model, on_model, is_marked and not on_model


def _first_waiting(found: list[tuple[TaskRecords, TaskState]]) -> QueueEntry | None:
    entries = (now.entry for _, now in found if now.state is JobState.PENDING)
    return next((entry for entry in entries if entry and entry.state == "PENDING"), None)


def _report(site: Site, address: JobRef, queue: Queue, brief: bool) -> JobStatus:
    found = job_state.standings(address, queue, brief)
    history, now = found[0]
    queue = queue.of(history.records.cluster)
    waiting = _first_waiting(found)
    reason, plan, days = waiting.reason if waiting else "", history.plan, site.profile.purge_days
    asked_slurm = queue.is_loaded and any(task_state.needs_slurm(one) for one, _ in found)
    model, on_model, awaits_model = _model_of(address, history, now, brief)
    report = JobStatus(
        name=history.name,
        id=address.id,
        state=now.state,
        reason=reason or None,
        expected_start=waiting.start_time if waiting else None,
        query_error=queue.view.error if asked_slurm else None,
        scheduler=plan.scheduler,
        slurm_cluster=plan.cluster,
        submitted=history.job.time,
        command=one_line(plan.program.argv, 2000),
        resources=None if plan.kind.runs_user_script else plan.allocation,
        roles=_roles(history, now.state),
        images={container.reference: container.path for container in plan.containers},
        code=plan.code,
        datasets=list(map(str, plan.inputs.datasets)),
        shared_code=list(map(str, plan.inputs.code)),
        model=model,
        awaits_model=awaits_model,
        warnings=on_model,
        purge_days=days,
        purge_from=days and history.job.time + days * 86400,
    )
    if address.task is None and history.records.sweep:
        if all(now.settled for _, now in found):
            overview.keep([(history, now.state) for history, now in found])
        return _as_sweep(report, found)
    attempts = attempts_of(history, now)
    summary, next_command = advice.on_job(history, now.state, now.cause, now.limit, reason)
    folders = {
        "work": working_folder.locate_working_folder(history),
        "output": history.task.output,
        "checkpoints": history.task.checkpoints,
    }
    return msgspec.structs.replace(
        report,
        slurm_ids=history.slurm_ids,
        attempts=attempts,
        attempts_in_all=len(attempts),
        seconds_in_all=sum(attempt.seconds for attempt in attempts),
        summary=summary,
        next=next_command,
        cause=now.cause,
        limit=now.limit,
        restart=restarts.forecast(history),
        warnings=_warnings(history, now) + on_model + warnings.on_damage(history.records),
        drill=restarts.drill(history),
        command=one_line(history.argv, 2000),
        parameters=history.records.parameters(history.index),
        folders={name: str(path) for name, path in (folders | {"job": history.folder.path}).items()},
    )


def _warnings(history: TaskRecords, now: TaskState) -> list[str]:
    return (
        warnings.on_silence(history, now.state)
        + warnings.on_task(history)
        + warnings.on_records(history, now.state, now.cause)
    )


def _warnings_of_sweep(found: list[tuple[TaskRecords, TaskState]]) -> list[str]:
    """Give those of the first task that has any, and name the other tasks whose loss is NaN."""
    each = ((history, _warnings(history, now)) for history, now in found if history.attempts)
    first, own = next((pair for pair in each if pair[1]), (found[0][0], []))
    texts = [f"{first.name}: {warning}" for warning in own]
    if diverged := [history.index for history, _ in found if history is not first and history.loss.not_finite]:
        texts.append(f"The loss is NaN or infinite in these tasks: {str(TaskSet.from_numbers(diverged))[:200]}.")
    return texts + warnings.on_damage(first.records)


def _as_sweep(report: JobStatus, found: list[tuple[TaskRecords, TaskState]]) -> JobStatus:
    records = found[0][0].records
    tasks = [
        TaskStatus(
            name=history.name,
            task=history.index,
            state=now.state,
            cause=now.cause,
            parameters=records.parameters(history.index),
            slurm_ids=history.slurm_ids,
            attempts=attempts_of(history, now),
        )
        for history, now in found
    ]
    counts = job_state.count_states(now for _, now in found)
    state, name = next(iter(counts)), records.job.name
    why = f" They wait: {advice.waiting_for(report.reason)}." if report.reason and state is JobState.PENDING else ""
    again = f"computeai resume {name} --failed"
    if any(task.cause is Cause.CRASHED for task in tasks) and not found[0][0].plan.kind.runs_user_script:
        again = f"correct the script, then {again} --fresh-code"
    next_command = {JobState.COMPLETED: f"computeai metrics {name}", JobState.FAILED: again}
    usual = f"computeai wait {name}" if state in (JobState.RUNNING, JobState.PENDING) else f"computeai resume {name}"
    return msgspec.structs.replace(
        report,
        name=name,
        command=one_line(records.submissions[min(records.submissions)].plan.program.argv, 2000),
        state=state,
        slurm_ids=records.slurm_ids,
        summary=f"Of {len(records.tasks):,} tasks: {', '.join(f'{n:,} {s.lower()}' for s, n in counts.items())}.{why}",
        next=next_command.get(state, usual),
        warnings=_warnings_of_sweep(found) + report.warnings,
        attempts_in_all=sum(len(task.attempts) for task in tasks),
        seconds_in_all=sum(attempt.seconds for task in tasks for attempt in task.attempts),
        tasks=tasks,
        counts=counts,
        failures=_failures(tasks),
        folders={
            "work": str(records.folder.tasks),
            "checkpoints": str(records.folder.checkpoints),
            "output": str(records.folder.tasks),
            "job": str(records.folder.path),
        },
    )


def _failures(tasks: list[TaskStatus]) -> list[FailureGroup]:
    """Errors that differ only in their numbers are one."""
    groups = defaultdict[tuple[Cause | None, str], list[tuple[TaskStatus, str]]](list)
    for task in (task for task in tasks if task.state is JobState.FAILED):
        failure = task.attempts[-1].failure if task.attempts else None
        error = (failure.tail.rpartition("\n")[2][:200] or f"exit status {failure.code}") if failure else ""
        groups[task.cause, re.sub(r"[-+.\de]*\d", "", error)].append((task, error))
    return [
        FailureGroup(
            cause=cause,
            error=members[0][1],
            count=len(members),
            tasks=str(TaskSet.from_numbers(t.task for t, _ in members)),
            example=members[0][0].name,
        )
        for (cause, _), members in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]
