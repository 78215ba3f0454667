"""Plan --after. The job itself judges whether the others completed: see runtime/supervisor/prerequisites.py."""

from contextlib import suppress

from computeai_hpc.cluster.queue_cache import asked_now
from computeai_hpc.cluster.schedulers.slurm.states import JobState
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.status import job_refs, task_state
from computeai_hpc.runtime.supervisor import prerequisites
from computeai_hpc.storage.workspace.history import DamagedJobError, JobRecords
from computeai_hpc.storage.workspace.layout import JobFolder


def _name(site: Site, cluster_name: str | None) -> str:
    return site.on(cluster_name).cluster().name


def resolve(site: Site, references: list[str]) -> tuple[list[str], list[str]]:
    """The ids of the jobs and tasks, and the Slurm jobs to wait for."""
    found = [job_refs.find(site, reference) for reference in references]
    queue = asked_now(site, site.scheduler.name, site.cluster_name)
    slurm_ids: dict[str, None] = {}
    for address in found:
        for history in address.histories():
            now = task_state.read_task_state(history, queue)
            if now.state not in (JobState.PENDING, JobState.RUNNING, JobState.COMPLETED):
                title = f"{history.name} has ended as {now.state}, so a job after it would never start"
                raise InputError(title, fix=f"computeai resume {history.name} first")
            if now.state is not JobState.COMPLETED and _name(site, history.records.cluster) != site.cluster().name:
                title = f"{history.name} is on another cluster, for whose jobs Slurm cannot wait"
                raise InputError(title, fix=f"--clusters {_name(site, history.records.cluster)}")
            for slurm_id in history.slurm_ids_of(history.number)[-1:] if now.state is not JobState.COMPLETED else []:
                slurm_ids[slurm_id if address.task is not None else slurm_id.partition("_")[0]] = None
    return [address.id for address in found], list(slurm_ids)


def enrol(job: JobFolder, references: list[str]) -> None:
    """Tell the jobs that this one comes after, so that removing them does not bar it."""
    for reference in references:
        followers = job.workspace.job(reference.partition("/")[0]).followers
        followers.mkdir(exist_ok=True)
        (followers / job.id).touch()


def release_followers(job: JobFolder) -> None:
    """Before a job is removed, tell those that come after it what it has completed."""
    workspace = job.workspace
    for follower in {*files.names_in(job.followers), *(other.id for other in workspace.unfinished_jobs())} - {job.id}:
        with suppress(DamagedJobError):
            records = JobRecords(workspace.job(follower))
            references = {one for submission in records.submissions.values() for one in submission.plan.after}
            for reference in references:
                if reference.partition("/")[0] == job.id and not prerequisites.incomplete(workspace, [reference]):
                    records.folder.met.mkdir(exist_ok=True)
                    (records.folder.met / prerequisites.mark_of(reference)).touch()
