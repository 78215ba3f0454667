"""Carry out an update or a start: in the job that the deployment has, or in a new one with other resources."""

import os
from contextlib import suppress

from msgspec.structs import replace

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.gateway.records import Deployment, DeploymentFolder, Revision, ServiceJob
from computeai_hpc.jobs import control, naming, resume, services
from computeai_hpc.jobs.addresses import Address
from computeai_hpc.schedulers.slurm.commands import NoAnswer
from computeai_hpc.serving import commands, engine, folders, privacy, service_jobs
from computeai_hpc.serving.options import Serving
from computeai_hpc.serving.service_jobs import PlannedJob
from computeai_hpc.sites.settings import home
from computeai_hpc.sites.site import Site
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.store.progress import Meter
from computeai_hpc.workspace import files
from computeai_hpc.workspace.history import History


class Change:
    def __init__(self, site: Site, folder: DeploymentFolder, meter: Meter) -> None:
        self._site = site
        self._folder = folder
        self._meter = meter
        self._deployment = folder.read()
        self.now = service_jobs.current(site, folder, fresh=True)
        self.revision = folder.revision(self.now.number)
        self.job = self.whole(self.now.job)
        self.notes: list[str] = []

    def _history(self, job_id: str) -> History | None:
        job = self._site.workspace.job(job_id)
        return next(Address(job).histories()) if job.path.exists() else None

    def whole(self, job: ServiceJob) -> ServiceJob:
        """Return it with its options, which version 1 of the workspace kept only with the job on scratch."""
        if job.spec is None and (history := self._history(job.id)):
            job = replace(job, spec=history.submission.spec, folder=history.job.folder)
        if job.spec is None:
            job = replace(job, spec=JobSpec(gpus=str(job.gpus) if job.gpus else None))
        if not os.path.isdir(job.folder):
            job = replace(job, folder=str(home(self._site.environ)))
        return job

    def job_with(self, resources: JobSpec, options: Serving) -> ServiceJob:
        spec = overlay(self.job.spec or JobSpec(), replace(resources, name=None))
        return replace(self.job, spec=spec, replicas=options.replicas or self.job.replicas)

    def _settings(self, options: Serving) -> Deployment:
        deployment = self._deployment
        if options.idle_timeout is not None:
            deployment = replace(deployment, idle_seconds=services.idle_seconds(options.idle_timeout))
        if options.max_request_size is not None:
            deployment = replace(deployment, request_limit=options.request_limit())
        if options.tls is not None:
            deployment = privacy.with_tls(self._site, deployment, options.tls)
        return deployment

    def _prepared(self, deployment: Deployment) -> Deployment:
        deployment = privacy.with_tls(self._site, deployment, None)
        if deployment.engine is None:
            return deployment
        return replace(deployment, engine=engine.prepare(self._site, deployment.engine, self._meter))

    def _can_keep_job(self, revision: Revision, job: ServiceJob) -> bool:
        on_host_network = bool(privacy.why_on_host_network(self._site, self._folder, revision.command))
        is_same = (job.spec, job.replicas) == (self.job.spec, self.job.replicas)
        return is_same and on_host_network == self.job.on_host_network

    def _in_same_job(self, revision: Revision) -> Revision:
        history = self._history(self.job.id)
        asked = history.plan.allocation if history else None
        fitted = commands.fitted(self._site, revision, self.job.gpus, self._meter, asked)
        return replace(fitted, job=self.job)

    def _add(self, revision: Revision) -> int:
        while True:
            number = self._folder.revision_numbers()[0] + 1
            with suppress(FileExistsError):  # Another update took the number.
                files.create(self._folder.revisions / f"{number}.json", revision)
                return number

    def update(self, revision: Revision, job: ServiceJob, options: Serving) -> None:
        """Have this served from now on. A deployment that has ended stays so, until `start`."""
        settings = self._settings(options)
        is_kept = self._can_keep_job(revision, job) and settings == self._deployment
        if self._deployment.in_foreground:
            if not is_kept:
                raise InputError(f"{settings.name} has no job", fix="those options on routes serve --foreground")
            self._add(revision)
        elif is_kept:
            if self._deployment.engine:
                engine.prepare(self._site, self._deployment.engine, self._meter)
            self._add(self._in_same_job(revision))
        else:
            self._in_new_job(revision, job, settings, submits=not self.now.is_over)

    def start(self, revision: Revision, job: ServiceJob, options: Serving) -> None:
        """Submit what has ended: all of it, or those replicas that have failed."""
        settings = self._settings(options)
        has_records = self.job.id in self.now.statuses
        needs_restart = settings != self._deployment and not self.now.is_over
        if not has_records or needs_restart or not self._can_keep_job(revision, job):
            self._in_new_job(revision, job, settings, submits=True)
            return
        revision = self._in_same_job(revision)
        folders.store(self._folder, self._prepared(settings))
        self._wake()
        if revision != self.revision or self.now.number not in self._folder.usable_revisions():
            self._add(revision)  # Even the same one may load now, if its environment has been mended.
        address = Address(self._site.workspace.job(self.job.id))
        service = service_jobs.service(self._folder, self.job.id)
        resume.resume(self._site, address, JobSpec(), False, False, False, service)

    def _wake(self) -> None:
        self._folder.verdicts.mkdir(parents=True, exist_ok=True)
        self._folder.idle.unlink(missing_ok=True)
        self._folder.restarted.touch()

    def _in_new_job(self, revision: Revision, job: ServiceJob, settings: Deployment, submits: bool) -> None:
        site, folder = self._site, self._folder
        earlier = next(filter(None, map(self._history, self.now.statuses)), None)
        job = replace(job, id=naming.new_id())
        planned = PlannedJob(site, folder, settings.name, revision, job, earlier.job.environ if earlier else None)
        asked = planned.tried.plan.allocation
        self.notes = [*planned.notes, *planned.tried.plan.notes]
        site.settle()
        revision = replace(commands.fitted(site, revision, planned.job.gpus, self._meter, asked), job=planned.job)
        folders.store(folder, self._prepared(settings))
        number = self._add(revision)
        if not submits:
            return
        self._wake()
        try:
            planned.submit()
        except NoAnswer:  # The job may exist.
            raise
        except (ComputeAIError, OSError):
            (folder.revisions / f"{number}.json").unlink()
            folders.store(folder, self._deployment)
            raise
        self._cancel_idle_jobs()

    def _cancel_idle_jobs(self) -> None:
        """Cancel the earlier jobs that serve nobody. The others end by themselves, once the new one serves."""
        serving = {server.job or self._folder.id for server in self._folder.read_servers() if server.is_ready}
        for job_id, status in self.now.statuses.items():
            if not status.is_over and job_id not in serving:
                control.cancel(self._site, Address(self._site.workspace.job(job_id)))
