"""From what serves now, and what a user asks for, to the next revision."""

from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common import log
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import program
from computeai_hpc.registry import loaders, resolve_model
from computeai_hpc.registry.models import CallingOptions
from computeai_hpc.serving.deployments import commands, revisions
from computeai_hpc.serving.deployments.options import ServeOptions
from computeai_hpc.serving.gateway.kinds import get_kind
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.storage.deployments.records import Deployment, Revision
from computeai_hpc.storage.versions.records import ModelUsage


def reread_loader(site: Site, failed: Revision, calling: CallingOptions) -> CallingOptions:
    """Read the --loader of a revision that failed again from its folder, unless another has been named since."""
    if calling.loader or not failed.loader_folder or not failed.usage.loader:
        return calling
    version = StoreResolver(site, "models").find(failed.model)
    if resolve_model.carry_usage(site, version).usage != failed.registered:
        return calling
    with log.on_error("the loader cannot be read again, so its stored copy is used", OSError):
        if loaders.collect(failed.usage.loader, Path(failed.loader_folder))[1]:
            return replace(calling, loader=failed.usage.loader, folder=failed.loader_folder, loader_files=None)
    return calling


def make_next_revision(
    site: Site,
    deployment: Deployment,
    now: Revision,
    source: str | None,
    options: ServeOptions,
    calling: CallingOptions,
    python: str | None,
    watcher: Watcher | None,
) -> Revision:
    """Return the revision after `now`. With no source, it has the same version of the same model."""
    options = options.without_job_options()
    kind = get_kind(deployment.kind)
    if not kind.serves_model:
        if _is_about_a_model(source, options, calling, python):
            raise InputError(f"{deployment.name} serves no model", fix="only resources, or no options at all")
        return _move_to_host_network(now) if options.host_network else now
    if kind.uses_triton and options.engine:
        raise InputError(f"{deployment.name} is Triton's", fix="a deployment under another name")
    found = _resolve_model(site, now, source, options, calling, watcher)
    revision = found.revision
    if bool(now.command) != bool(revision.command):
        title = f"{revision.model} is not of the kind that {deployment.name} serves"
        raise InputError(title, fix="a deployment under another name")
    folder = Path(calling.folder)
    if revision.command:
        return _keep_environment(site, now, revision, python, folder, ProgressMeter(watcher))
    active = program.find_python(JobSpec(python=python), folder, site.environ)
    if python:
        return revisions.choose_python(site, revision, [active], deployment.engine, has_setup=False, is_named=True)
    pythons = list(filter(None, (_find_training_python(found, now), now.python, active)))
    has_setup = not Path(now.python).is_absolute()
    return revisions.choose_python(site, revision, pythons, deployment.engine, has_setup, is_named=False)


def _is_about_a_model(source: str | None, options: ServeOptions, calling: CallingOptions, python: str | None) -> bool:
    has_model_options = (
        replace(options, host_network=False) != ServeOptions() or calling.over(ModelUsage()) != ModelUsage()
    )
    return bool(source or python) or has_model_options


def _resolve_model(
    site: Site,
    now: Revision,
    source: str | None,
    options: ServeOptions,
    calling: CallingOptions,
    watcher: Watcher | None,
) -> revisions.ResolvedRevision:
    wanted = source or now.model
    is_same_model = resolve_model.find_family(site, wanted) == resolve_model.find_family(site, now.model)
    like = now if is_same_model else None
    found = revisions.find(site, wanted, calling, options, now.batching, watcher=watcher, like=like, engine=now.command)
    if source is not None:
        return found
    # The deployment may have a price of its own, beside the registry's.
    return found._replace(revision=replace(found.revision, price=options.price.over(now.price)))


def _find_training_python(found: revisions.ResolvedRevision, now: Revision) -> str | None:
    """Return the Python that trained a new model, unless it needs set-up lines that the running job lacks."""
    if found.revision.model != now.model and found.lineage and not found.lineage.setup:
        return found.lineage.python
    return None


def _move_to_host_network(now: Revision) -> Revision:
    if not now.command:
        return now
    return replace(now, command=replace(now.command, host_network=True))


def _keep_environment(
    site: Site, now: Revision, revision: Revision, python: str | None, folder: Path, meter: ProgressMeter
) -> Revision:
    """Return a new revision in the environment of the present one, unless its engine or Python is another."""
    before = now.command
    command = revision.command
    assert before and command
    if python or command.engine != before.engine:
        return commands.choose_environment(site, revision, JobSpec(python=python), folder, meter)
    container = before.container
    if container:
        mounts = dict.fromkeys([*container.mounts, *filter(None, (revision.path, command.base))])
        container = replace(container, mounts=list(mounts))
    # What the user set with --env was left out before, and stays so.
    return replace(
        revision, command=replace(command, programs=before.programs, container=container, variables=before.variables)
    )
