"""A job's state: from its own records where they settle it, and else from the scheduler."""

import os
import time
from contextlib import suppress
from typing import NamedTuple

import msgspec

from computeai_hpc.errors import InputError, nearest
from computeai_hpc.jobs import advice, queue_cache
from computeai_hpc.jobs.batch_file import one_line
from computeai_hpc.jobs.queue_cache import QueueView
from computeai_hpc.runtime import causes, working_folder
from computeai_hpc.schedulers import local
from computeai_hpc.schedulers.slurm.queue import QueueEntry
from computeai_hpc.schedulers.slurm.states import State, translate
from computeai_hpc.sites.site import Site
from computeai_hpc.spec.plan import Allocation, Code
from computeai_hpc.workspace import files
from computeai_hpc.workspace.history import Attempt, DamagedJobError, History
from computeai_hpc.workspace.layout import JobFolder
from computeai_hpc.workspace.records import (
    Cause,
    Epitaph,
    Limit,
    Outcome,
    RankExit,
    Receipt,
    Resuming,
    Stopping,
    Stranded,
)

_SUBMIT_TAKES = 300  # at most, with sbatch and a look at the queue both timing out
_OUTCOMES = {Outcome.DONE: State.COMPLETED, Outcome.FAILED: State.FAILED, Outcome.CANCELLED: State.CANCELLED}


class AttemptStatus(msgspec.Struct, frozen=True, kw_only=True):
    number: int
    slurm_id: str | None
    nodes: str
    ranks: int
    started: float
    seconds: float
    cause: Cause | None  # None while it runs
    resume_epoch: int | None
    resume_checkpoint: str | None
    set_aside: list[str]
    failure: RankExit | None


class JobStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    id: str
    state: State
    slurm_ids: list[str] = []
    attempts: list[AttemptStatus] = []
    summary: str = ""
    next: str | None = None  # the command to type
    cause: Cause | None = None
    limit: Limit | None = None
    reason: str | None = None  # Slurm's, while it waits
    expected_start: int | None = None
    warnings: list[str] = []
    query_error: str | None = None  # set when the state is only the last one known
    scheduler: str | None = None
    submitted: float | None = None
    command: str = ""
    resources: Allocation | None = None
    code: Code | None = None
    folders: dict[str, str] = {}
    purge_days: int | None = None
    purge_from: float | None = None

    @property
    def is_over(self) -> bool:
        return self.state not in (State.PENDING, State.RUNNING)


class Standing(NamedTuple):
    state: State
    cause: Cause | None = None
    limit: Limit | None = None
    entry: QueueEntry | None = None
    settled: bool = False  # no later query can change it


def find(site: Site, reference: str) -> JobFolder:
    """By name, Slurm id, or id."""
    workspace = site.workspace
    if job := workspace.named(reference):
        return job
    for job in workspace.all_jobs():
        with suppress(DamagedJobError):
            if reference == job.id or reference in (*History(job).slurm_ids, History(job).job.name):
                return job
    meant = nearest(reference, files.names_in(workspace.names))
    raise InputError(f'there is no job "{reference}"', f"Looked in {workspace.root}.", meant or "computeai jobs")


def _needs_slurm(history: History) -> bool:
    return history.plan.scheduler == "slurm" and not history.recorded_ending


def of_jobs(site: Site, jobs: list[JobFolder], fresh: bool = False) -> list[JobStatus]:
    found, view = [], None
    for job in jobs:
        try:
            history = History(job)
            if view is None and _needs_slurm(history):
                view = queue_cache.view(site, fresh or _is_unconfirmed(history))
                # Read again: records that are older than the queue would make a finished job look lost.
                history = History(job)
            found.append(_describe(site, history, view or QueueView()))
        except DamagedJobError as error:
            if job.path.exists() or len(jobs) == 1:  # else it was removed just now
                names = (name for name in files.names_in(site.workspace.names))
                name = next((n for n in names if (held := site.workspace.named(n)) and held.id == job.id), job.id)
                found.append(JobStatus(name=name, id=job.id, state=State.UNKNOWN, summary=error.title, next=error.fix))
    return found


def _is_unconfirmed(history: History) -> bool:
    """Worth a query out of turn, for a short while: the user is deciding whether to submit again."""
    recent = time.time() - history.submission.time < _SUBMIT_TAKES
    return recent and not history.slurm_ids_of(history.number) and not _is_being_submitted(history)


def _is_being_submitted(history: History) -> bool:
    submitter = history.submission.submitter
    if time.time() - history.submission.time > _SUBMIT_TAKES or submitter == local.this_process():
        return False
    if submitter.host == os.uname().nodename:
        try:
            os.kill(submitter.pid, 0)
        except OSError:
            return False
    return True


def standing(history: History, view: QueueView) -> Standing:
    attempts = history.attempts_of(history.number)
    last = attempts[-1] if attempts else None
    ended = last.ended if last else None
    if ended and ended.outcome is not Outcome.AGAIN:
        return Standing(_OUTCOMES[ended.outcome], ended.cause, ended.limit, settled=True)
    if history.cancelled:
        return Standing(State.CANCELLED, Cause.CANCELLED, settled=True)
    if last and ended and last.last(Stranded):
        return Standing(State.FAILED, ended.cause, Limit.NO_WAY_BACK, settled=True)
    by_records = Standing(State.RUNNING if last and not ended else State.PENDING)
    if epitaph := history.epitaph:
        return _after_the_end(history, last, epitaph.slurm_state)
    if history.plan.scheduler == "local":
        if local.is_alive(history.folder, history.number):
            return Standing(State.RUNNING) if last else by_records
        if last or history.receipt(history.number):
            again = History(history.folder)  # it may have ended since we read
            return standing(again, view) if again.recorded_ending else _after_the_end(history, last, "")
        return by_records if _is_being_submitted(history) else Standing(State.FAILED, Cause.NOT_SUBMITTED)
    return _in_slurm(history, last, view, by_records)


