"""What a client can do with deployments."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.errors import InputError
from computeai_hpc.gateway.records import DeploymentFolder, Directory, Revision
from computeai_hpc.jobs import control, program, remove, resume
from computeai_hpc.jobs.addresses import Address
from computeai_hpc.jobs.submit import Submitted
from computeai_hpc.library.models import Calling
from computeai_hpc.serving import commands, folders, launch, revisions, status, team
from computeai_hpc.serving.launch import Launched
from computeai_hpc.serving.options import Serving
from computeai_hpc.serving.status import DeploymentStatus
from computeai_hpc.sites.site import Site
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.store.progress import Meter, Watcher
from computeai_hpc.store.records import Usage
from computeai_hpc.workspace import files


class Deployments:
    def __init__(self, site: Site) -> None:
        self._site = site

    def _find(self, name: str) -> DeploymentFolder:
        return folders.find(self._site.workspace, name)

    def _job(self, folder: DeploymentFolder) -> Address:
        return Address(self._site.workspace.job(folder.id))

    def serve(
        self,
        source: str | None,
        spec: JobSpec,
        options: Serving,
        calling: Calling,
        job_id: str,
        dry_run: bool = False,
        watcher: Watcher | None = None,
    ) -> Launched:
        """`source` is a model, a job, or the full path of a model's file or of a Triton repository.

        With `options.health` there is none, and `options.arguments` is the command.
        """
        return launch.launch(self._site, source, spec, options, calling, job_id, dry_run, watcher)

    def route(self, spec: JobSpec, options: Serving, folder: str, job_id: str) -> Launched:
        """A router that has ended under the name comes back, with its keys."""
        before = folders.named(self._site.workspace, spec.name or "")
        if (
            before
            and before.spec.exists()
            and before.read().kind == "router"
            and (job := self._job(before)).job.path.exists()
        ):
            launch.check_kept(self._site, spec, options, before)
            now = self.start(spec.name or "", spec)
            history = next(job.histories())
            submitted = Submitted(
                name=now.job, id=before.id, slurm_ids=now.slurm_ids[-1:], plan=history.plan, script=None
            )
            return Launched(name=now.name, model=now.model, submitted=submitted, notes=[])
        return launch.launch(self._site, None, spec, options, Calling(folder=folder), job_id, False, None)

    def route_here(self, spec: JobSpec, options: Serving, deployment_id: str) -> list[str]:
        """The arguments of the gateway, which the caller runs."""
        return launch.service(launch.in_foreground(self._site, spec, options, deployment_id)).words[1:]

    def names(self) -> list[str]:
        return folders.names(self._site.workspace)

    def all(self) -> list[DeploymentStatus]:
        found = (folders.named(self._site.workspace, name) for name in self.names())
        return [status.of(self._site, folder) for folder in found if folder and folder.spec.exists()]

    def of_project(self, project: str) -> list[team.TeamDeployment]:
        return team.of_project(self._site, project)

    def status(self, name: str) -> DeploymentStatus:
        return status.of(self._site, self._find(name))

    def directory(self, name: str) -> Directory:
        """Costs Slurm nothing."""
        folder = self._find(name)
        job = self._job(folder)
        is_over = not job.job.path.exists() or all(h.ending or h.cancelled for h in job.histories())
        return folder.directory(
            is_over and not (folder.read().in_foreground and any(s.is_alive for s in folder.read_servers()))
        )

    def _revise(self, folder: DeploymentFolder, revision: Revision) -> DeploymentStatus:
        while True:
            with suppress(FileExistsError):  # another update took the number
                files.create(folder.revisions / f"{folder.revision_numbers()[0] + 1}.json", revision)
                return status.of(self._site, folder)

    def update(
        self,
        name: str,
        source: str | None,
        options: Serving,
        calling: Calling,
        python: str | None = None,
        watcher: Watcher | None = None,
    ) -> DeploymentStatus:
        """With no source: to the latest version of its model; or, if options are given, to the same with those."""
        folder, site = self._find(name), self._site
        now = folder.revision(folder.wanted_revision())
        if (kind := folder.read().kind) in ("http", "router"):
            if source or options != Serving():
                raise InputError(
                    f"{name} serves no model", "With nothing more, this starts it anew beside the old one."
                )
            return self._revise(folder, now)
        if kind == "triton" and options.engine:
            raise InputError(f"{name} is Triton's", fix="a deployment under another name")
        is_adjusted = options != Serving() or python or calling.over(Usage()) != Usage()
        own = now.model if is_adjusted or now.format == "repository" else now.model.partition("@")[0]
        is_same_model = (source or own).partition("@")[0] == now.model.partition("@")[0]
        found = revisions.find(
            site,
            source or own,
            calling,
            options,
            now.batching,
            watcher=watcher,
            like=now if is_same_model else None,
            engine=now.command,
        )
        if bool(now.command) != bool(command := found.revision.command):
            raise InputError(
                f"{found.revision.model} is not of the kind that {name} serves", fix="a deployment under another name"
            )
        if command and now.command:
            if python or command.engine != now.command.engine:
                return self._revise(
                    folder,
                    commands.placed(site, found.revision, JobSpec(python=python), Path(calling.folder), Meter(watcher)),
                )
            box = now.command.container and replace(
                now.command.container,
                mounts=[*now.command.container.mounts, *filter(None, (found.revision.path, command.base))],
            )
            return self._revise(
                folder, replace(found.revision, command=replace(command, programs=now.command.programs, container=box))
            )
        active = program.python_of(JobSpec(python=python), Path(calling.folder), site.environ)
        trained = found.lineage.python if found.lineage and not found.lineage.setup else None
        pythons = [active] if python else [*filter(None, [trained]), now.python, active]
        is_set_up = not Path(now.python).is_absolute() and not python
        return self._revise(
            folder, revisions.with_python(site, found.revision, pythons, folder.read().engine, is_set_up)
        )

    def roll_back(self, name: str) -> DeploymentStatus:
        folder = self._find(name)
        usable = list(map(folder.revision, folder.usable_revisions()))
        if (before := next((revision for revision in usable if revision != usable[0]), None)) is None:
            raise InputError(
                f"{name} has served nothing else", fix=f"computeai deployments update {name} MODEL@VERSION"
            )
        if not Path(before.path).exists():
            raise InputError(
                f"{before.model} has been removed", fix=f"computeai deployments update {name} MODEL@VERSION"
            )
        return self._revise(folder, before)

    def stop(self, name: str) -> DeploymentStatus:
        folder = self._find(name)
        if folder.read().in_foreground and any(server.is_alive for server in folder.read_servers()):
            raise InputError(f"{name} runs in a terminal of yours", fix="Ctrl-C there")
        if (job := self._job(folder)).job.path.exists():
            control.cancel(self._site, job)
        return status.of(self._site, folder)

    def start(self, name: str, changes: JobSpec) -> DeploymentStatus:
        """One that has ended, with its keys, and with its total time counted afresh."""
        folder = self._find(name)
        now, job = status.of(self._site, folder, fresh=True), self._job(folder)
        if folder.read().in_foreground:
            raise InputError(f"{name} has no job", fix=f"computeai routes serve --foreground --name {name}")
        if not job.job.path.exists():
            raise InputError(f"the job of {name} has been removed", fix=f"computeai serve {now.model} --name {name}")
        if not now.is_over and now.ready == now.replicas:
            raise InputError(f"{name} is already {now.state}")
        folder.verdicts.mkdir(parents=True, exist_ok=True)
        if not Path((wanted := folder.revision(folder.wanted_revision())).path).exists():
            raise InputError(
                f"{wanted.model} has been removed", fix=f"computeai deployments update {name} MODEL, first"
            )
        folder.idle.unlink(missing_ok=True)
        folder.restarted.touch()
        if not folder.usable_revisions():  # its environment may have been mended
            self._revise(folder, folder.revision(folder.revision_numbers()[0]))
        resume.resume(self._site, job, replace(changes, name=None), False, False, False, launch.service(folder))
        return status.of(self._site, folder)

    def remove(self, name: str) -> DeploymentStatus:
        """With its keys and its job."""
        folder = self._find(name)
        if not (now := status.of(self._site, folder, fresh=True)).is_over:
            raise InputError(f"{name} is still {now.state}", fix=f"computeai deployments stop {name}")
        if (job := self._job(folder)).job.path.exists():
            remove.remove(self._site, job, dry_run=False)
        folders.discard(folder, name)
        return now
