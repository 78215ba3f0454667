"""Report all of a user's jobs, with the help of the index where the history is long."""

import msgspec

from computeai_hpc.cluster.queue_cache import Queue
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.jobs.status import reports, warnings
from computeai_hpc.jobs.status.reports import AttemptStatus, JobReading, JobStatus, TaskStatus
from computeai_hpc.storage.workspace.layout import JobFolder

# Fewer jobs than this are read in less time than it takes to import the index's library.
FEWEST_INDEXED_JOBS = 200
_BRIEF_FIELDS = (
    "name",
    "id",
    "state",
    "slurm_ids",
    "attempts_in_all",
    "seconds_in_all",
    "cause",
    "reason",
    "warnings",
    "idle_gpus",
    "query_error",
    "scheduler",
    "submitted",
    "resources",
    "counts",
)


class EncodedJobs(msgspec.Struct, frozen=True):
    """Reports that are ready to print. Decoding and encoding a long history would take longer than finding it."""

    reports: list[bytes]  # Each is the JSON of a JobStatus, and the newest comes first.
    query_error: str | None  # With an error, the unfinished jobs are reported as last known.


def report_all(site: Site, brief: bool) -> list[JobStatus]:
    """Report every job, newest first. A brief report may have only the fields that a table of jobs shows."""
    if _has_few_jobs(site):
        return reports.report_jobs(site, site.workspace.all_jobs(), brief)
    decoder = msgspec.json.Decoder(JobStatus)
    return list(map(decoder.decode, _collect_with_index(site, brief).reports))


def encode_all(site: Site) -> EncodedJobs:
    """Report every job in full, as JSON."""
    if not _has_few_jobs(site):
        return _collect_with_index(site, brief=False)
    jobs = reports.report_jobs(site, site.workspace.all_jobs())
    query_error = next((job.query_error for job in jobs if job.query_error), None)
    return EncodedJobs(list(map(msgspec.json.encode, jobs)), query_error)


def _has_few_jobs(site: Site) -> bool:
    return not files.has_more_names_than(site.workspace.jobs, FEWEST_INDEXED_JOBS - 1)


def _collect_with_index(site: Site, brief: bool) -> EncodedJobs:
    from computeai_hpc.storage.workspace.index import JobIndex, JobSummary, list_changeable_paths

    workspace = site.workspace
    queue = Queue(site)
    query_errors = []

    def summarise(job: JobFolder) -> JobSummary | None:
        reading = reports.read_listed_job(site, job, queue, brief)
        if reading is None:
            return None
        if reading.status.query_error:
            query_errors.append(reading.status.query_error)
        data = _encode(reading.status, brief)
        if not _is_final(reading):
            return JobSummary(data)
        return JobSummary(data, is_final=True, watched=list_changeable_paths(task for task, _ in reading.tasks))

    # The fields are part of the context, because an editable install changes under one version.
    fields = [kind.__struct_fields__ for kind in (JobStatus, TaskStatus, AttemptStatus)]
    context = f"{site.profile.purge_days} {fields} {_BRIEF_FIELDS}"
    index = JobIndex(workspace, site.environ, "brief_reports" if brief else "reports", context)
    unfinished = {job.id for job in workspace.unfinished_jobs()}
    awaiting_model = files.names_in(workspace.uncatalogued)
    summaries = index.collect(summarise, always_read=unfinished.union(awaiting_model))
    return EncodedJobs(summaries.newest_first, next(iter(query_errors), None))


def _encode(status: JobStatus, brief: bool) -> bytes:
    if brief:
        return msgspec.json.encode({field: getattr(status, field) for field in _BRIEF_FIELDS})
    return msgspec.json.encode(status)


def _is_final(reading: JobReading) -> bool:
    """Return whether the report follows from the job's own records alone, and these say that the job has ended."""
    if not reading.tasks or reading.status.query_error:
        return False
    for task, state in reading.tasks:
        if not state.settled or not task.recorded_ending or task.records.damaged:
            return False
        if reading.status.warnings and warnings.depend_on_other_files(task, state.cause):
            return False
    return True