def _in_slurm(history: History, last: Attempt | None, view: QueueView, by_records: Standing) -> Standing:
    script = str(history.folder.request(history.number, "sbatch"))
    entries, ids = view.of_script(script), history.slurm_ids_of(history.number)
    if not ids and entries:
        ids = [entries[0].id]
        with suppress(OSError):
            files.replace(
                history.folder.request(history.number, "receipt.json"),
                Receipt(time=view.time, slurm_id=ids[0]),
            )
    if not ids:
        # With no marker, the submit stopped short of sbatch.
        absent = script in view.asked or not history.folder.marker(history.number).exists()
        if _is_being_submitted(history) or view.error or not absent:
            return by_records
        return Standing(
            State.FAILED, Cause.NOT_SUBMITTED, settled=time.time() - history.submission.time > _SUBMIT_TAKES
        )
    # A successor whose id the supervisor did not live to record is there under the same script.
    entry = max(
        (e for e in entries if int(e.id) >= int(ids[-1]) or e.id == ids[-1]),
        key=lambda e: int(e.id),
        default=None,
    )
    if entry is None and (ids[-1] not in view.asked or view.error):
        return by_records
    slurm_state = entry.state if entry else view.accounted.get(ids[-1], "")
    state, cause = translate(slurm_state)
    if entry and cause is None:
        restarted = last and (entry.restarts > last.started.restarts or entry.id != last.started.slurm_id)
        waits = by_records.state is State.PENDING or (restarted and state is State.PENDING)
        return Standing(State.PENDING if waits else State.RUNNING, entry=entry)
    if cause is not None:
        with suppress(OSError):
            epitaph = Epitaph(slurm_state=slurm_state, attempts=len(history.attempts))
            files.replace(history.folder.request(history.number, "epitaph.json"), epitaph)
    return _after_the_end(history, last, slurm_state)


def _after_the_end(history: History, last: Attempt | None, slurm_state: str) -> Standing:
    """For a job that has left the scheduler with no final word from its supervisor."""
    state, cause = translate(slurm_state)
    settled = cause is not None
    if last and last.ended:
        if cause is None and history.plan.scheduler == "slurm":  # it may have been cancelled while it waited
            return Standing(State.UNKNOWN)
        if state is not State.CANCELLED:
            return Standing(State.FAILED, last.ended.cause, Limit.NO_WAY_BACK, settled=True)
    elif last and state is not State.COMPLETED:
        stopping = last.last(Stopping)
        log = files.read_text(history.folder.scheduler_log(last.started.slurm_id), last.started.log_start)
        logged = causes.in_slurm_log(log)
        known = cause if cause is not Cause.LOST and logged is not Cause.OUT_OF_MEMORY else None
        cause = known or logged or (stopping and stopping.cause) or cause
        state = State.UNKNOWN if cause is None else State.CANCELLED if cause is Cause.CANCELLED else State.FAILED
    elif cause is Cause.LOST:
        cause = Cause.NOT_STARTED
    return Standing(state if cause else State.UNKNOWN, cause, settled=settled)


def _attempt(attempt: Attempt, cause: Cause | None, running: bool) -> AttemptStatus:
    point, resuming, started = attempt.resumed_from, attempt.last(Resuming), attempt.started
    stopping = attempt.last(Stopping)
    return AttemptStatus(
        number=attempt.number,
        slurm_id=started.slurm_id,
        nodes=started.nodes,
        ranks=started.ranks,
        started=started.time,
        seconds=round(max(0, time.time() - started.time) if running else attempt.seconds, 1),
        cause=attempt.ended.cause
        if attempt.ended
        else None
        if running
        else cause or (stopping and stopping.cause) or Cause.LOST,
        resume_epoch=point.epoch if point else None,
        resume_checkpoint=point.path if point else None,
        set_aside=resuming.set_aside if resuming else [],
        failure=attempt.ended.failure if attempt.ended else None,
    )


def _describe(site: Site, history: History, view: QueueView) -> JobStatus:
    now, task, plan = standing(history, view), history.task, history.plan
    if now.settled:
        with suppress(OSError):
            for number in history.submissions:
                history.folder.marker(number).unlink(missing_ok=True)
    current = history.attempts_of(history.number)[-1:]
    attempts = [
        _attempt(
            attempt,
            now.cause if attempt in current else None,
            attempt in current and now.state is State.RUNNING and not attempt.ended,
        )
        for attempt in history.attempts
    ]
    waiting = now.entry if now.state is State.PENDING and now.entry and now.entry.state == "PENDING" else None
    summary, next_command = advice.on_job(history, now.state, now.cause, now.limit, waiting.reason if waiting else "")
    days = site.profile.purge_days
    return JobStatus(
        name=history.job.name,
        id=history.folder.id,
        state=now.state,
        slurm_ids=history.slurm_ids,
        attempts=attempts,
        summary=summary,
        next=next_command,
        cause=now.cause,
        limit=now.limit,
        reason=waiting.reason or None if waiting else None,
        expected_start=waiting.start_time if waiting else None,
        warnings=advice.warnings(history),
        query_error=view.error if _needs_slurm(history) else None,
        scheduler=plan.scheduler,
        submitted=history.job.time,
        command=one_line(plan.program.argv, 2000),
        resources=plan.allocation,
        code=plan.code,
        folders={
            "work": str(working_folder.of(history)),
            "output": str(task.output),
            "checkpoints": str(task.checkpoints),
            "job": str(history.folder.path),
        },
        purge_days=days,
        purge_from=days and history.job.time + days * 86400,
    )
