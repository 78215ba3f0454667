"""From whatever a user calls a model to a version in the registry."""

import os
import re

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.text import is_url
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.status import job_refs
from computeai_hpc.jobs.submission import registration
from computeai_hpc.registry.models import Calling, Models
from computeai_hpc.registry.sources import hubs, refetch
from computeai_hpc.storage.versions import purge
from computeai_hpc.storage.versions.records import Version
from computeai_hpc.storage.versions.version_store import as_name


def _fetched(shelves: StoreResolver, source: str) -> Version | None:
    """`models add` is what looks for a newer revision."""
    found = (v for shelf in (shelves.own, *shelves.shared) for name in shelf.names() for v in shelf.versions(name))
    return next((version for version in found if source in (version.source, version.source.rpartition("@")[0])), None)


def model(site: Site, source: str, calling: Calling | None, dry_run: bool, watcher: Watcher | None) -> Version:
    """`source` is a model, a job, a full path or a URL. The last three are added first.

    Unless this is a dry run, whatever a purge took of it, or of an adapter's base, is fetched again.
    """
    version = _found_or_added(site, source, calling, dry_run, watcher)
    if not dry_run:
        make_whole(site, version, ProgressMeter(watcher))
    return version


def make_whole(site: Site, version: Version, meter: ProgressMeter) -> None:
    """Fetch again what a purge took of a hub's model, or of the one under an adapter."""
    refetch.if_purged(site, version, meter)
    if _is_adapter(site, version) and (base := base_of(site, version)):
        make_whole(site, base, meter)


def _is_adapter(site: Site, version: Version) -> bool:
    return (StoreResolver(site, "models").of(version.project).path(version) / "adapter_config.json").exists()


def _found_or_added(
    site: Site, source: str, calling: Calling | None, dry_run: bool, watcher: Watcher | None
) -> Version:
    shelves, models = StoreResolver(site, "models"), Models(site)
    registration.catch_up(site)
    not_yet = InputError("a dry run adds nothing to the registry", fix=f"computeai models add {source}")
    if hubs.is_hub(source) and (version := _fetched(shelves, source)):
        return version
    if os.path.isabs(source) or is_url(source):
        if dry_run:
            raise not_yet
        return shelves.find(models.add(source, calling=calling, watcher=watcher).reference)
    job = source.partition("/")[0]
    if shelves.own.latest(source.partition("@")[0]) or not (
        site.workspace.named(job) or job.partition("_")[0].isdecimal()
    ):
        if re.fullmatch(r"[\w.-]+/[\w.-]+", source):
            raise InputError(f'there is no model or file "{source}"', fix=f"hf://{source}, for one on Hugging Face")
        return shelves.find(source)
    address = job_refs.find(site, source)
    for version in shelves.own.versions(as_name(next(address.histories()).job.name)):
        if version.lineage and version.lineage.attempt.startswith(f"{address.id}/"):
            return version
    if dry_run:
        raise not_yet
    return shelves.find(models.add_of_job(source, watcher=watcher).reference)


def base_of(site: Site, version: Version) -> Version | None:
    """The model that it was trained from, if that is still there."""
    shelves, base = StoreResolver(site, "models"), version.lineage and version.lineage.base
    if not base or (version.project and ":" not in base):  # the author's own, which a namesake of ours is not
        return None
    try:
        return shelves.find(base)
    except InputError:
        return None


def under_adapter(site: Site, version: Version) -> Version | None:
    """The whole model that an adapter needs. None for a model that is whole itself."""
    found = version
    while _is_adapter(site, found):
        if (base := base_of(site, found)) is None:
            raise InputError(f"{found} is an adapter, and its base model is not in the registry", fix="add it merged")
        found = base
    purge.refuse_if_purged(StoreResolver(site, "models").of(found.project), found)
    return None if found is version else found
