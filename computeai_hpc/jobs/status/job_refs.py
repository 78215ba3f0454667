"""From what a user types to a job, or to one task of a sweep."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import InputError, nearest
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder


class JobRef(NamedTuple):
    job: JobFolder
    task: int | None = None  # None for the whole job

    @property
    def id(self) -> str:
        return self.job.id if self.task is None else f"{self.job.id}/{self.task}"

    def histories(self, records: JobRecords | None = None) -> Iterator[TaskRecords]:
        records = records or JobRecords(self.job)
        return records.histories() if self.task is None else iter([TaskRecords(records, self.task)])

    def one(self) -> TaskRecords:
        """For what only makes sense of a single task."""
        records = JobRecords(self.job)
        if self.task is None and len(records.tasks) > 1:
            name = records.job.name
            raise InputError(f"{name} has {len(records.tasks):,} tasks", "Say which.", f"{name}/{records.tasks[0]}")
        return TaskRecords(records, records.tasks[0] if self.task is None else self.task)


def find(site: Site, reference: str) -> JobRef:
    """By name, id or Slurm id; NAME/3 for a task."""
    name, slash, task = reference.partition("/")
    address = _find_job(site, name, reference)
    if not slash:
        return address
    records = JobRecords(address.job)
    if not records.sweep or not task.isdecimal() or len(task) > 18 or int(task) not in records.tasks:
        detail = f"Its tasks are {records.tasks}." if records.sweep else "It is not a sweep."
        raise InputError(f'{records.job.name} has no task "{task}"', detail, f"computeai status {records.job.name}")
    return JobRef(address.job, int(task))


def _match(records: JobRecords, name: str) -> JobRef | None:
    if name == records.job.name or name in records.slurm_ids:
        return JobRef(records.folder)
    if name.partition("_")[0] in records.slurm_ids or not records.sweep:
        for history in (history for history in records.histories() if name in history.slurm_ids):
            return JobRef(records.folder, history.index if records.sweep else None)
    return None


def _by_records(site: Site, name: str) -> list[JobRef]:
    """Return the newest job of this name or Slurm id, and any unfinished one that has the id on another cluster."""
    found: dict[str | None, JobRef] = {}
    unfinished = {job.id for job in site.workspace.unfinished_jobs()}
    for job in site.workspace.all_jobs():
        if found and job.id not in unfinished:
            continue
        with suppress(DamagedJobError):
            records = JobRecords(job)
            if address := _match(records, name):
                found.setdefault(records.cluster, address)
    if site.cluster_name and site.cluster_name in found:
        return [found[site.cluster_name]]
    return list(found.values())


def _find_job(site: Site, name: str, typed: str) -> JobRef:
    workspace = site.workspace
    if job := workspace.named(name):
        return JobRef(job)
    if name[:1].isalnum() and name.isprintable() and len(name) < 99 and workspace.job(name).path.exists():
        return JobRef(workspace.job(name))
    names = files.names_in(workspace.names)
    # Reading every job is for a Slurm id, or for a job whose name a purge has taken.
    if name[:1].isdecimal() or len(names) < len(files.names_in(workspace.jobs)):
        found = _by_records(site, name)
        if len(found) > 1:
            jobs = " and ".join(JobRecords(address.job).job.name for address in found)
            raise InputError(
                f"jobs on several clusters have the Slurm id {name}", f"They are {jobs}.", "the job's name"
            )
        if found:
            return found[0]
    meant = nearest(name, names)
    raise InputError(f'there is no job "{typed}"', f"Looked in {workspace.root}.", meant or "computeai jobs")
