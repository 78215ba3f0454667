"""Read each job into the rows that a query sees. The index keeps those of ended jobs."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import printable
from computeai_hpc.jobs.planning.batch_file import one_line
from computeai_hpc.jobs.query.parameters import TaskParameter, read_parameters
from computeai_hpc.jobs.results import redaction
from computeai_hpc.jobs.status import job_state, reports, task_state
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.task_state import TaskState
from computeai_hpc.runtime.metrics.table import MetricsTable
from computeai_hpc.runtime.registration.selection import TaskResult
from computeai_hpc.storage.workspace.history import DamagedJobError, TaskRecords
from computeai_hpc.storage.workspace.index import JobIndex, JobSummary, list_changeable_paths
from computeai_hpc.storage.workspace.layout import JobFolder

_LONGEST_COMMAND = 2000


class JobColumns(NamedTuple):
    """A row of the table `jobs`. docs/query.md explains the columns."""

    name: str
    id: str
    state: str
    cause: str | None = None
    sweep: str | None = None
    task: int | None = None
    submitted: str | None = None
    started: str | None = None
    ended: str | None = None
    seconds: float = 0
    attempts: int = 0
    ranks: int | None = None
    gpus: int | float | None = None
    gpu_type: str | None = None
    partition: str | None = None
    project: str | None = None
    slurm_id: str | None = None
    rerun_of: str | None = None
    fork_of: str | None = None
    git_commit: str | None = None
    command: str | None = None


class MetricColumns(NamedTuple):
    """A row of the table `metrics`, without its job."""

    name: str
    value: float | None
    lowest: float | None
    highest: float | None
    of_model: float | None


class TaskRows(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """All that the tables hold of a plain job, or of one task of a sweep."""

    job: JobColumns
    parameters: list[TaskParameter] = []
    metrics: list[MetricColumns] = []
    epoch: int | None = None
    step: int | None = None


class RowReader:
    """Reads the rows of all of a user's jobs. Metrics take most of the time, so they are read only if asked for."""

    def __init__(self, site: Site, with_metrics: bool) -> None:
        self._site = site
        self._with_metrics = with_metrics
        self._queue = Queue(site)
        self.query_error: str | None = None  # With an error, the states of unfinished jobs are those last known.

    def read_all(self) -> list[TaskRows]:
        """Return the rows of every job, newest first."""
        workspace = self._site.workspace
        if not files.has_more_names_than(workspace.jobs, 0):
            return []
        # The fields are part of the context, because an editable install changes under one version.
        context = f"{JobColumns._fields} {MetricColumns._fields} {TaskRows.__struct_fields__}"
        index = JobIndex(workspace, self._site.environ, "query_all" if self._with_metrics else "query_jobs", context)
        summaries = index.collect(self._summarise, always_read={job.id for job in workspace.unfinished_jobs()})
        decode = msgspec.msgpack.Decoder(list[TaskRows]).decode
        return [task for summary in summaries.newest_first for task in decode(summary)]

    def _summarise(self, job: JobFolder) -> JobSummary | None:
        try:
            return self._read_job(job)
        except DamagedJobError:
            if not job.path.exists():
                return None
        columns = JobColumns(name=printable(job.find_name()), id=printable(job.id), state="UNKNOWN")
        return JobSummary(msgspec.msgpack.encode([TaskRows(columns)]))

    def _read_job(self, job: JobFolder) -> JobSummary:
        tasks = job_state.read_task_states(JobRef(job), self._queue)
        records = tasks[0][0].records
        queue = self._queue.for_cluster(records.cluster)
        if queue.is_loaded and any(task_state.needs_slurm(task) for task, _ in tasks):
            self.query_error = self.query_error or queue.view.error
        rows = []
        sources: list[Path] = []
        for task, state in tasks:
            row = TaskRows(_make_job_columns(task, state), read_parameters(task))
            if self._with_metrics and task.attempts and not task.plan.kind.is_service:
                result = TaskResult(task)
                row = _add_metrics(row, result)
                sources += _list_sources(result)
            rows.append(row)
        watched = list_changeable_paths(task for task, _ in tasks)
        watched += [os.path.relpath(path, job.path) for path in sources]
        has_ended = all(state.settled and task.recorded_ending for task, state in tasks)
        return JobSummary(msgspec.msgpack.encode(rows), has_ended and not records.damaged, watched)


