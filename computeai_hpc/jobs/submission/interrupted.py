"""Deal with what an interrupted submit has left behind. A submit imports this only when it meets such a job."""

from contextlib import suppress

from computeai_hpc.cluster.queue_cache import snapshot_queue
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.jobs.planning.plan import Service
from computeai_hpc.jobs.status import job_state, reports
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.submission import job_files, resume
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.jobs.submission.job_files import NameInUseError
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords
from computeai_hpc.storage.workspace.layout import JobFolder


def repeat_submit(site: Site, job: JobFolder, service: Service | None) -> Submitted:
    """Report the job that an earlier submit has made, and send it to the scheduler if it never got there."""
    ref = JobRef(job)
    records = JobRecords(job)
    plan = records.submissions[1].plan
    if not records.slurm_ids and job_state.was_never_submitted(ref, snapshot_queue(site, plan.scheduler, plan.cluster)):
        # It goes as a new request, so that a first sbatch that gets through after all starts nothing.
        return resume.resume(site, ref, JobSpec(), fresh_code=False, only_failed=False, dry_run=False, service=service)
    found = reports.report_job(site, ref, fresh=True)
    script = files.read_text(job.request(1, "sbatch")) or None
    return Submitted(name=found.name, id=job.id, state=found.state, slurm_ids=found.slurm_ids, plan=plan, script=script)


def reclaim_name(site: Site, holder: JobFolder, name: str, dry_run: bool) -> None:
    """Take a name from a job that is gone, or that never reached the scheduler. Else raise NameInUseError."""
    if holder.path.exists() and not _discard_if_unsubmitted(site, holder, dry_run):
        raise NameInUseError(name)
    if not dry_run:
        job_files.release_name(holder, name)


def _discard_if_unsubmitted(site: Site, job: JobFolder, dry_run: bool) -> bool:
    """Delete a job that never reached the scheduler, and return whether it was such a job."""
    try:
        records = JobRecords(job)
    except DamagedJobError:
        return False
    if records.begun or len(records.requests) > 1 or records.slurm_ids or records.receipt(1).processes:
        return False
    queue = snapshot_queue(site, records.submissions[1].plan.scheduler, records.cluster)
    if not job_state.was_never_submitted(JobRef(job), queue):
        return False
    if not dry_run:
        # Should its sbatch get through after all, the job finds no folder and never starts.
        with suppress(FileNotFoundError):
            job_files.discard_job(job, records.job.name)
    return True
