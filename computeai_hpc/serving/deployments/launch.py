"""Make a deployment, and submit its job."""

import os
import secrets
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.units import plural
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.jobs.planning import flavors, plan, program, services
from computeai_hpc.jobs.submission import submit
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.registry.models import CallingOptions
from computeai_hpc.serving.deployments import commands, folders, privacy, revisions, status, team, triton_setup
from computeai_hpc.serving.deployments.options import ServeOptions
from computeai_hpc.serving.deployments.revisions import ResolvedRevision
from computeai_hpc.serving.deployments.service_jobs import PlannedJob
from computeai_hpc.serving.gateway import speedups
from computeai_hpc.serving.gateway.kinds import DeploymentKind, get_kind
from computeai_hpc.spec.job import JobSpec, overlay, slug
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Batching, Deployment, Revision, ServiceJob, TritonInstall
from computeai_hpc.storage.versions.records import Lineage

_ROUTES = Revision(model="routes", path="/", format="routes")
_OFFLINE = "This site's nodes are offline, so only `routes serve --foreground` reaches providers."


class Launched(msgspec.Struct, frozen=True, kw_only=True):
    """A deployment that has just been submitted, or would be."""

    name: str
    model: str
    submitted: Submitted
    notes: list[str]


def _check_name_is_free(site: Site, name: str) -> None:
    """Refuse a name whose deployment still runs, or has keys that would be lost."""
    holder = folders.named(site.workspace, name)
    if holder is None or not holder.spec.exists():
        return
    now = status.report_deployment(site, holder, fresh=True)
    if not now.is_over:
        fix = f"computeai deployments update {name} MODEL, or another --name"
        raise InputError(f"{name} is already {now.state}", f"It serves {now.model}.", fix)
    if now.keys:
        fix = f"computeai deployments start {name}, which keeps them; or computeai deployments rm {name}, first"
        raise InputError(f"{name} has ended, and its {plural(now.keys, 'key')} would be lost", fix=fix)


def _free_name(site: Site, name: str) -> None:
    """Delete the ended deployment that has this name, or refuse if it is still of use."""
    if holder := folders.named(site.workspace, name):
        _check_name_is_free(site, name)
        folders.discard(holder, name)


def _create(folder: DeploymentFolder, deployment: Deployment, revision: Revision) -> None:
    """Write a new deployment's files, and then claim its name."""
    for path in (folder.keys, folder.revisions, folder.servers, folder.verdicts, folders.links(folder.workspace)):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.replace(folder.revisions / "1.json", revision)
    folders.store(folder, deployment)
    try:
        (folders.links(folder.workspace) / deployment.name).symlink_to(f"../{folder.id}")
    except FileExistsError:
        raise InputError(f"another command has just made {deployment.name}", fix="another --name") from None


def _make_settings(site: Site, given: JobSpec, options: ServeOptions, deployment_id: str) -> Deployment:
    """Return the settings that the options alone decide. Bad options are refused here, before a long download."""
    if given.name is not None and not folders.VALID_NAME.fullmatch(given.name):
        raise InputError(
            f"{given.name!r} cannot be a deployment's name", folders.NAME_RULE, f"--name {slug(given.name)}"
        )
    if given.name == "stats":
        raise InputError('"stats" is a route of Triton\'s own', fix="another --name")
    options.check()
    idle = site.profile.service_idle_timeout if options.idle_timeout is None else options.idle_timeout
    return Deployment(
        name=given.name or "",
        id=deployment_id,
        time=time.time(),
        secret=secrets.token_urlsafe(32),
        replicas=options.replicas or 1,
        idle_seconds=services.idle_seconds(idle),
        request_limit=options.request_limit(),
        on_slurm=site.scheduler.has_compute_nodes,
        owner=site.user,
    )


def _resolve_source(
    site: Site,
    source: str | None,
    given: JobSpec,
    options: ServeOptions,
    calling: CallingOptions,
    dry_run: bool,
    watcher: Watcher | None,
) -> tuple[DeploymentKind, ResolvedRevision]:
    """Return the kind of deployment that the user's words ask for, and its first revision."""
    where = Path(calling.folder).resolve()
    if options.health is not None:
        if not given.name or options.engine:
            fix = "--name NAME --health /path -- COMMAND"
            raise InputError("a service of your own takes --name, and no --engine", fix=fix)
        revision = commands.make_service_revision(site, options.arguments, options, given, where)
        return get_kind("http"), ResolvedRevision(given.name, revision)
    if source is None:
        notes = (_OFFLINE,) if site.profile.offline else ()
        return get_kind("router"), ResolvedRevision("router", _ROUTES, notes=notes)
    known = flavors.combine_options(plan.read_settings(site, where, site.environ), given)
    has_gpu = services.asks_for_gpus(known) or bool(known.gres)
    found = revisions.find(site, source, calling, options, Batching(), dry_run, watcher, has_gpu=has_gpu)
    if found.revision.command:
        return get_kind("language"), found
    if given.image:
        raise InputError("Triton's image is the profile's `triton`", fix="leave out --image")
    return get_kind("triton"), found


def _choose_name(given: JobSpec, found: ResolvedRevision) -> str:
    if given.name:
        return given.name
    return found.name if folders.VALID_NAME.fullmatch(found.name) else slug(found.name).strip("_")


def _make_gateway_spec(given: JobSpec, training: Lineage | None) -> JobSpec:
    """Return the job's spec. The gateway stays on the host, so an image and its Python are only for its server."""
    spec = replace(given, name=None, image=None)
    if given.image:
        spec = replace(spec, python=None)
    if training:
        spec = replace(spec, setup=training.setup or None)
    return spec


