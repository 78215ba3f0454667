"""One line for each job, cheap enough to keep on a screen all day."""

import os
import time
from collections import defaultdict
from contextlib import suppress

import msgspec

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.cluster.schedulers.slurm.states import JobState, translate
from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.rpc import remote
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.jobs.status import job_state, reports, results
from computeai_hpc.jobs.status.job_refs import JobRef, find
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.runtime.metrics import table
from computeai_hpc.runtime.supervisor.decision import INTERRUPTIONS
from computeai_hpc.storage.workspace import index
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder

_SPARK = 10
_BATCH_SECONDS = 1.0
_MOST_CURVES = 200  # of a sweep's tasks


class JobRow(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    id: str
    name: str
    state: JobState
    note: str = ""
    slurm_id: str = ""
    submitted: float = 0
    elapsed: float = 0
    remaining: float | None = None
    gpus: int = 0
    attempts: int = 0
    epoch: int | None = None
    losses: tuple[float, ...] = ()
    interruptions: int = 0
    interrupted_by: str = ""  # the last one, and for a sweep which task it hit
    tasks: int = 0  # of a sweep
    tasks_ended: int = 0
    parameters: str = ""  # of a task
    foreign: bool = False  # one of the user's other Slurm jobs
    log: str = ""  # of those


class ActiveJobs(msgspec.Struct, frozen=True, kw_only=True):
    lines: list[JobRow]
    stamp: tuple[int, ...]  # changes when the history may have
    cluster: str
    answered: float | None  # when Slurm last did
    error: str | None
    project: str | None = None


class EndedJobs(msgspec.Struct, frozen=True):
    lines: list[JobRow]
    complete: bool  # else ask again for more


class JobList:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._curves: dict[str, tuple[object, tuple[int | None, tuple[float, ...]]]] = {}

    def _progress(self, history: TaskRecords, running: bool) -> tuple[int | None, tuple[float, ...]]:
        """The epoch and the losses, read again only when there may be more."""
        last, key = history.attempts[-1], f"{history.folder.id}/{history.index}"
        paths = (last.folder.parsed_metrics(0), last.folder.logged_metrics(0), last.folder.seen_metrics(0))
        own = sum(map(files.size, paths))
        version = (last.number, running, own, time.time() // 60 if running and not own else 0)
        if self._curves.get(key, (None,))[0] != version:
            rows = (table.read_task_metrics(history, []) if own else results.metrics(history)).rows
            name = results.headline({name: None for row in rows for name in row.values}, "loss")
            losses = [loss for row in rows if name and (loss := row.values.get(name)) is not None]
            spread = (
                [losses[round(at * (len(losses) - 1) / (_SPARK - 1))] for at in range(_SPARK)]
                if losses[_SPARK:]
                else losses
            )
            if len(self._curves) > 2000:
                self._curves.clear()
            self._curves[key] = version, (rows[-1].epoch if rows else None, tuple(spread))
        return self._curves[key][1]

    def _of_task(self, history: TaskRecords, now: TaskState, with_curve: bool) -> JobRow:
        attempts, running, plan = reports.attempts_of(history, now), now.state is JobState.RUNNING, history.plan
        epoch, losses = self._progress(history, running) if attempts and with_curve else (None, ())
        interruptions = [attempt.cause for attempt in attempts if attempt.cause in INTERRUPTIONS]
        if now.state is JobState.PENDING:
            note = str(attempts[-1].cause) if history.last else now.entry.reason if now.entry else ""
        else:
            note = str(now.cause or "") if now.state is JobState.FAILED else ""
        limit = plan.allocation.seconds or (now.entry.limit if now.entry else None)
        return JobRow(
            id=f"{history.folder.id}/{history.index}" if history.records.sweep else history.folder.id,
            name=history.name,
            state=now.state,
            note=note,
            slurm_id=next(reversed(history.slurm_ids), ""),
            submitted=history.job.time,
            elapsed=sum(attempt.seconds for attempt in attempts),
            remaining=max(0, limit - attempts[-1].seconds) if running and attempts and limit else None,
            gpus=plan.allocation.gpus or (now.entry.gpus if now.entry else 0),
            attempts=len(attempts),
            epoch=epoch,
            losses=losses,
            interruptions=len(interruptions),
            interrupted_by=f"{history.name}: {interruptions[-1]}" if interruptions else "",
            parameters=" ".join(f"{name}={value}" for name, value in history.records.parameters(history.index).items()),
        )

    def _of_job(self, job: JobFolder, queue: Queue) -> JobRow:
        try:
            return self._of_whole(job, job_state.standings(JobRef(job), queue, brief=True))
        except ComputeAIError:
            return JobRow(id=job.id, name=reports.name_of(job), state=JobState.UNKNOWN, note="records damaged")

    def _of_whole(self, job: JobFolder, found: list[tuple[TaskRecords, TaskState]]) -> JobRow:
        records = found[0][0].records
        if not records.sweep:
            return self._of_task(*found[0], with_curve=True)
        begun = [self._of_task(history, now, with_curve=False) for history, now in found if history.attempts]
        counts = job_state.count_states(now for _, now in found)
        waiting = next((now.entry.reason for _, now in found if now.entry and now.state is JobState.PENDING), "")
        notes = [
            f"{counts[state]:,} {state.lower()}" for state in (JobState.FAILED, JobState.RUNNING) if state in counts
        ]
        hit = [
            (a.ended.time, f"{h.name}: {a.ended.cause}")
            for h, _ in found
            for a in h.attempts
            if a.ended and a.ended.cause in INTERRUPTIONS
        ]
        return JobRow(
            id=job.id,
            name=records.job.name,
            state=next(iter(counts)),
            note=", ".join(notes) or waiting,
            slurm_id=next(reversed(records.slurm_ids), ""),
            submitted=records.job.time,
            elapsed=max((line.elapsed for line in begun), default=0),
            gpus=sum(line.gpus for line in begun if line.state is JobState.RUNNING) or found[0][0].plan.allocation.gpus,
            attempts=sum(line.attempts for line in begun),
            interruptions=len(hit),
            interrupted_by=max(hit, default=(0, ""))[1],
            tasks=len(records.tasks),
            tasks_ended=len(records.tasks) - counts.get(JobState.PENDING, 0) - counts.get(JobState.RUNNING, 0),
        )

    @remote()
    def tasks(self, job: str) -> list[JobRow]:
        found = job_state.standings(find(self._site, job), Queue(self._site))
        return [
            self._of_task(history, now, at < _MOST_CURVES or now.state is JobState.RUNNING)
            for at, (history, now) in enumerate(found)
        ]

    @remote()
    def live(self) -> ActiveJobs:
        """Unfinished jobs, ours and others."""
        site, queue = self._site, Queue(self._site)
        workspace = site.workspace if site.workspace.cache.exists() else site.create_workspace()
        view = queue.view if site.scheduler.has_queue else None
        stamp = tuple(folder.stat().st_mtime_ns for folder in (workspace.jobs, workspace.unfinished))
        lines = [self._of_job(job, queue) for job in workspace.unfinished_jobs() if job.path.exists()]
        others = [entry for entry in view.entries if not entry.script.startswith(f"{workspace.jobs}/")] if view else []
        return ActiveJobs(
            lines=lines + _foreign(others, view.answered or 0 if view else 0),
            stamp=stamp,
            cluster=site.cluster().name,
            answered=view.answered if view else None,
            error=view.error if view else None,
            project=projects.chosen(site),
        )

    @remote()
    def past(self, check: bool) -> EndedJobs:
        """Ended jobs, newest first. Without `check`, those in the index as they stand."""
        try:
            return self._past(check)
        except index.DAMAGE:
            index.discard(self._site.workspace, self._site.environ)
            return self._past(check)

    def _past(self, check: bool) -> EndedJobs:
        workspace, decoder = self._site.workspace, msgspec.msgpack.Decoder(JobRow)
        with index.opened(workspace, self._site.environ) as database:
            known = {job_id: (stamp, summary) for job_id, stamp, summary in database.execute("select * from jobs")}
            ids, live = set(files.names_in(workspace.jobs)), {job.id for job in workspace.unfinished_jobs()}
            database.executemany("delete from jobs where id = ?", [(job_id,) for job_id in known.keys() - ids])
            lines, learnt, queue = [], [], Queue(self._site)
            complete, deadline = check, time.monotonic() + _BATCH_SECONDS * check
            for job_id in sorted(ids - live, reverse=True):
                stamp, summary = known.get(job_id, (None, None))
                if check and stamp != (stamp := _stamp(workspace.jobs, job_id)) and time.monotonic() < deadline:
                    summary = msgspec.msgpack.encode(self._of_job(workspace.job(job_id), queue))
                    learnt.append((job_id, stamp, summary))
                elif stamp != known.get(job_id, (None,))[0]:
                    complete = False
                if summary:
                    lines.append(decoder.decode(summary))
            database.executemany("replace into jobs values (?, ?, ?)", learnt)
        return EndedJobs(lines, complete)


def _stamp(jobs: os.PathLike[str], job_id: str) -> int:
    """A resume, a cancel and news from Slurm each put a file there."""
    with suppress(OSError):
        return os.stat(f"{os.fspath(jobs)}/{job_id}/requests").st_mtime_ns
    return 0


def _foreign(entries: list[QueueEntry], answered: float) -> list[JobRow]:
    """The elements of an array that have not started are one line."""
    groups = defaultdict[str, list[QueueEntry]](list)
    for entry in entries:
        groups[entry.id if entry.batch_host else entry.id.partition("_")[0]].append(entry)
    lines = []
    for slurm_id, members in groups.items():
        entry, count = members[0], sum(member.count for member in members)
        state = translate(entry.state)[0]
        since = time.time() - answered if state is JobState.RUNNING else 0
        line = JobRow(
            id=f"slurm:{slurm_id}",
            name=entry.name + (f" ({count:,} tasks)" if count > 1 else ""),
            state=state,
            note=entry.reason if state is JobState.PENDING else entry.state.lower() if entry.state != state else "",
            slurm_id=slurm_id,
            submitted=entry.submit_time or 0,
            elapsed=entry.seconds_used + since,
            remaining=max(0, entry.seconds_left - since) if since and entry.seconds_left else None,
            gpus=entry.gpus,
            attempts=entry.restarts + bool(entry.batch_host),
            foreign=True,
            log=entry.output,
        )
        lines.append(line)
    return lines
