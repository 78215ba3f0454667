"""Find the job, or the task of a sweep, that a user means."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder

_LONGEST_ID = 98
_MOST_TASK_DIGITS = 18


class JobRef(NamedTuple):
    """A whole job, or one task of a sweep."""

    job: JobFolder
    task: int | None = None  # It is None for the whole job.

    @property
    def id(self) -> str:
        return self.job.id if self.task is None else f"{self.job.id}/{self.task}"

    def task_records(self, records: JobRecords | None = None) -> Iterator[TaskRecords]:
        """Return the records of each task that is referred to."""
        records = records or JobRecords(self.job)
        if self.task is None:
            return records.task_records()
        return iter([TaskRecords(records, self.task)])

    def single_task(self) -> TaskRecords:
        """Return the records of the single task that is referred to. Raises InputError for a whole sweep."""
        records = JobRecords(self.job)
        if self.task is not None:
            return TaskRecords(records, self.task)
        if len(records.tasks) > 1:
            name = records.job.name
            raise InputError(
                f"{name} has {len(records.tasks):,} tasks", "Say which task you mean.", f"{name}/{records.tasks[0]}"
            )
        return TaskRecords(records, records.tasks[0])


def find(site: Site, reference: str) -> JobRef:
    """Find a job by its name, its id or its Slurm id, and a task of a sweep as JOB/3."""
    name, slash, task = reference.partition("/")
    ref = _find_job(site, name, reference)
    if not slash:
        return ref
    records = JobRecords(ref.job)
    is_number = task.isdecimal() and len(task) <= _MOST_TASK_DIGITS
    if records.sweep and is_number and int(task) in records.tasks:
        return JobRef(ref.job, int(task))
    detail = f"Its tasks are {records.tasks}." if records.sweep else "It is not a sweep."
    raise InputError(f'{records.job.name} has no task "{task}"', detail, f"computeai status {records.job.name}")


def _find_job(site: Site, name: str, typed: str) -> JobRef:
    workspace = site.workspace
    if job := workspace.named(name):
        return JobRef(job)
    if _may_be_id(name) and workspace.job(name).path.exists():
        return JobRef(workspace.job(name))
    names = files.names_in(workspace.names)
    # Reading every job is slow, so it is done only for a Slurm id, or where a purge has taken the names of some jobs.
    if name[:1].isdecimal() or len(names) < len(files.names_in(workspace.jobs)):
        matches = _search_records(site, name)
        if len(matches) > 1:
            jobs = " and ".join(JobRecords(ref.job).job.name for ref in matches)
            title = f"jobs on several clusters have the Slurm id {name}"
            raise InputError(title, f"They are {jobs}.", "the job's name")
        if matches:
            return matches[0]
    fix = nearest(name, names) or "computeai jobs"
    raise InputError(f'there is no job "{typed}"', f"Looked in {workspace.root}.", fix)


def _may_be_id(name: str) -> bool:
    return name[:1].isalnum() and name.isprintable() and len(name) <= _LONGEST_ID


def _search_records(site: Site, name: str) -> list[JobRef]:
    """Return the newest job of this name or Slurm id, and any unfinished job that has the id on another cluster."""
    by_cluster: dict[str | None, JobRef] = {}
    unfinished = {job.id for job in site.workspace.unfinished_jobs()}
    for job in site.workspace.all_jobs():
        if by_cluster and job.id not in unfinished:
            continue
        with suppress(DamagedJobError):
            records = JobRecords(job)
            if ref := _match_records(records, name):
                by_cluster.setdefault(records.cluster, ref)
    if site.cluster_name and site.cluster_name in by_cluster:
        return [by_cluster[site.cluster_name]]
    return list(by_cluster.values())


def _match_records(records: JobRecords, name: str) -> JobRef | None:
    """Return the job, or its task, if it has this name or Slurm id."""
    if name == records.job.name or name in records.slurm_ids:
        return JobRef(records.folder)
    array_id = name.partition("_")[0]
    if records.sweep and array_id not in records.slurm_ids:
        return None
    for task in records.task_records():
        if name in task.slurm_ids:
            return JobRef(records.folder, task.index if records.sweep else None)
    return None
