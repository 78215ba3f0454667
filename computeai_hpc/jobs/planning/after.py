"""Plan --after. The job itself judges whether the others completed: see runtime/supervisor/prerequisites.py."""

from computeai_hpc.cluster.queue_cache import snapshot_queue
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.status import job_refs, task_state
from computeai_hpc.runtime.supervisor import prerequisites
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder


def resolve(site: Site, references: list[str]) -> tuple[list[str], list[str]]:
    """Return the ids of the jobs and tasks that --after names, and the Slurm jobs to wait for."""
    found = [job_refs.find(site, reference) for reference in references]
    queue = snapshot_queue(site, site.scheduler.name, site.cluster_name)
    slurm_ids = []
    for job_ref in found:
        states = [(task, task_state.read_task_state(task, queue).state) for task in job_ref.task_records()]
        are_all_stopped = all(state is JobState.STOPPED for _, state in states)
        for task, state in states:
            if state is JobState.COMPLETED or (state is JobState.STOPPED and not are_all_stopped):
                continue
            _check_can_wait_for(site, task, state)
            newest = task.list_slurm_ids(task.number)[-1:]
            if job_ref.task is None:  # For a whole job, the id of an array stands for all of its elements.
                newest = [slurm_id.partition("_")[0] for slurm_id in newest]
            slurm_ids += newest
    return [job_ref.id for job_ref in found], list(dict.fromkeys(slurm_ids))


def _check_can_wait_for(site: Site, task: TaskRecords, state: JobState) -> None:
    if state not in (JobState.PENDING, JobState.RUNNING):
        title = f"{task.name} has ended as {state}, so a job after it would never start"
        raise InputError(title, fix=f"computeai resume {task.name} first")
    cluster_name = site.on(task.records.cluster).cluster().name
    if cluster_name != site.cluster().name:
        title = f"{task.name} is on another cluster, for whose jobs Slurm cannot wait"
        raise InputError(title, fix=f"--clusters {cluster_name}")


def _get_job_id(reference: str) -> str:
    """Return the job's part of ID/TASK."""
    return reference.partition("/")[0]


def enrol(job: JobFolder, references: list[str]) -> None:
    """Record this job as a follower of the jobs that it comes after, so that removing those does not block it."""
    for reference in references:
        followers = job.workspace.job(_get_job_id(reference)).followers
        followers.mkdir(exist_ok=True)
        (followers / job.id).touch()


def release_followers(job: JobFolder) -> None:
    """Record in each job that comes after this one what this one has completed, before this one is removed."""
    unfinished = [other.id for other in job.workspace.unfinished_jobs()]
    for follower_id in {*files.names_in(job.followers), *unfinished} - {job.id}:
        with log.on_error(f"the job {follower_id} may come after {job.id}, but cannot be read", DamagedJobError):
            _release(JobRecords(job.workspace.job(follower_id)), job)


def _release(follower: JobRecords, job: JobFolder) -> None:
    references = {reference for submission in follower.submissions.values() for reference in submission.plan.after}
    for reference in references:
        if _get_job_id(reference) == job.id and not prerequisites.incomplete(job.workspace, [reference]):
            follower.folder.met.mkdir(exist_ok=True)
            (follower.folder.met / prerequisites.name_mark(reference)).touch()
