"""The rows of the terminal UI's list of jobs, which are cheap enough to keep on a screen all day."""

import time
from collections import defaultdict
from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.cluster.schedulers.slurm.states import JobState, translate
from computeai_hpc.cluster.schedulers.snapshot import QueueView
from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.common.rpc import remote
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.jobs.status import idle_gpus, job_refs, job_state, reports, results
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.reports import AttemptStatus
from computeai_hpc.jobs.status.shared_gpus import add_up_gpus
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.runtime.metrics import table
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.runtime.supervisor.decision import INTERRUPTIONS
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.index import JobIndex, JobSummary, list_changeable_paths
from computeai_hpc.storage.workspace.layout import JobFolder

_SPARKLINE_POINTS = 10
_BATCH_SECONDS = 1.0
_MOST_SWEEP_CURVES = 200
_MOST_CACHED_CURVES = 2000
_IDLE_NOTE = "idle GPUs"


class JobRow(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One job, one task of a sweep, or one of the user's other Slurm jobs."""

    id: str
    name: str
    state: JobState
    note: str = ""
    slurm_id: str = ""
    submitted: float = 0
    elapsed: float = 0
    remaining: float | None = None
    gpus: int = 0
    idle_gpus: int = 0
    attempts: int = 0
    epoch: int | None = None
    losses: tuple[float, ...] = ()
    interruptions: int = 0
    interrupted_by: str = ""  # The last interruption, with the name of the job or task that it hit.
    tasks: int = 0  # Only a sweep has these two.
    tasks_ended: int = 0
    parameters: str = ""  # Only a task of a sweep has these.
    foreign: bool = False  # The job was submitted without computeai.
    log: str = ""  # The path of a foreign job's output.


class ActiveJobs(msgspec.Struct, frozen=True, kw_only=True):
    lines: list[JobRow]
    stamp: tuple[int, ...]  # It changes whenever the list of ended jobs may have changed.
    cluster: str
    answered: float | None  # When Slurm last answered.
    error: str | None
    project: str | None = None


class EndedJobs(msgspec.Struct, frozen=True):
    lines: list[JobRow]
    complete: bool  # If it is False, ask again for more.


class _LossCurve(NamedTuple):
    epoch: int | None = None
    losses: tuple[float, ...] = ()


class JobList:
    """Builds the rows, and remembers each task's loss curve between calls."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._curves: dict[str, tuple[object, _LossCurve]] = {}

    @remote()
    def tasks(self, job: str) -> list[JobRow]:
        """Return a row for each task of a sweep."""
        tasks = job_state.read_task_states(job_refs.find(self._site, job), Queue(self._site))
        rows = []
        for position, (task, state) in enumerate(tasks):
            with_curve = position < _MOST_SWEEP_CURVES or state.state is JobState.RUNNING
            rows.append(self._make_task_row(task, state, with_curve))
        return rows

    @remote()
    def live(self) -> ActiveJobs:
        """Return the user's unfinished jobs, including those that were submitted without computeai."""
        site = self._site
        queue = Queue(site)
        workspace = site.workspace if site.workspace.cache.exists() else site.create_workspace()
        view = queue.view if site.scheduler.has_queue else None
        stamp = tuple(folder.stat().st_mtime_ns for folder in (workspace.jobs, workspace.unfinished))
        rows = [self._read_job(job, queue)[0] for job in workspace.unfinished_jobs() if job.path.exists()]
        if view:
            rows += _make_foreign_rows(view, f"{workspace.jobs}/")
        return ActiveJobs(
            lines=rows,
            stamp=stamp,
            cluster=site.cluster().name,
            answered=view.answered if view else None,
            error=view.error if view else None,
            project=projects.chosen(site),
        )

    @remote()
    def past(self, check: bool) -> EndedJobs:
        """Return the ended jobs, newest first. Without `check`, return at once whatever the index holds."""
        workspace = self._site.workspace
        queue = Queue(self._site)
        index = JobIndex(workspace, self._site.environ, "rows", context=str(JobRow.__struct_fields__))
        unfinished = {job.id for job in workspace.unfinished_jobs()}
        decode = msgspec.msgpack.Decoder(JobRow).decode
        if not check:
            return EndedJobs(list(map(decode, index.read_unchecked(skipped=unfinished))), complete=False)

        def summarise(job: JobFolder) -> JobSummary:
            row, tasks = self._read_job(job, queue)
            return JobSummary(msgspec.msgpack.encode(row), is_final=True, watched=list_changeable_paths(tasks))

        summaries = index.collect(summarise, skipped=unfinished, seconds=_BATCH_SECONDS)
        return EndedJobs(list(map(decode, summaries.newest_first)), summaries.is_complete)

    def _read_job(self, job: JobFolder, queue: Queue) -> tuple[JobRow, list[TaskRecords]]:
        """Return a job's row, and the tasks that were read for it."""
        try:
            tasks = job_state.read_task_states(JobRef(job), queue, brief=True)
            first, first_state = tasks[0]
            if first.records.sweep:
                row = self._make_sweep_row(tasks)
            else:
                row = self._make_task_row(first, first_state, with_curve=True)
        except ComputeAIError as error:
            log.debug("cannot read the job %s: %s", job.id, error.title)
            return JobRow(id=job.id, name=job.find_name(), state=JobState.UNKNOWN, note="records damaged"), []
        return row, [task for task, _ in tasks]

    def _make_task_row(self, task: TaskRecords, state: TaskState, with_curve: bool) -> JobRow:
        attempts = reports.report_attempts(task, state)
        curve = _LossCurve()
        if attempts and with_curve:
            curve = self._read_curve(task, state.state is JobState.RUNNING)
        interruptions = [attempt.cause for attempt in attempts if attempt.cause in INTERRUPTIONS]
        parameters = task.records.parameters(task.index)
        return JobRow(
            id=f"{task.folder.id}/{task.index}" if task.records.sweep else task.folder.id,
            name=task.name,
            state=state.state,
            note=_write_task_note(task, state, attempts),
            slurm_id=next(reversed(task.slurm_ids), ""),
            submitted=task.job.time,
            elapsed=sum(attempt.seconds for attempt in attempts),
            remaining=_compute_seconds_left(task, state, attempts),
            gpus=_count_gpus(task, state),
            idle_gpus=idle_gpus.count([(task, state)]),
            attempts=len(attempts),
            epoch=curve.epoch,
            losses=curve.losses,
            interruptions=len(interruptions),
            interrupted_by=f"{task.name}: {interruptions[-1]}" if interruptions else "",
            parameters=" ".join(f"{name}={value}" for name, value in parameters.items()),
        )

    def _make_sweep_row(self, tasks: list[tuple[TaskRecords, TaskState]]) -> JobRow:
        first = tasks[0][0]
        records = first.records
        begun = [self._make_task_row(task, state, with_curve=False) for task, state in tasks if task.attempts]
        counts = job_state.count_states(state for _, state in tasks)
        running = [(task, state) for task, state in tasks if state.state is JobState.RUNNING]
        gpus_in_use = add_up_gpus((task, _count_gpus(task, state)) for task, state in running)
        interruptions = _list_interruptions([task for task, _ in tasks])
        return JobRow(
            id=records.folder.id,
            name=records.job.name,
            state=next(iter(counts)),
            note=_write_sweep_note(tasks, counts),
            slurm_id=next(reversed(records.slurm_ids), ""),
            submitted=records.job.time,
            elapsed=max((row.elapsed for row in begun), default=0),
            gpus=gpus_in_use or first.plan.allocation.gpus,
            idle_gpus=idle_gpus.count(tasks),
            attempts=sum(row.attempts for row in begun),
            interruptions=len(interruptions),
            interrupted_by=next(reversed(interruptions), ""),
            tasks=len(records.tasks),
            tasks_ended=len(records.tasks) - counts.get(JobState.PENDING, 0) - counts.get(JobState.RUNNING, 0),
        )

    def _read_curve(self, task: TaskRecords, is_running: bool) -> _LossCurve:
        """Return a task's epoch and losses, which are read again only when there may be more."""
        last = task.attempts[-1]
        paths = (last.folder.parsed_metrics(0), last.folder.logged_metrics(0), last.folder.seen_metrics(0))
        recorded_size = sum(map(files.size, paths))
        # A task that has recorded no metrics may keep logs of its own, which are searched once a minute.
        minute = time.time() // 60 if is_running and not recorded_size else 0
        version = (last.number, is_running, recorded_size, minute)
        key = f"{task.folder.id}/{task.index}"
        cached = self._curves.get(key)
        if cached and cached[0] == version:
            return cached[1]
        metrics = table.read_task_metrics(task, []) if recorded_size else results.metrics(task)
        curve = _make_curve(metrics.rows)
        if len(self._curves) > _MOST_CACHED_CURVES:
            self._curves.clear()
        self._curves[key] = (version, curve)
        return curve


def _make_curve(rows: list[MetricsRow]) -> _LossCurve:
    """Return the last epoch, and a few evenly spaced values of the loss."""
    if not rows:
        return _LossCurve()
    loss_name = results.choose_loss(dict.fromkeys(name for row in rows for name in row.values))
    values = (row.values.get(loss_name) for row in rows) if loss_name else ()
    losses = [loss for loss in values if loss is not None]
    if len(losses) > _SPARKLINE_POINTS:
        last = len(losses) - 1
        losses = [losses[round(point * last / (_SPARKLINE_POINTS - 1))] for point in range(_SPARKLINE_POINTS)]
    return _LossCurve(rows[-1].epoch, tuple(losses))


def _write_task_note(task: TaskRecords, state: TaskState, attempts: list[AttemptStatus]) -> str:
    """Say why a task waits, why it has failed or was stopped, or that its GPUs are idle."""
    if idle_gpus.count([(task, state)]):
        return _IDLE_NOTE
    if state.state in (JobState.FAILED, JobState.STOPPED):
        return str(state.cause or "")
    if state.state is not JobState.PENDING:
        return ""
    if task.last:
        return str(attempts[-1].cause)
    return state.entry.reason if state.entry else ""


def _write_sweep_note(tasks: list[tuple[TaskRecords, TaskState]], counts: dict[JobState, int]) -> str:
    """Say how many tasks have failed, run or were stopped, or else why the tasks wait."""
    shown = (JobState.FAILED, JobState.RUNNING, JobState.STOPPED)
    notes = [f"{counts[state]:,} {state.lower()}" for state in shown if state in counts]
    if idle_gpus.count(tasks):
        notes.insert(0, _IDLE_NOTE)
    if notes:
        return ", ".join(notes)
    return next((state.entry.reason for _, state in tasks if state.entry and state.state is JobState.PENDING), "")


def _compute_seconds_left(task: TaskRecords, state: TaskState, attempts: list[AttemptStatus]) -> float | None:
    time_limit = task.plan.allocation.seconds
    if not time_limit and state.entry:
        time_limit = state.entry.limit
    if state.state is JobState.RUNNING and attempts and time_limit:
        return max(0, time_limit - attempts[-1].seconds)
    return None


def _count_gpus(task: TaskRecords, state: TaskState) -> int:
    """Return the GPUs of the plan, or else those that Slurm reports, as for a user's own sbatch script."""
    if task.plan.allocation.gpus:
        return task.plan.allocation.gpus
    return state.entry.gpus if state.entry else 0


def _list_interruptions(tasks: list[TaskRecords]) -> list[str]:
    """Return the task and the cause of each interruption, oldest first."""
    interruptions = []
    for task in tasks:
        for attempt in task.attempts:
            if attempt.ended and attempt.ended.cause in INTERRUPTIONS:
                interruptions.append((attempt.ended.time, f"{task.name}: {attempt.ended.cause}"))
    return [text for _, text in sorted(interruptions)]


def _make_foreign_rows(view: QueueView, our_folder: str) -> list[JobRow]:
    """Return rows for the user's other Slurm jobs. The elements of an array that have not started share one row."""
    groups = defaultdict[str, list[QueueEntry]](list)
    for entry in view.entries:
        if entry.script.startswith(our_folder):
            continue
        slurm_id = entry.id if entry.batch_host else entry.id.partition("_")[0]
        groups[slurm_id].append(entry)
    return [_make_foreign_row(slurm_id, members, view.answered or 0) for slurm_id, members in groups.items()]


def _make_foreign_row(slurm_id: str, members: list[QueueEntry], answered: float) -> JobRow:
    entry = members[0]
    count = sum(member.count for member in members)
    state = translate(entry.state)[0]
    run_since_answer = time.time() - answered if state is JobState.RUNNING else 0
    remaining = None
    if run_since_answer and entry.seconds_left:
        remaining = max(0, entry.seconds_left - run_since_answer)
    note = ""
    if state is JobState.PENDING:
        note = entry.reason
    elif entry.state != state:
        note = entry.state.lower()
    return JobRow(
        id=f"slurm:{slurm_id}",
        name=f"{entry.name} ({count:,} tasks)" if count > 1 else entry.name,
        state=state,
        note=note,
        slurm_id=slurm_id,
        submitted=entry.submit_time or 0,
        elapsed=entry.seconds_used + run_since_answer,
        remaining=remaining,
        gpus=entry.gpus,
        attempts=entry.restarts + 1 if entry.batch_host else entry.restarts,
        foreign=True,
        log=entry.output,
    )