def _format_time(moment: float) -> str:
    """Return a time as SQLite's own functions give and take it, which is in UTC."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(moment))


def _make_job_columns(task: TaskRecords, state: TaskState) -> JobColumns:
    attempts = reports.report_attempts(task, state)
    is_sweep = task.records.sweep is not None
    ancestry = task.records.first_plan.ancestry
    columns = JobColumns(
        name=task.name,
        id=JobRef(task.folder, task.index if is_sweep else None).id,
        state=str(state.state),
        cause=str(state.cause) if state.cause else None,
        sweep=task.job.name if is_sweep else None,
        task=task.index if is_sweep else None,
        submitted=_format_time(task.job.time),
        seconds=round(sum(attempt.seconds for attempt in attempts), 1),
        attempts=len(attempts),
        slurm_id=next(reversed(task.slurm_ids), None),
        rerun_of=ancestry.rerun_of,
        fork_of=ancestry.fork.job if ancestry.fork else None,
        git_commit=task.plan.code.commit,
        command=redaction.show_text(one_line(task.argv, _LONGEST_COMMAND)),
    )
    if attempts:
        columns = columns._replace(started=_format_time(attempts[0].started))
    if attempts and not state.is_live:
        columns = columns._replace(ended=_format_time(attempts[-1].started + attempts[-1].seconds))
    return columns if task.plan.kind.runs_user_script else _add_resources(columns, task)


def _add_resources(columns: JobColumns, task: TaskRecords) -> JobColumns:
    """Add what the task asked for, or where it had a choice, what it last got."""
    asked = task.plan.allocation
    # Tasks that share a GPU each have their part of it, so that a sum counts the GPU once.
    gpus = asked.gpus if task.plan.tasks_per_gpu == 1 else asked.gpus / task.plan.tasks_per_gpu
    columns = columns._replace(
        ranks=asked.ranks, gpus=gpus, gpu_type=asked.gpu_type, partition=asked.partition, project=asked.account
    )
    granted = task.attempts[-1].started.granted if task.attempts else None
    if granted is None:
        return columns
    return columns._replace(partition=granted.partition, gpu_type=",".join(granted.gpu_types) or asked.gpu_type)


def _add_metrics(row: TaskRows, result: TaskResult) -> TaskRows:
    last = MetricsTable(rows=result.scores.rows).last
    metrics = []
    for name, value in last.values.items():
        reported = (one.values.get(name) for one in result.scores.rows)
        finite = [number for number in reported if number is not None]
        of_model = result.ranking_row.values.get(name)
        metrics.append(MetricColumns(name, value, min(finite, default=None), max(finite, default=None), of_model))
    return msgspec.structs.replace(row, metrics=metrics, epoch=_fit(last.epoch), step=_fit(last.step))


def _fit(number: int | None) -> int | None:
    """Return None for a number that SQLite cannot hold. A log may give any number as its step."""
    return number if number is not None and abs(number) < 2**63 else None


def _list_sources(result: TaskResult) -> list[Path]:
    """Return the files that a task's metrics come from. A purge, a user or a later job may change them."""
    paths = list(map(Path, result.logs))
    for attempt in result.history.attempts:
        names = files.names_in(attempt.folder.path)
        paths += [attempt.folder.path / name for name in names if name.startswith(("logged-", "seen-", "parsed-"))]
        if attempt.started.stdout:
            paths.append(Path(attempt.started.stdout))
    with suppress(FileNotFoundError):  # A task that still runs has pruned a file during the search.
        paths += result.pick.paths[:1] if result.pick else []
    return paths
