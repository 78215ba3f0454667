"""From what serves now, and what a user asks for, to the next revision."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import program
from computeai_hpc.registry import loaders
from computeai_hpc.registry.models import Calling
from computeai_hpc.serving.deployments import commands, revisions
from computeai_hpc.serving.deployments.options import Serving
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.storage.deployments.records import Deployment, Revision
from computeai_hpc.storage.versions.records import ModelUsage


def with_mended_loader(site: Site, failed: Revision, calling: Calling) -> Calling:
    """Read the --loader of a revision that failed again from its folder, unless another has been named since."""
    if calling.loader or not failed.loader_folder or not failed.usage.loader:
        return calling
    if StoreResolver(site, "models").find(failed.model).usage != failed.registered:
        return calling
    with suppress(OSError):
        if loaders.collect(failed.usage.loader, Path(failed.loader_folder))[1]:
            return replace(calling, loader=failed.usage.loader, folder=failed.loader_folder, loader_files=None)
    return calling


def following(
    site: Site,
    deployment: Deployment,
    now: Revision,
    source: str | None,
    options: Serving,
    calling: Calling,
    python: str | None,
    watcher: Watcher | None,
) -> Revision:
    """Return the revision after `now`. With no source, it has the same version of the same model."""
    options = options.of_the_model()
    if deployment.kind in ("http", "router"):
        if (
            source
            or python
            or replace(options, host_network=False) != Serving()
            or calling.over(ModelUsage()) != ModelUsage()
        ):
            raise InputError(f"{deployment.name} serves no model", fix="only resources, or no options at all")
        return _on_host_network(now) if options.host_network else now
    if deployment.kind == "triton" and options.engine:
        raise InputError(f"{deployment.name} is Triton's", fix="a deployment under another name")
    keeps_model = source is None
    source = source or now.model
    like = now if source.partition("@")[0] == now.model.partition("@")[0] else None
    found = revisions.find(site, source, calling, options, now.batching, watcher=watcher, like=like, engine=now.command)
    revision = found.revision
    if keeps_model:  # The deployment may have a price of its own, beside the registry's.
        revision = replace(revision, price=options.price.over(now.price))
    if bool(now.command) != bool(revision.command):
        title = f"{revision.model} is not of the kind that {deployment.name} serves"
        raise InputError(title, fix="a deployment under another name")
    if revision.command:
        return _in_environment_of(site, now, revision, python, Path(calling.folder), ProgressMeter(watcher))
    trained_with = None
    if revision.model != now.model and found.lineage and not found.lineage.setup:
        trained_with = found.lineage.python
    active = program.python_of(JobSpec(python=python), Path(calling.folder), site.environ)
    if python:
        return revisions.with_python(site, revision, [active], deployment.engine, False)
    pythons = [one for one in (trained_with, now.python, active) if one]
    is_set_up = not Path(now.python).is_absolute()
    return revisions.with_python(site, revision, pythons, deployment.engine, is_set_up)


def _on_host_network(now: Revision) -> Revision:
    if not now.command:
        return now
    return replace(now, command=replace(now.command, host_network=True))


def _in_environment_of(
    site: Site, now: Revision, revision: Revision, python: str | None, folder: Path, meter: ProgressMeter
) -> Revision:
    before = now.command
    command = revision.command
    assert before and command
    if python or command.engine != before.engine:
        return commands.placed(site, revision, JobSpec(python=python), folder, meter)
    container = before.container
    if container:
        mounts = dict.fromkeys([*container.mounts, *filter(None, (revision.path, command.base))])
        container = replace(container, mounts=list(mounts))
    # What the user set with --env was left out before, and stays so.
    return replace(
        revision, command=replace(command, programs=before.programs, container=container, variables=before.variables)
    )
