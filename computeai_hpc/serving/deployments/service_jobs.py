"""A deployment's jobs: which of them counts, and how the next one is planned."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.units import format_duration, parse_duration
from computeai_hpc.jobs.planning import plan, services
from computeai_hpc.jobs.status import reports as job_status
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.status.reports import JobStatus
from computeai_hpc.jobs.submission import naming, submit
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.serving.deployments import privacy
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.storage.deployments.folder import GATEWAY, DeploymentFolder
from computeai_hpc.storage.deployments.records import Revision, ServiceJob


def make_service(folder: DeploymentFolder, job_id: str) -> plan.Service:
    """Return the program that a job of this deployment runs, which is the gateway."""
    words = [GATEWAY, str(folder.workspace.root), str(folder.workspace.durable), folder.id]
    if job_id != folder.id:
        words.append(job_id)
    return plan.Service(words, folder.state)


def list_jobs(folder: DeploymentFolder) -> list[JobRef]:
    """Return those of a deployment's jobs that still have records, newest first."""
    ids = dict.fromkeys(job.id for job in folder.revision_jobs().values())
    return [JobRef(job) for job in map(folder.workspace.job, ids) if job.path.exists()]


class CurrentJob(NamedTuple):
    """The revision and the job that stand for a deployment now."""

    number: int  # This revision serves, or will.
    is_usable: bool  # Else it has failed, and nothing stands in for it.
    job: ServiceJob
    statuses: dict[str, JobStatus]  # These are of all its jobs that have records, by id and newest first.

    @property
    def status(self) -> JobStatus | None:
        """Return the job's status. If the job has yet to be submitted, return that of the job before it."""
        return self.statuses.get(self.job.id) or next(iter(self.statuses.values()), None)

    @property
    def is_over(self) -> bool:
        return all(status.is_over for status in self.statuses.values())


def _list_candidates(folder: DeploymentFolder, jobs: dict[int, ServiceJob]) -> list[int]:
    """Return the revisions that may serve, newest first, which is also the order of `jobs`.

    A job that does not take over from another is a fresh start. Revisions from before the last one never serve again.
    """
    fresh_start = next((job.id for job in jobs.values() if not job.takes_over), folder.id)
    first = min((number for number, job in jobs.items() if job.id == fresh_start), default=0)
    return [number for number in folder.usable_revisions() if number >= first and number in jobs]


def find_current(site: Site, folder: DeploymentFolder, fresh: bool = False) -> CurrentJob:
    """Return the revision that serves, or will, with its job. With `fresh`, no cached answer of Slurm's is used."""
    statuses = {address.id: job_status.report_job(site, address, fresh) for address in list_jobs(folder)}
    jobs = folder.revision_jobs()
    candidates = _list_candidates(folder, jobs)
    live = {job_id for job_id, status in statuses.items() if not status.is_over}
    # If a new job has ended while the one before it still runs, that one stays.
    running = [number for number in candidates if jobs[number].id in live]
    number = (running or candidates or list(jobs))[0]
    return CurrentJob(number, bool(candidates), jobs[number], statuses)


class PlannedJob:
    """A job that has been checked against the site, and has not been submitted."""

    def __init__(
        self,
        site: Site,
        folder: DeploymentFolder,
        name: str,
        revision: Revision,
        job: ServiceJob,
        kept_environ: Mapping[str, str] | None = None,
    ) -> None:
        self._site = site
        self._service = make_service(folder, job.id)
        self._kept_environ = kept_environ
        self.notes: list[str] = []
        self.job = job
        self.spec = _make_job_spec(site, self._service, job, name)
        if reason := privacy.why_on_host_network(site, folder, revision.command):
            self.spec = privacy.ask_for_whole_node(site, self.spec, reason)
            if site.scheduler.has_queue:
                self.notes.append(f"It takes a whole node, and is charged for one, since {reason}.")
        self.preview = self.submit(dry_run=True)
        asked = self.preview.plan.allocation
        self.job = replace(job, gpus=asked.gpus or int(asked.has_gpu), on_host_network=bool(reason))

    def submit(self, dry_run: bool = False) -> Submitted:
        where = Path(self.job.folder)
        return submit.submit(self._site, self.spec, where, self.job.id, dry_run, self._service, self._kept_environ)


def _make_job_spec(site: Site, service: plan.Service, job: ServiceJob, name: str) -> JobSpec:
    usual_total = parse_duration(site.profile.service_total_time, "service_total_time")
    on_recovery = {"total_time": format_duration(site.settings.policy.within("total_time", usual_total)), "retries": 3}
    job_name = naming.find_free_name(f"serve-{name}", site.workspace)
    spec = services.make_job_spec(site, service, job.spec or JobSpec(), Path(job.folder), job_name, on_recovery)
    if job.replicas == 1:
        return replace(spec, array=None, max_parallel=None)
    max_parallel = None if site.scheduler.has_queue else job.replicas
    return replace(spec, array=f"0-{job.replicas - 1}", max_parallel=max_parallel)
