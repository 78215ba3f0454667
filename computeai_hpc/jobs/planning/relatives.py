"""Find the jobs that are linked to a job by any chain of reruns and forks."""

from collections import defaultdict

from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.workspace.history import JobRecords

_MOST_JOBS = 500  # The index is not opened for a submit, so only so many of the newest jobs are searched.


def _list_links(job: JobRecords) -> set[str]:
    """Return the job's name, and those of the jobs that it comes from, which may have been removed."""
    ancestry = job.first_plan.ancestry
    names = [job.job.name, ancestry.first_name, ancestry.rerun_of, ancestry.fork.job if ancestry.fork else None]
    return {name.partition("/")[0] for name in names if name}


def find(job: JobRecords) -> list[JobRecords]:
    """Return the job and its relatives. Those that it comes from are found at any age."""
    workspace = job.folder.workspace
    folders = {folder.id: folder for folder in workspace.recent_jobs(_MOST_JOBS)}
    folders |= {folder.id: folder for folder in map(workspace.named, _list_links(job)) if folder}
    by_link = defaultdict(list)
    for folder in folders.values():
        with log.on_error(f"cannot tell whether {folder.id} is related to {job.job.name}", OSError, ComputeAIError):
            other = JobRecords(folder)
            for name in _list_links(other):
                by_link[name].append(other)
    found = {job.folder.id: job}
    open_links = _list_links(job)
    while open_links:
        for other in by_link.pop(open_links.pop(), []):
            found.setdefault(other.folder.id, other)
            open_links |= _list_links(other)
    return list(found.values())
