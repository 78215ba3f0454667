"""Carry out an update or a start: in the job that the deployment has, or in a new one with other resources."""

import os
from contextlib import suppress

from msgspec.structs import replace

from computeai_hpc.cluster.schedulers.slurm.commands import NoAnswer
from computeai_hpc.cluster.site.settings import home
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.planning import services
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.submission import control, naming, resume
from computeai_hpc.serving.deployments import commands, folders, privacy, service_jobs, team, triton_setup
from computeai_hpc.serving.deployments.options import ServeOptions
from computeai_hpc.serving.deployments.service_jobs import PlannedJob
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Deployment, Revision, ServiceJob
from computeai_hpc.storage.workspace.history import TaskRecords


def _get_settings(job: ServiceJob) -> Deployment:
    assert job.settings
    return job.settings


def get_job_choices(job: ServiceJob) -> object:
    """Return what a user has chosen for a job as a whole. Changing any of it takes a new job."""
    settings = _get_settings(job)
    return job.spec, job.replicas, settings.idle_seconds, settings.request_limit, settings.tls


class DeploymentChange:
    """One update or start of a deployment, beginning from the revision and the job that it has now."""

    def __init__(self, site: Site, folder: DeploymentFolder, meter: ProgressMeter) -> None:
        self._site = site
        self._folder = folder
        self._meter = meter
        self.current = service_jobs.find_current(site, folder, fresh=True)
        self.revision = folder.revision(self.current.number)
        self.job = self.complete_job(self.current.job)
        self.notes: list[str] = []

    def _read_history(self, job_id: str) -> TaskRecords | None:
        job = self._site.workspace.job(job_id)
        return next(JobRef(job).task_records()) if job.path.exists() else None

    def complete_job(self, job: ServiceJob) -> ServiceJob:
        """Return a job with its spec and settings. Version 1 of the workspace kept the spec only on scratch."""
        if job.spec is None and (history := self._read_history(job.id)):
            job = replace(job, spec=history.submission.spec, folder=history.job.folder)
        if job.spec is None:
            job = replace(job, spec=JobSpec(gpus=str(job.gpus) if job.gpus else None))
        if not os.path.isdir(job.folder):
            job = replace(job, folder=str(home(self._site.environ)))
        return replace(job, settings=job.settings or replace(self._folder.read(), secret=""))

    def make_job(self, resources: JobSpec, options: ServeOptions) -> ServiceJob:
        """Return the present job, changed by the resources and options that the user has given."""
        spec = overlay(self.job.spec or JobSpec(), replace(resources, name=None))
        if resources.gpus and not services.asks_for_gpus(spec):
            spec = replace(spec, mem_per_gpu=resources.mem_per_gpu)
        settings = _get_settings(self.job)
        if options.idle_timeout is not None:
            settings = replace(settings, idle_seconds=services.idle_seconds(options.idle_timeout))
        if options.max_request_size is not None:
            settings = replace(settings, request_limit=options.request_limit())
        if options.tls is not None:
            settings = privacy.with_tls(self._site, settings, options.tls)
        return replace(self.job, spec=spec, replicas=options.replicas or self.job.replicas, settings=settings)

    def _prepare_job(self, job: ServiceJob) -> ServiceJob:
        """Return a job with what it needs to start: Triton, and TLS unless the user has opted out."""
        settings = privacy.with_tls(self._site, _get_settings(job), None)
        folders.make_authority(self._folder, settings)
        if settings.engine:
            settings = replace(settings, engine=triton_setup.prepare(self._site, settings.engine, self._meter))
        return replace(job, settings=settings)

    def _can_keep_job(self, revision: Revision, job: ServiceJob) -> bool:
        on_host_network = bool(privacy.why_on_host_network(self._site, self._folder, revision.command))
        return get_job_choices(job) == get_job_choices(self.job) and on_host_network == self.job.on_host_network

    def _fit_to_present_job(self, revision: Revision) -> Revision:
        history = self._read_history(self.job.id)
        asked = history.plan.allocation if history else None
        job_site = self._site.on(history.plan.cluster) if history else self._site
        fitted = commands.fit_to_gpus(job_site, revision, self.job.gpus, self._meter, asked)
        return replace(fitted, job=self.job)

    def _add_revision(self, revision: Revision) -> int:
        """Store a revision under the next number, and return that number."""
        while True:
            number = self._folder.revision_numbers()[0] + 1
            with suppress(FileExistsError):  # Another update took the number.
                files.create(self._folder.revisions / f"{number}.json", revision)
                return number

    def update(self, revision: Revision, job: ServiceJob) -> None:
        """Have this revision served from now on. A deployment that has ended stays ended, until `start`."""
        settings = _get_settings(self.job)
        is_kept = self._can_keep_job(revision, job)
        if settings.in_foreground:
            if not is_kept:
                raise InputError(f"{settings.name} has no job", fix="those options on routes serve --foreground")
            self._add_revision(revision)
        elif is_kept:
            if settings.engine:
                triton_setup.prepare(self._site, settings.engine, self._meter)
            self._add_revision(self._fit_to_present_job(revision))
        else:
            self._move_to_new_job(revision, job, submits=not self.current.is_over)

    def start(self, revision: Revision, job: ServiceJob) -> None:
        """Submit what has ended: all of it, or those replicas that have failed."""
        if self.job.id not in self.current.statuses or not self._can_keep_job(revision, job):
            self._move_to_new_job(revision, job, submits=True)
            return
        revision = replace(self._fit_to_present_job(revision), job=self._prepare_job(self.job))
        self._clear_idle_state()
        is_newest = self.current.is_usable and self.current.number == self._folder.revision_numbers()[0]
        if revision != self.revision or not is_newest:
            self._add_revision(revision)  # Even one that has failed may load now, if its environment has been mended.
        address = JobRef(self._site.workspace.job(self.job.id))
        service = service_jobs.make_service(self._folder, self.job.id)
        resume.resume(self._site, address, JobSpec(), False, False, False, service)

    def _clear_idle_state(self) -> None:
        self._folder.verdicts.mkdir(parents=True, exist_ok=True)
        self._folder.idle.unlink(missing_ok=True)
        self._folder.restarted.touch()

    def _move_to_new_job(self, revision: Revision, job: ServiceJob, submits: bool) -> None:
        """Store a revision that belongs to a new job, and with `submits` also submit that job."""
        site = self._site
        folder = self._folder
        earlier = next(filter(None, map(self._read_history, self.current.statuses)), None)
        job = replace(job, id=naming.new_id(), takes_over=not self.current.is_over)
        settings = _get_settings(job)
        planned = PlannedJob(site, folder, settings.name, revision, job, earlier.job.environ if earlier else None)
        asked = planned.preview.plan.allocation
        self.notes = [*planned.notes, *planned.preview.plan.notes]
        site.create_workspace()
        job_site = site.on(planned.preview.plan.cluster)
        revision = commands.fit_to_gpus(job_site, revision, planned.job.gpus, self._meter, asked)
        shared = team.prepare_project_folder(site, asked.account, folder.id)
        job = replace(planned.job, settings=replace(settings, project=asked.account, project_folder=shared))
        number = self._add_revision(replace(revision, job=self._prepare_job(job)))
        if not submits:
            return
        self._clear_idle_state()
        try:
            planned.submit()
        except NoAnswer:  # The job may exist.
            raise
        except (ComputeAIError, OSError):
            (folder.revisions / f"{number}.json").unlink()
            raise
        self._cancel_idle_jobs()

    def _cancel_idle_jobs(self) -> None:
        """Cancel the earlier jobs that serve nobody. The others end by themselves, once the new one serves."""
        serving = {server.job or self._folder.id for server in self._folder.read_servers() if server.is_ready}
        for job_id, status in self.current.statuses.items():
            if not status.is_over and job_id not in serving:
                control.cancel(self._site, JobRef(self._site.workspace.job(job_id)))
                self._reject_revisions(job_id)

    def _reject_revisions(self, job_id: str) -> None:
        for number, job in self._folder.revision_jobs().items():
            if job.id == job_id:
                self._folder.record_verdict(number, "a later update took its place before it had served")