def _choose_worker_python(
    site: Site, revision: Revision, planned: PlannedJob, training: Lineage | None, triton: TritonInstall
) -> Revision:
    """Return the revision with a Python for its workers: the one that trained the model, or else the active one."""
    where = Path(planned.job.folder)
    defaults = plan.read_settings(site, where, site.environ).defaults
    pythons = [program.find_python(overlay(defaults, planned.spec), where, site.environ)]
    if training and training.python:
        pythons.insert(0, training.python)
    has_setup = bool(planned.preview.plan.program.setup)
    return revisions.choose_python(site, revision, pythons, triton, has_setup, is_named=bool(planned.spec.python))


def _list_triton_notes(revision: Revision, triton: TritonInstall, gpus: int) -> list[str]:
    notes = []
    if gpus and revision.python == f"{triton.path}/bin/python":
        notes.append("No Python of yours has onnxruntime-gpu, so this will fail. Give --python, or leave out the GPUs.")
    if not speedups.has_grpc():
        notes.append("It answers HTTP only. For gRPC too: pip install 'computeai-hpc[serve]', and start it again.")
    return notes


def _submit_first_job(
    site: Site, folder: DeploymentFolder, deployment: Deployment, revision: Revision, planned: PlannedJob
) -> Submitted:
    """Make the deployment and submit its job. If no job comes of that, nothing is left behind."""
    _free_name(site, deployment.name)
    try:
        _create(folder, deployment, replace(revision, job=planned.job))
        return planned.submit()
    except (ComputeAIError, OSError):
        if not os.path.exists(site.workspace.job(deployment.id).path):
            folders.discard(folder, deployment.name)
        raise


def launch(
    site: Site,
    source: str | None,
    given: JobSpec,
    options: ServeOptions,
    calling: CallingOptions,
    deployment_id: str,
    dry_run: bool,
    watcher: Watcher | None,
) -> Launched:
    """Make a deployment of `source`, and submit its job.

    With no source the deployment is a router, or with `options.health` a user's own service.
    """
    where = Path(calling.folder).resolve()
    folder = DeploymentFolder(site.workspace, deployment_id)
    if site.workspace.job(deployment_id).path.exists():  # The same call has been made before.
        again = submit.submit(site, given, where, deployment_id, False)
        return Launched(name=folder.read().name, model=folder.revision(1).model, submitted=again, notes=[])

    # Everything is planned and checked before anything is set up or written.
    deployment = _make_settings(site, given, options, deployment_id)
    if given.name:
        _check_name_is_free(site, given.name)
    kind, found = _resolve_source(site, source, given, options, calling, dry_run, watcher)
    triton = triton_setup.choose(site) if kind.uses_triton else None
    name = _choose_name(given, found)
    _check_name_is_free(site, name)
    training = None if revisions.names_an_environment(given) else found.lineage
    spec = _make_gateway_spec(given, training)
    job = ServiceJob(id=deployment_id, replicas=deployment.replicas, spec=spec, folder=str(where))
    revision = commands.choose_environment(site, found.revision, given, where, meter=None)
    planned = PlannedJob(site, folder, name, revision, job)
    gpus = planned.job.gpus
    asked = planned.preview.plan.allocation
    job_site = site.on(planned.preview.plan.cluster)
    commands.fit_to_gpus(job_site, revision, gpus, None, asked)  # This only refuses GPUs that cannot work.
    notes = [*found.notes, *planned.notes, *planned.preview.plan.notes]
    if triton:
        revision = _choose_worker_python(site, revision, planned, training, triton)
        notes += _list_triton_notes(revision, triton, gpus)
    if dry_run:
        return Launched(name=name, model=revision.model, submitted=planned.preview, notes=notes)

    site.create_workspace()
    meter = ProgressMeter(watcher)
    revision = commands.choose_environment(site, revision, given, where, meter)
    revision = commands.fit_to_gpus(job_site, revision, gpus, meter, asked)
    deployment = replace(
        privacy.with_tls(site, deployment, options.tls),
        name=name,
        kind=kind.name,
        engine=triton_setup.prepare(site, triton, meter) if triton else None,
        gpus=gpus,
        project=asked.account,
        project_folder=team.prepare_project_folder(site, asked.account, deployment_id),
    )
    submitted = _submit_first_job(site, folder, deployment, revision, planned)
    return Launched(name=name, model=revision.model, submitted=submitted, notes=notes)


def prepare_foreground_router(
    site: Site, given: JobSpec, options: ServeOptions, deployment_id: str, everywhere: bool
) -> DeploymentFolder:
    """Make a router with no job. If there is such a router under the name, it is used again, with its keys."""
    if source := site.settings.policy.disabled.get("local"):
        title = "nothing may be served from the login node here"
        raise InputError(title, f"{source} says so.", "leave out --foreground")
    asked = _make_settings(site, given, options, deployment_id)
    asked = replace(asked, in_foreground=True, listens_everywhere=everywhere)
    folder = folders.named(site.create_workspace(), asked.name)
    if folder and folder.spec.exists() and folder.read().in_foreground:
        again = replace(folder.read(), idle_seconds=asked.idle_seconds, listens_everywhere=everywhere)
        folders.store(folder, privacy.with_tls(site, again, options.tls))
        folder.state.mkdir(parents=True, exist_ok=True)
        folder.idle.unlink(missing_ok=True)
        folder.restarted.touch()
        return folder
    _free_name(site, asked.name)
    project = given.project or given.account or projects.chosen(site)
    if project:
        project = projects.checked_name(project)
    project_folder = team.prepare_project_folder(site, project, deployment_id)
    folder = DeploymentFolder(site.workspace, deployment_id)
    router = replace(asked, kind="router", replicas=1, project=project, project_folder=project_folder)
    _create(folder, privacy.with_tls(site, router, options.tls), _ROUTES)
    return folder
