"""Find the model that a job's name or id stands for."""

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common import files
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.status import job_refs, warnings
from computeai_hpc.storage.versions.records import Version
from computeai_hpc.storage.versions.version_store import VersionStore, as_name
from computeai_hpc.storage.workspace.history import JobRecords


def names_job(site: Site, reference: str) -> bool:
    """Return whether a reference is the name or the id of a job, or of one of its tasks."""
    job = reference.partition("/")[0]
    return bool(site.workspace.named(job)) or job in files.names_in(site.workspace.jobs)


def find_registered(site: Site, store: VersionStore, job: str) -> Version | None:
    """Return the model that has been registered from a job or a task."""
    ref = job_refs.find(site, job)
    names = [as_name(JobRecords(ref.job).model_name)]
    recorded, _ = warnings.on_model(ref.job, job)
    if recorded:  # `models add` may have given it another name.
        names.append(recorded.partition("@")[0])
    for version in (version for name in names for version in store.versions(name)):
        lineage = version.lineage
        if lineage and lineage.attempt.startswith(f"{ref.id}/") and not lineage.checkpoint_of:
            return version
    return None


def find(site: Site, stores: StoreResolver, reference: str) -> Version:
    """Return the version that a model's name means, or else that of the job or checkpoint that the reference names."""
    if "@" in reference:
        from computeai_hpc.jobs.status import checkpoint_refs

        if ref := checkpoint_refs.parse(site, stores, reference):
            return checkpoint_refs.find_catalogued(site, stores, ref)
        if not site.workspace.named(reference.partition("/")[0]):
            return checkpoint_refs.find_version(site, stores, reference)
    if stores.has(reference) or not names_job(site, reference):
        return stores.find(reference)
    version = find_registered(site, stores.own, reference)
    if version is None:
        detail = "That is a job, and the registry has no model of it."
        raise InputError(f'there is no model "{reference}"', detail, f"computeai models add {reference}")
    return version


def explain(site: Site, reference: str, version: Version) -> list[str]:
    """Return a note on which version a reference was taken for, where it names a job's checkpoint or might have."""
    if "@" not in reference:
        return []
    from computeai_hpc.jobs.status import checkpoint_refs

    return checkpoint_refs.explain(site, reference, version)
