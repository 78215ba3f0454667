"""Turn whatever a user calls a model into a version in the registry."""

import os
import re

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.text import is_url
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.status import checkpoint_refs, job_models, job_refs
from computeai_hpc.jobs.submission import registration
from computeai_hpc.registry import carrying
from computeai_hpc.registry.models import CallingOptions, Models
from computeai_hpc.registry.sources import hubs, refetch
from computeai_hpc.storage.versions import purge
from computeai_hpc.storage.versions.records import Version
from computeai_hpc.storage.versions.version_store import as_name
from computeai_hpc.storage.workspace.history import JobRecords


def _find_fetched(stores: StoreResolver, source: str) -> Version | None:
    """Return a version that came from this source, at any revision. Only `models add` looks for a newer revision."""
    for store in (stores.own, *stores.shared):
        for name in store.names():
            for version in store.versions(name):
                if source in (version.source, version.source.rpartition("@")[0]):
                    return version
    return None


def resolve(site: Site, source: str, calling: CallingOptions | None, dry_run: bool, watcher: Watcher | None) -> Version:
    """Return the version that a model, a job, JOB@EPOCH, a full path or a URL stands for, and add it if it is new.

    Unless this is a dry run, whatever a purge took of it, or of an adapter's base, is fetched again.
    """
    version = _find_or_add(site, source, calling, dry_run, watcher)
    if not dry_run:
        make_whole(site, version, ProgressMeter(watcher))
    return carry_usage(site, version)


def carry_usage(site: Site, version: Version) -> Version:
    """Return the version with the loader and the tensors that it takes over from others."""
    return carrying.complete(StoreResolver(site, "models").for_project(version.project), version)


def explain(site: Site, source: str, model: str) -> list[str]:
    """Return a note on why `source` has been taken for the version `model`, where that is not plain."""
    if "@" not in source:
        return []
    return job_models.explain(site, source, StoreResolver(site, "models").find(model))


def find_family(site: Site, source: str) -> str:
    """Return the name of the model that a reference belongs to. A job's checkpoints belong to the job's model."""
    stores = StoreResolver(site, "models")
    if ref := checkpoint_refs.parse(site, stores, source):
        return as_name(JobRecords(job_refs.find(site, ref.job).job).model_name)
    name = source.partition("@")[0]
    latest = stores.own.latest(name)
    if latest and latest.lineage and latest.lineage.checkpoint_of:
        return latest.lineage.checkpoint_of
    return name


def make_whole(site: Site, version: Version, meter: ProgressMeter) -> None:
    """Fetch again what a purge took of a hub's model, or of the one under an adapter."""
    refetch.if_purged(site, version, meter)
    base = find_base(site, version) if _is_adapter(site, version) else None
    if base:
        make_whole(site, base, meter)


def _is_adapter(site: Site, version: Version) -> bool:
    return (StoreResolver(site, "models").for_project(version.project).path(version) / "adapter_config.json").exists()


def _refuse_in_dry_run(source: str, dry_run: bool) -> None:
    if dry_run:
        raise InputError("a dry run adds nothing to the registry", fix=f"computeai models add {source}")


def _names_job(site: Site, stores: StoreResolver, source: str) -> bool:
    """Return whether the source is a job's name, its id or a Slurm id. A model of the same name comes first."""
    if stores.own.latest(source.partition("@")[0]):
        return False
    job = source.partition("/")[0]
    return job_models.names_job(site, source) or job.partition("_")[0].isdecimal()


def _find_or_add(
    site: Site, source: str, calling: CallingOptions | None, dry_run: bool, watcher: Watcher | None
) -> Version:
    stores = StoreResolver(site, "models")
    registration.catch_up(site)
    if hubs.is_hub(source) and (version := _find_fetched(stores, source)):
        return version
    if os.path.isabs(source) or is_url(source):
        _refuse_in_dry_run(source, dry_run)
        return stores.find(Models(site).add(source, calling=calling, watcher=watcher).reference)
    if ref := checkpoint_refs.parse(site, stores, source):
        if version := checkpoint_refs.find(site, stores.own, ref).version:
            return version
        _refuse_in_dry_run(source, dry_run)
        return stores.find(Models(site).add_of_job(source, watcher=watcher).reference)
    if _names_job(site, stores, source):
        if version := job_models.find_registered(site, stores.own, source):
            return version
        _refuse_in_dry_run(source, dry_run)
        return stores.find(Models(site).add_of_job(source, watcher=watcher).reference)
    if re.fullmatch(r"[\w.-]+/[\w.-]+", source):
        raise InputError(f'there is no model or file "{source}"', fix=f"hf://{source}, for one on Hugging Face")
    return checkpoint_refs.find_version(site, stores, source)


def find_base(site: Site, version: Version) -> Version | None:
    """Return the model that a version was trained from, if that is still in the registry."""
    base = version.lineage and version.lineage.base
    if not base:
        return None
    if version.project and ":" not in base:  # That is the author's own model, and not ours of the same name.
        return None
    try:
        return StoreResolver(site, "models").find(base)
    except InputError:  # The base has been removed.
        return None


def under_adapter(site: Site, version: Version) -> Version | None:
    """Return the whole model that an adapter needs, or None for a model that is whole itself."""
    found = version
    while _is_adapter(site, found):
        base = find_base(site, found)
        if base is None:
            raise InputError(f"{found} is an adapter, and its base model is not in the registry", fix="add it merged")
        found = base
    purge.refuse_if_purged(StoreResolver(site, "models").for_project(found.project), found)
    return None if found is version else found
