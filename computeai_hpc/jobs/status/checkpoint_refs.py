"""Tell JOB@EPOCH from MODEL@VERSION, and find the version that holds a job's checkpoint.

A job's model has the job's name, so `net@3` may be either. It is the version wherever that could be meant.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError, printable
from computeai_hpc.jobs.planning import fork_point
from computeai_hpc.jobs.status import job_refs
from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.scan import scan_task
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.runtime.registration import exports
from computeai_hpc.storage.versions import exported
from computeai_hpc.storage.versions.records import Version
from computeai_hpc.storage.versions.version_store import VersionStore, as_name
from computeai_hpc.storage.workspace.history import TaskRecords

_LONGEST_STEM = 40  # With what follows it, a name then fits the registry's 64 letters.
_LONGEST_ENDING = 23


class CheckpointRef(NamedTuple):
    """JOB@WHICH, as it was typed."""

    job: str
    which: str

    def __str__(self) -> str:
        return f"{self.job}@{self.which}"

    @property
    def spelled_out(self) -> str:
        """Return the form that no version or alias can have."""
        if "=" in self.which:
            return str(self)
        word = "epoch" if self.which.isdecimal() else "checkpoint"
        return f"{self.job}@{word}={self.which}"


class FoundCheckpoint(NamedTuple):
    """A checkpoint, and the version that holds it. The job may have pruned the first, or the second may not exist."""

    task: TaskRecords
    checkpoint: Checkpoint | None
    version: Version | None


def split(site: Site, reference: str) -> CheckpointRef | None:
    """Return the two parts of a reference that starts with a job and has an @. A job's name may have an @ too."""
    job, at, which = reference.strip().rpartition("@")
    name = job.partition("/")[0]
    workspace = site.workspace
    if not at or (job == name and workspace.named(reference)):
        return None
    if workspace.named(name) or name in files.names_in(workspace.jobs):
        return CheckpointRef(job, which)
    return None


def _could_be_version(stores: StoreResolver, ref: CheckpointRef) -> bool:
    if "/" in ref.job or "=" in ref.which:
        return False
    store, _ = stores.find_store(ref.job)
    # A version that was removed counts, so that what named it never comes to mean other weights.
    numbers = [version.number for version in store.history(ref.job)]
    if re.fullmatch(r"[0-9]{1,9}", ref.which):
        return int(ref.which) in numbers or len(numbers) > 1
    return bool(re.fullmatch(r"latest|v[0-9]+", ref.which)) or ref.which in store.aliases(ref.job)


def parse(site: Site, stores: StoreResolver, reference: str) -> CheckpointRef | None:
    """Return the checkpoint that a model's reference names, or None if it names a version or has no @."""
    ref = split(site, reference)
    return None if ref is None or _could_be_version(stores, ref) else ref


def make_stem(job: str) -> str:
    """Return how the names of a job's or a task's catalogued checkpoints start."""
    return as_name(job.replace("/", ".task"))[:_LONGEST_STEM] + "."


def choose_name(task: TaskRecords, checkpoint: Checkpoint, which: str) -> str:
    """Return a name of its own for a checkpoint, so that the job's model keeps its versions and its latest one."""
    is_asked_by_epoch = which.removeprefix("epoch=").isdecimal()
    if checkpoint.listed_epoch is not None and (is_asked_by_epoch or checkpoint.step is None):
        ending = f"epoch{checkpoint.listed_epoch}"
    elif checkpoint.step is not None:
        ending = f"step{checkpoint.step}"
    else:
        ending = as_name(os.path.splitext(os.path.basename(checkpoint.path))[0])
    return make_stem(task.name) + ending[:_LONGEST_ENDING]


def _list_versions_of(task: TaskRecords, store: VersionStore, name: str | None) -> list[Version]:
    """Return the versions that hold a checkpoint of this task, the job's own model first."""
    names = [name] if name else sorted(store.names(), key=lambda other: other != as_name(task.records.model_name))
    prefix = f"{task.folder.id}/{task.index}/"
    versions = (version for other in names for version in store.versions(other))
    return [version for version in versions if version.lineage and version.lineage.attempt.startswith(prefix)]


