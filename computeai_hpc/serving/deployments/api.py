"""What a client can do with deployments."""

from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.jobs.submission import control, remove
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.registry import resolve_model
from computeai_hpc.registry.models import CallingOptions
from computeai_hpc.serving.deployments import folders, launch, members, service_jobs, status, team, updates
from computeai_hpc.serving.deployments.changes import DeploymentChange, get_job_choices
from computeai_hpc.serving.deployments.launch import Launched
from computeai_hpc.serving.deployments.options import ServeOptions
from computeai_hpc.serving.deployments.status import DeploymentStatus
from computeai_hpc.serving.gateway.kinds import get_kind
from computeai_hpc.spec.job import JobSpec, given_fields
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Deployment, Directory, Revision
from computeai_hpc.storage.versions.records import ModelUsage


def _get_visible_settings(folder: DeploymentFolder, change: DeploymentChange, revision: Revision) -> object:
    """Return what tells two revisions apart for a user: the model, its options and its resources."""
    job = change.complete_job(folder.get_job(revision))
    return replace(revision, job=None, registered=None, loader_folder=None), get_job_choices(job)


def _note_dropped_loader(before: Revision, after: Revision) -> list[str]:
    loader = before.usage.loader
    if not loader or after.usage.loader:
        return []
    inputs = ", ".join(map(str, after.usage.inputs))
    return [
        f"{after.model} needs no loader, and takes {inputs}. To go on with {loader}, give --loader and its tensors."
    ]


def _is_router_with_job(deployment: Deployment) -> bool:
    return get_kind(deployment.kind).follows_routes and not deployment.in_foreground


