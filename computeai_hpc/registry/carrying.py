"""Carry a loader and its tensors over from the versions that were given them to those that need them.

This is worked out whenever a version is used. So a job need not know of it, and a corrected loader reaches them all.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.jobs.status import checkpoint_refs
from computeai_hpc.registry import readiness
from computeai_hpc.registry.readiness import Interface
from computeai_hpc.storage.versions import exported, model_files
from computeai_hpc.storage.versions.records import ModelUsage, Version
from computeai_hpc.storage.versions.version_store import VersionStore


def _get_job_id(version: Version) -> str | None:
    return version.lineage.attempt.partition("/")[0] if version.lineage else None


def _list_relatives(store: VersionStore, version: Version) -> Iterator[Version]:
    """Yield the versions that may be called as this one is, the likeliest first."""
    yield from (other for other in store.versions(version.name) if other.number < version.number)
    lineage = version.lineage
    if lineage is None:
        return
    of_model = list(store.versions(lineage.checkpoint_of))
    stem = checkpoint_refs.make_stem(lineage.job.partition("/")[0])
    checkpoints = [other for name in store.names() if name.startswith(stem) for other in store.versions(name)]
    checkpoints.sort(key=lambda other: -other.time)
    yield from (other for other in (*of_model, *checkpoints) if _get_job_id(other) == _get_job_id(version))
    yield from of_model


def _detect_file_type(store: VersionStore, version: Version) -> tuple[str | None, str]:
    """Return a model's format, and the suffix where the format alone does not say which code can read it."""
    path = store.path(version)
    kind = model_files.detect_format(path) if path.exists() else None
    return kind, path.suffix if kind is None or path.suffix == ".h5" else ""


def _fill(usage: ModelUsage, now: Interface, given: ModelUsage) -> ModelUsage:
    """Return the usage with what it lacks. A loader brings its tensors, which need not be the file's own."""
    if given.loader and not usage.loader:
        return replace(given, inputs=usage.inputs or given.inputs, outputs=usage.outputs or given.outputs)
    if not now.inputs:
        usage = replace(usage, inputs=given.inputs)
    if not now.outputs:
        usage = replace(usage, outputs=given.outputs)
    return usage


def _overrules_export(store: VersionStore, version: Version) -> bool:
    """Return whether a version was given a loader although the probe's export of it could be served."""
    export = exported.read(store.path(version)) if version.usage.loader else None
    return export is not None and not export.problem


def complete(store: VersionStore, version: Version) -> Version:
    """Return the version with the loader and the tensors that it lacks. One that is ready by its own file stays so."""
    donors: list[Version] = []
    with log.on_error(f"the versions before {version} cannot all be read", ComputeAIError):
        donors += (other for other in _list_relatives(store, version) if other.usage != ModelUsage())
    if not donors:
        return version
    path = store.path(version)
    file_type = _detect_file_type(store, version)
    usage = version.usage
    sources = [version.usage_from] if version.usage_from else []
    now = readiness.interface(path, usage, str(version))
    for donor in donors:
        if now.ready and not (now.exported and _overrules_export(store, donor)):
            continue
        filled = _fill(usage, now, donor.usage)
        if filled != usage and _detect_file_type(store, donor) == file_type:
            usage = filled
            sources.append(donor.usage_from or str(donor))
            now = readiness.interface(path, usage, str(version))
    return replace(version, usage=usage, usage_from=" and ".join(sources))


def has_loader_for(store: VersionStore, name: str, suffix: str) -> bool:
    """Return whether a file of no known format would get a loader, as the next version of this name."""
    return any(
        other.usage.loader and _detect_file_type(store, other) == (None, suffix) for other in store.versions(name)
    )


def list_heirs(store: VersionStore) -> list[Version]:
    """Return each version that takes something over from another, completed."""
    versions: list[Version] = []
    for name in store.names():
        with log.on_error(f"the versions of {name} cannot all be read", ComputeAIError):
            versions += store.versions(name)
    return [completed for version in versions if (completed := complete(store, version)) != version]


def keep_for_heirs(store: VersionStore, heirs: list[Version]) -> None:
    """Record in each of these versions what it took over from a version that has been removed since."""
    for heir in heirs:
        present = next((other for other in store.versions(heir.name) if other.number == heir.number), None)
        if present and complete(store, present).usage != heir.usage:
            store.amend(present, usage=heir.usage, usage_from=heir.usage_from)
