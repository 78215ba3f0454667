"""Make a deployment, and submit its job."""

import os
import re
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
from computeai_hpc.jobs.submission.submit import Submitted
from computeai_hpc.registry.models import Calling
from computeai_hpc.serving.deployments import commands, folders, privacy, revisions, status, team, triton_setup
from computeai_hpc.serving.deployments.options import Serving
from computeai_hpc.serving.deployments.revisions import ResolvedRevision
from computeai_hpc.serving.deployments.service_jobs import PlannedJob
from computeai_hpc.spec.job import JobSpec, overlay, slug
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Batching, Deployment, Kind, Revision, ServiceJob

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}")  # it is part of URLs, and of the job's name
_ROUTES = Revision(model="routes", path="/", format="routes")
_OFFLINE = "This site's nodes are offline, so only `routes serve --foreground` reaches providers."


class Launched(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    model: str
    submitted: Submitted
    notes: list[str]


def _make_way(site: Site, name: str, dry_run: bool) -> None:
    if holder := folders.named(site.workspace, name):
        now = status.report_deployment(site, holder, fresh=True) if holder.spec.exists() else None
        if now and not now.is_over:
            fix = f"computeai deployments update {name} MODEL, or another --name"
            raise InputError(f"{name} is already {now.state}", f"It serves {now.model}.", fix)
        if now and now.keys:
            fix = f"computeai deployments start {name}, which keeps them; or computeai deployments rm {name}, first"
            raise InputError(f"{name} has ended, and its {plural(now.keys, 'key')} would be lost", fix=fix)
        if not dry_run:
            folders.discard(holder, name)


def _create(folder: DeploymentFolder, deployment: Deployment, revision: Revision) -> None:
    for path in (folder.keys, folder.revisions, folder.servers, folder.verdicts, folders.links(folder.workspace)):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.replace(folder.revisions / "1.json", revision)
    folders.store(folder, deployment)
    try:
        (folders.links(folder.workspace) / deployment.name).symlink_to(f"../{folder.id}")
    except FileExistsError:
        raise InputError(f"another command has just made {deployment.name}", fix="another --name") from None


def _checked(site: Site, given: JobSpec, options: Serving, deployment_id: str) -> Deployment:
    """As far as the options alone say it. Whatever can be refused is, before a long download."""
    if given.name is not None and not _NAME.fullmatch(given.name):
        detail = "A name has up to 48 letters, digits and . _ -, and starts with a letter or digit."
        raise InputError(f"{given.name!r} cannot be a deployment's name", detail, f"--name {slug(given.name)}")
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


def _found(
    site: Site,
    source: str | None,
    given: JobSpec,
    options: Serving,
    calling: Calling,
    dry_run: bool,
    watcher: Watcher | None,
) -> tuple[Kind, ResolvedRevision]:
    where = Path(calling.folder).resolve()
    if options.health is not None:
        if not given.name or options.engine:
            raise InputError(
                "a service of your own takes --name, and no --engine", fix="--name NAME --health /path -- COMMAND"
            )
        return "http", ResolvedRevision(
            given.name, commands.for_service(site, options.arguments, options, given, where)
        )
    if source is None:
        return "router", ResolvedRevision("router", _ROUTES, None, (_OFFLINE,) * site.profile.offline)
    known = flavors.combined(plan.settings_for(site, where, site.environ), given)
    has_gpu = services.asks_for_gpus(known) or bool(known.gres)
    found = revisions.find(site, source, calling, options, Batching(), dry_run, watcher, has_gpu=has_gpu)
    if given.image and not found.revision.command:
        raise InputError("Triton's image is the profile's `triton`", fix="leave out --image")
    return "language" if found.revision.command else "triton", found


def launch(
    site: Site,
    source: str | None,
    given: JobSpec,
    options: Serving,
    calling: Calling,
    deployment_id: str,
    dry_run: bool,
    watcher: Watcher | None,
) -> Launched:
    """With no source it is a router; or, with `options.health`, a user's own service."""
    where = Path(calling.folder).resolve()
    folder = DeploymentFolder(site.workspace, deployment_id)
    if site.workspace.job(deployment_id).path.exists():  # the same call, repeated
        again = submit.submit(site, given, where, deployment_id, False)
        return Launched(name=folder.read().name, model=folder.revision(1).model, submitted=again, notes=[])
    deployment = _checked(site, given, options, deployment_id)
    if given.name:
        _make_way(site, given.name, dry_run=True)
    kind, found = _found(site, source, given, options, calling, dry_run, watcher)
    triton = triton_setup.choose(site) if kind == "triton" else None
    name = given.name or (found.name if _NAME.fullmatch(found.name) else slug(found.name).strip("_"))
    _make_way(site, name, dry_run=True)
    trained = None if revisions.names_an_environment(given) else found.lineage
    own = replace(given, setup=trained.setup or None) if trained else given
    # The gateway stays on the host: an image is its server's alone.
    own = replace(own, name=None, image=None, python=None if given.image else own.python)
    job = ServiceJob(id=deployment_id, replicas=deployment.replicas, spec=own, folder=str(where))
    revision = commands.placed(site, found.revision, given, where, None)
    planned = PlannedJob(site, folder, name, revision, job)
    tried = planned.tried
    gpus = planned.job.gpus
    there = site.on(tried.plan.cluster)
    commands.fitted(there, revision, gpus, None, tried.plan.allocation)
    if triton:
        defaults = plan.settings_for(site, where, site.environ).defaults
        active = program.python_of(overlay(defaults, planned.spec), where, site.environ)
        pythons = [trained.python, active] if trained and trained.python else [active]
        revision = revisions.with_python(site, revision, pythons, triton, bool(tried.plan.program.setup))
    notes = [*found.notes, *planned.notes, *tried.plan.notes]
    if gpus and triton and revision.python == f"{triton.path}/bin/python":
        notes.append("No Python of yours has onnxruntime-gpu, so this will fail. Give --python, or leave out the GPUs.")
    launched = Launched(name=name, model=revision.model, submitted=tried, notes=notes)
    if dry_run:
        return launched
    site.create_workspace()
    meter = ProgressMeter(watcher)
    revision = commands.placed(site, revision, given, where, meter)
    revision = commands.fitted(there, revision, gpus, meter, tried.plan.allocation)
    account = tried.plan.allocation.account
    deployment = replace(
        privacy.with_tls(site, deployment, options.tls),
        name=name,
        kind=kind,
        engine=triton and triton_setup.prepare(site, triton, meter),
        gpus=gpus,
        project=account,
        project_folder=team.folder_for(site, account, deployment_id),
    )
    _make_way(site, name, dry_run=False)
    try:
        _create(folder, deployment, replace(revision, job=planned.job))
        return replace(launched, submitted=planned.submit())
    except (ComputeAIError, OSError):
        if not os.path.exists(site.workspace.job(deployment_id).path):
            folders.discard(folder, name)
        raise


def in_foreground(
    site: Site, given: JobSpec, options: Serving, deployment_id: str, everywhere: bool
) -> DeploymentFolder:
    """Make a router with no job. It takes over from one under the same name, with its keys."""
    if source := site.settings.policy.disabled.get("local"):
        raise InputError(
            "nothing may be served from the login node here", f"{source} says so.", "leave out --foreground"
        )
    asked = replace(_checked(site, given, options, deployment_id), in_foreground=True, listens_everywhere=everywhere)
    folder = folders.named(site.create_workspace(), asked.name)
    if folder and folder.spec.exists() and (before := folder.read()).in_foreground:
        again = replace(before, idle_seconds=asked.idle_seconds, listens_everywhere=everywhere)
        folders.store(folder, privacy.with_tls(site, again, options.tls))
        folder.state.mkdir(parents=True, exist_ok=True)
        folder.idle.unlink(missing_ok=True)
        folder.restarted.touch()
        return folder
    _make_way(site, asked.name, dry_run=False)
    project = given.project or given.account or projects.chosen(site)
    project = project and projects.checked_name(project)
    shared = team.folder_for(site, project, deployment_id)
    folder = DeploymentFolder(site.workspace, deployment_id)
    router = replace(asked, kind="router", replicas=1, project=project, project_folder=shared)
    _create(folder, privacy.with_tls(site, router, options.tls), _ROUTES)
    return folder