class Deployments:
    """Starts, reports on, changes and removes the user's deployments."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def _find(self, name: str) -> DeploymentFolder:
        return folders.find(self._site.workspace, name)

    def _find_to_change(self, name: str) -> DeploymentFolder:
        """Find a deployment, and end its jobs if it has failed.

        It is FAILED as soon as its model is rejected, while its job is still ending and other replicas may still wait.
        """
        folder = self._find(name)
        if status.report_deployment(self._site, folder).state == "FAILED":
            for job_id, job in service_jobs.find_current(self._site, folder).statuses.items():
                if not job.is_over:
                    control.cancel(self._site, JobRef(self._site.workspace.job(job_id)))
        return folder

    @remote(once=True, uploads={"source": "model_or_project"})
    def serve(
        self,
        source: str | None,
        spec: JobSpec,
        options: ServeOptions,
        calling: CallingOptions,
        job_id: str,
        dry_run: bool = False,
        watcher: Watcher | None = None,
    ) -> Launched:
        """Make a deployment, and submit its job.

        `source` is a model, a job, or the full path of a model's file or of a Triton repository. With `options.health`
        there is no source, and `options.arguments` is the command.
        """
        return launch.launch(self._site, source, spec, options, calling, job_id, dry_run, watcher)

    @remote(once=True, uploads={"folder": "nothing"})
    def route(self, spec: JobSpec, options: ServeOptions, folder: str, job_id: str) -> Launched:
        """Submit a router. A router that has ended under the same name comes back, with its keys."""
        before = folders.named(self._site.workspace, spec.name or "")
        if before and before.spec.exists() and _is_router_with_job(before.read()):
            now = self.start(spec.name or "", spec, options)
            address = service_jobs.list_jobs(before)[0]
            plan = next(address.task_records()).plan
            submitted = Submitted(name=now.job, id=address.id, slurm_ids=now.slurm_ids[-1:], plan=plan, script=None)
            return Launched(name=now.name, model=now.model, submitted=submitted, notes=[])
        return launch.launch(self._site, None, spec, options, CallingOptions(folder=folder), job_id, False, None)

    @remote()
    def route_here(
        self, spec: JobSpec, options: ServeOptions, deployment_id: str, everywhere: bool = False
    ) -> list[str]:
        """Make a router that has no job, and return the arguments for `gateway.main.serve_in_foreground`."""
        folder = launch.prepare_foreground_router(self._site, spec, options, deployment_id, everywhere)
        return service_jobs.make_service(folder, folder.id).words[1:]

    @remote()
    def names(self) -> list[str]:
        return folders.names(self._site.workspace)

    @remote()
    def all(self) -> list[DeploymentStatus]:
        found = (folders.named(self._site.workspace, name) for name in self.names())
        return [status.report_deployment(self._site, folder) for folder in found if folder and folder.spec.exists()]

    @remote()
    def list_for_project(self, project: str) -> list[team.TeamDeployment]:
        """Return the deployments of all members of a project."""
        return team.list_for_project(self._site, project)

    @remote()
    def find_shared(self, typed: str) -> members.SharedDeployment | None:
        """Return the project's deployment that [PROJECT:]NAME[@OWNER] names. The user's own name comes first."""
        return members.find(self._site, typed)

    @remote()
    def is_own(self, shared: members.SharedDeployment) -> bool:
        return members.is_own(self._site, shared)

    @remote()
    def shared_directory(self, shared: members.SharedDeployment) -> Directory:
        """Return what a member needs in order to reach a project's deployment. This asks Slurm nothing."""
        return members.read_directory(self._site, shared)

    @remote()
    def status(self, name: str) -> DeploymentStatus:
        return status.report_deployment(self._site, self._find(name))

    @remote()
    def directory(self, name: str) -> Directory:
        """Return what a caller needs in order to reach a deployment. This asks Slurm nothing."""
        folder = self._find(name)
        directory = folder.directory()
        if directory.servers or self._runs_in_foreground(folder):
            return directory
        histories = (history for address in service_jobs.list_jobs(folder) for history in address.task_records())
        return replace(directory, is_over=all(history.ending or history.cancelled for history in histories))

    @staticmethod
    def _runs_in_foreground(folder: DeploymentFolder) -> bool:
        return folder.read().in_foreground and any(server.is_alive for server in folder.read_servers())

    def _report_change(self, folder: DeploymentFolder, change: DeploymentChange) -> DeploymentStatus:
        return replace(status.report_deployment(self._site, folder), notes=change.notes)

    @remote(once=True, uploads={"calling": "loader", "source": "model"})
    def update(
        self,
        name: str,
        source: str | None,
        options: ServeOptions,
        calling: CallingOptions,
        python: str | None = None,
        watcher: Watcher | None = None,
        resources: JobSpec | None = None,
    ) -> DeploymentStatus:
        """Change a deployment's model, options or resources, without a gap in service.

        With no source or options, it goes to the latest version of its model. With options alone, the version stays.
        """
        folder = self._find_to_change(name)
        options.check()
        resources = resources or JobSpec()
        change = DeploymentChange(self._site, folder, ProgressMeter(watcher))
        now = change.revision
        is_adjusted = (
            options != ServeOptions() or python or given_fields(resources) or calling.over(ModelUsage()) != ModelUsage()
        )
        typed = source
        if not source and not is_adjusted and now.format not in ("repository", "command", "routes"):
            source = now.model.partition("@")[0]
        revision = updates.make_next_revision(
            self._site, folder.get_settings(change.job), now, source, options, calling, python, watcher
        )
        change.update(revision, change.make_job(resources, options))
        if typed and revision.format != "repository":
            change.notes += resolve_model.explain(self._site, typed, revision.model)
        change.notes += _note_dropped_loader(now, revision)
        return self._report_change(folder, change)

    @remote(once=True)
    def roll_back(self, name: str, watcher: Watcher | None = None) -> DeploymentStatus:
        """Go back to the model, options and resources that the deployment had before."""
        folder = self._find_to_change(name)
        change = DeploymentChange(self._site, folder, ProgressMeter(watcher))
        present = _get_visible_settings(folder, change, change.revision)
        earlier = (folder.revision(number) for number in folder.usable_revisions() if number < change.current.number)
        different = (revision for revision in earlier if _get_visible_settings(folder, change, revision) != present)
        before = next(different, None)
        fix = f"computeai deployments update {name} MODEL@VERSION"
        if before is None:
            raise InputError(f"{name} has served nothing else", fix=fix)
        if before.registered is not None:  # Triton serves it from the registry.
            resolve_model.resolve(self._site, before.model, None, False, watcher)
        if not before.command and not Path(before.path).exists():
            raise InputError(f"{before.model} has been removed", fix=fix)
        change.update(before, change.complete_job(folder.get_job(before)))
        return self._report_change(folder, change)

    @remote()
    def stop(self, name: str) -> DeploymentStatus:
        """Cancel a deployment's jobs. Its keys and settings stay, for `start`."""
        folder = self._find(name)
        if self._runs_in_foreground(folder):
            raise InputError(f"{name} runs in a terminal of yours", fix="Ctrl-C there")
        for address in service_jobs.list_jobs(folder):
            control.cancel(self._site, address)
        return status.report_deployment(self._site, folder)

    @remote(once=True, uploads={"calling": "loader"})
    def start(
        self,
        name: str,
        resources: JobSpec,
        options: ServeOptions | None = None,
        calling: CallingOptions | None = None,
        python: str | None = None,
        watcher: Watcher | None = None,
    ) -> DeploymentStatus:
        """Start a deployment that has ended, with its keys, and with its total time counted afresh."""
        folder = self._find_to_change(name)
        deployment = folder.read()
        options = options or ServeOptions()
        calling = calling or CallingOptions()
        options.check()
        if deployment.in_foreground:
            raise InputError(f"{name} has no job", fix=f"computeai routes serve --foreground --name {name}")
        change = DeploymentChange(self._site, folder, ProgressMeter(watcher))
        now = status.report_deployment(self._site, folder)
        if not now.is_over and not now.failed_replicas:
            raise InputError(f"{name} is already {now.state}", fix=f"computeai deployments update {name}")
        if change.revision.format in ("repository", "command") and not Path(change.revision.path).exists():
            raise InputError(f"{change.revision.path} has been removed", fix="put it back")
        if now.state == "FAILED":
            calling = updates.reread_loader(self._site, change.revision, calling)
        revision = updates.make_next_revision(
            self._site, deployment, change.revision, None, options, calling, python, watcher
        )
        change.start(revision, change.make_job(resources, options))
        return self._report_change(folder, change)

    @remote(once=True)
    def remove(self, name: str) -> DeploymentStatus:
        """Delete a deployment that has ended, with its keys and its jobs."""
        folder = self._find_to_change(name)
        now = status.report_deployment(self._site, folder, fresh=True)
        if not now.is_over:
            raise InputError(f"{name} is still {now.state}", fix=f"computeai deployments stop {name}")
        for address in service_jobs.list_jobs(folder):
            remove.remove(self._site, address, dry_run=False)
        folders.discard(folder, name)
        return now