def _holds(version: Version, checkpoint: Checkpoint) -> bool:
    """Return whether a version is a copy of this very save. A script may write over one name many times."""
    name = printable(os.path.basename(checkpoint.path))
    lineage = version.lineage
    if lineage is None or version.linked:
        return False
    return (lineage.checkpoint, lineage.saved) == (name, checkpoint.modified)


def _has_missed_export(task: TaskRecords, store: VersionStore, version: Version) -> bool:
    """Return whether a version was added while the job ran, and lacks the export that the job has made since."""
    kept = exported.read(store.path(version))
    if version.usage.loader or (kept and not kept.problem):
        return False
    now = exports.for_checkpoint(task.task, Path(version.source))
    return now is not None and not now.problem


def _was_called(version: Version, which: str) -> bool:
    lineage = version.lineage
    if lineage is None or not lineage.checkpoint:
        return False
    return fork_point.matches(which, lineage.epoch, lineage.step, lineage.checkpoint)


def find(site: Site, store: VersionStore, ref: CheckpointRef, name: str | None = None) -> FoundCheckpoint:
    """Find a checkpoint, and its version if it has one. With `name`, only the versions of that name count."""
    task = job_refs.find(site, ref.job).single_task()
    versions = _list_versions_of(task, store, name)
    catalog = Catalog(scan_task(task, ProbeLog(task.task)))
    try:
        checkpoint = fork_point.find_named(task, catalog, ref.which)
    except InputError as error:
        kept = next((version for version in versions if _was_called(version, ref.which)), None)
        if kept is None:
            raise _add_versions(error, store, ref) from None
        return FoundCheckpoint(task, None, kept)
    copies = (one for one in versions if _holds(one, checkpoint) and not _has_missed_export(task, store, one))
    return FoundCheckpoint(task, checkpoint, next(copies, None))


def _add_versions(error: InputError, store: VersionStore, ref: CheckpointRef) -> InputError:
    """Say in the error for a checkpoint which versions there are, since the user may have meant one."""
    labels = [*(str(version.number) for version in store.versions(ref.job)), *store.aliases(ref.job)]
    if not labels or "=" in ref.which:
        return error
    versions = f'The model {ref.job} has no version "{ref.which}". It has: {", ".join(labels)}.'
    return InputError(error.title, f"{error.detail}\n{versions}", error.fix)


def find_catalogued(site: Site, stores: StoreResolver, ref: CheckpointRef) -> Version:
    """Return the version that holds a checkpoint, or say how to add it."""
    version = find(site, stores.own, ref).version
    if version is None:
        detail = f"That is a checkpoint of the job {ref.job}, and is not in the registry yet."
        raise InputError(f'there is no model "{ref}"', detail, f"computeai models add {ref}")
    return version


def find_version(site: Site, stores: StoreResolver, reference: str) -> Version:
    """Return the version that MODEL@VERSION names. If there is none, the error says how to name a checkpoint."""
    try:
        return stores.find(reference)
    except InputError as error:
        ref = split(site, reference)
        if ref is None or not ref.which.isdecimal():
            raise
        other = f"For the checkpoint of epoch {ref.which} of the job {ref.job}, give {ref.spelled_out}."
        raise InputError(error.title, f"{error.detail or ''} {other}".strip(), error.fix) from None


def explain(site: Site, reference: str, version: Version) -> list[str]:
    """Return a note on what a reference was taken for, if it names a checkpoint or might have."""
    ref = split(site, reference)
    if ref is None:
        return []
    stores = StoreResolver(site, "models")
    if _could_be_version(stores, ref):
        return _explain_version(site, stores, ref, version)
    name = version.lineage.checkpoint if version.lineage else ""
    note = f"{ref} is the checkpoint {name} of the job {ref.job}, which the registry has as {version}."
    latest = stores.own.latest(ref.job)
    if latest and ref.which.isdecimal():
        note += f" The model {ref.job} has no version {ref.which}, and its latest is {latest}."
    return [note]


def _explain_version(site: Site, stores: StoreResolver, ref: CheckpointRef, version: Version) -> list[str]:
    # If the job has no such checkpoint, or a purge has damaged it, there is only one meaning.
    with suppress(ComputeAIError, OSError):
        found = find(site, stores.own, ref)
        if str(found.version) != str(version):
            taken = f"{ref} is version {version.number} of the model {version.name}, and not a checkpoint."
            return [f"{taken} For that checkpoint of the job {ref.job}, give {ref.spelled_out}."]
    return []
