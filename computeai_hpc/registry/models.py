"""Add models to the registry, and record how they are called."""

import os
from pathlib import Path

import msgspec

from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common import log
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.common.text import is_url
from computeai_hpc.errors import ComputeAIError, InputError, printable
from computeai_hpc.jobs.status import checkpoint_refs, job_models, job_refs
from computeai_hpc.jobs.submission import registration
from computeai_hpc.registry import carrying, loaders, readiness
from computeai_hpc.registry.collection import Collection, VersionInfo
from computeai_hpc.registry.readiness import Interface
from computeai_hpc.registry.sources import archives, fetch, hubs, refetch
from computeai_hpc.runtime.registration import register, winner
from computeai_hpc.runtime.registration.selection import TaskResult
from computeai_hpc.spec.tensors import parse_tensors
from computeai_hpc.storage.versions import folders, model_files, purge
from computeai_hpc.storage.versions.draft import Draft
from computeai_hpc.storage.versions.records import ModelUsage, Version
from computeai_hpc.storage.versions.version_store import as_name

FOLDER_MARKERS = ("saved_model.pb", "config.json")  # A user who names one of these files means its folder.
_KNOWN_FORMATS = ".onnx, .pt, .pth, .pt2, .h5, .keras, .safetensors, .gguf, a SavedModel or a Hugging Face folder"


class CallingOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How a model is called, as the user has typed it. What is left out stays as it was."""

    inputs: list[str] = []
    outputs: list[str] = []
    loader: str | None = None
    folder: str = "/"  # The loader's module is looked for here.
    loader_files: dict[str, bytes] | None = None  # This is set once the loader's code has been read.

    def collected(self) -> "CallingOptions":
        """Return a copy that holds the loader's code, for another machine, which does not have the folder."""
        if not self.loader:
            return msgspec.structs.replace(self, loader=None, loader_files={}, folder=".")
        loader, code = loaders.collect(self.loader, Path(self.folder))
        return msgspec.structs.replace(self, loader=loader, loader_files=code, folder=".")

    def over(self, usage: ModelUsage) -> ModelUsage:
        """Return a model's usage with these options applied."""
        collected = self.collected() if self.loader_files is None else self
        if collected.loader:
            usage = msgspec.structs.replace(usage, loader=collected.loader, loader_files=collected.loader_files or {})
        return ModelUsage(
            inputs=parse_tensors(self.inputs, "--input-tensor") or usage.inputs,
            outputs=parse_tensors(self.outputs, "--output-tensor") or usage.outputs,
            loader=usage.loader,
            loader_files=usage.loader_files,
        )


def _make_usage(calling: CallingOptions | None) -> ModelUsage:
    return calling.over(ModelUsage()) if calling else ModelUsage()


def _find_main(folder: Path, label: str) -> str:
    """Return the path of the model within a folder. It is "" if the folder itself is the model."""
    found = model_files.find(folder)
    if not found:
        raise InputError(f"{label} holds no model", f"A model is {_KNOWN_FORMATS}.", "give the model's own file")
    return "" if found[0] == folder else str(found[0].relative_to(folder))


class Models(Collection):
    KIND = "models"

    def _find(self, reference: str) -> Version:
        registration.catch_up(self._site)
        return job_models.find(self._site, self._stores, reference)

    def _list_latest(self) -> list[Version]:
        registration.catch_up(self._site)
        return super()._list_latest()

    @remote()
    def interface(self, reference: str) -> Interface:
        """Return a model's inputs and outputs, and what the model still lacks to be served."""
        version = self._find(reference)
        store = self._get_store(version)
        version = carrying.complete(store, version)
        found = readiness.interface(store.path(version), version.usage, str(version))
        return msgspec.structs.replace(found, carried_from=version.usage_from)

    def _make_usage_for_members(self, version: Version, project: str) -> ModelUsage:
        """Return all that a model is called with. Members can read neither the author's versions nor shared code."""
        usage = carrying.complete(self._get_store(version), version).usage
        if not usage.loader or version.project:
            return usage
        published = [code.name for code in StoreResolver(self._site, "code").for_project(project).all_latest()]
        with log.on_error("the shared code that the loader imports is too large or not valid", InputError):
            sources = loaders.add_imports_from(self._site.workspace.code, usage.loader, usage.loader_files, published)
            return msgspec.structs.replace(usage, loader_files=sources)
        return usage

    @remote(once=True)
    def remove(self, reference: str, dry_run: bool = False, up_to: int | None = None) -> list[VersionInfo]:
        """Remove a version, or all of a name. The versions that had their loader from them keep it."""
        version = self._find(reference)
        if checkpoint_refs.parse(self._site, self._stores, reference):
            detail = f"It is a checkpoint, which the registry has as {version}. Nothing was removed."
            raise InputError(f"{reference} is no version", detail, f"computeai models rm {version}")
        store = self._get_store(version)
        heirs = [] if dry_run else carrying.list_heirs(store)
        removed = super().remove(reference, dry_run, up_to)
        carrying.keep_for_heirs(store, heirs)
        return removed

    @remote(uploads={"calling": "loader"})
    def set_calling(self, reference: str, calling: CallingOptions) -> VersionInfo:
        """Change a model's recorded inputs, outputs or loader."""
        version = self._find(reference)
        usage = calling.over(version.usage)
        readiness.interface(self._get_store(version).path(version), usage, str(version), strict=True)
        usage_from = "" if calling.loader else version.usage_from
        return self._report(self._amend(str(version), usage=usage, usage_from=usage_from))

    @remote(once=True, uploads={"calling": "loader", "source": "new_model"})
    def add(
        self,
        source: str,
        name: str | None = None,
        *,
        calling: CallingOptions | None = None,
        only: list[str] | None = None,
        description: str = "",
        project: str | None = None,
        watcher: Watcher | None = None,
    ) -> VersionInfo:
        """Add a path, an archive, a URL or a hub's model as a new version."""
        usage = _make_usage(calling)
        if name is None:
            name = fetch.suggest_name(source)
        # A project's copy is for all its members, who cannot read this user's scratch.
        on_scratch = hubs.is_hub(source) and not project
        is_plain = not only and not description and usage == ModelUsage()
        if on_scratch and is_plain:
            restored = self._restore_purged(name, source, watcher)
            if restored:
                return self._report(restored[0])
        key = f"{fetch.make_resume_key(source)} {only}"
        fresh_for = purge.fresh_for(self._site.profile.purge_days) if on_scratch else 0
        with self._start_draft(self._stores.for_project(project), name, key, watcher, fresh_for, on_scratch) as draft:
            source, main = self._fill(draft, source, only, usage)
            readiness.interface(draft.root / main, usage, source, strict=True)
            version = draft.commit(source=printable(source), main=main, usage=usage, description=printable(description))
        return self._report(version)

    def _restore_purged(self, name: str, source: str, watcher: Watcher | None) -> list[Version]:
        """Fetch again the versions of that very revision which have lost files, and return them."""
        store = self._stores.own
        same = (version for version in store.versions(name) if version.hub_files and version.source == source)
        purged = [version for version in same if purge.examine(store, version, None, None).damage]
        for version in purged:
            refetch.if_purged(self._site, version, ProgressMeter(watcher))
        return purged

    def _fill(self, draft: Draft, source: str, only: list[str] | None, usage: ModelUsage) -> tuple[str, str]:
        """Fill the draft. Return the source to record, and the model's path within the draft."""
        is_archive = archives.SUFFIX.search(source) and not os.path.isdir(source)
        if only or is_archive or is_url(source):
            source = fetch.fill(self._site, draft, source, extract=True, only=only or [])
            return source, _find_main(draft.root, source)
        return source, self._copy(draft, Path(source), usage)

    def _copy(self, draft: Draft, path: Path, usage: ModelUsage) -> str:
        """Copy a model on this machine into the draft, and return its path there."""
        if path.name in FOLDER_MARKERS:
            path = path.parent
        has_loader = usage.loader or (path.is_file() and carrying.has_loader_for(draft.store, draft.name, path.suffix))
        if model_files.detect_format(path) is None and not has_loader:
            if path.is_file():
                raise InputError(
                    f"{path} is not of a known format", f"A model is {_KNOWN_FORMATS}.", "--loader module:function"
                )
            found = model_files.find(path)
            if len(found) > 1:
                raise InputError(f"{path} holds {len(found):,} models", fix=f"one of them, such as {found[0]}")
            return self._copy(draft, path / _find_main(path, str(path)), usage)
        if not path.name.isprintable():
            raise InputError(f"the name of {path} is not plain text", fix="rename it")
        readiness.interface(path, usage, str(path), strict=True)  # This refuses before a long copy.
        main = "" if path.is_dir() else path.name
        parts = model_files.parts(path, main)
        folders.copy(draft, {part.path: part for part in parts}.values(), str(path))
        return main

    @remote(once=True, uploads={"calling": "loader"})
    def add_of_job(
        self,
        job: str,
        name: str | None = None,
        *,
        calling: CallingOptions | None = None,
        description: str = "",
        project: str | None = None,
        watcher: Watcher | None = None,
    ) -> VersionInfo:
        """Add a job's best model or JOB@EPOCH, whatever the job's state and the limit on registered models."""
        registration.catch_up(self._site)
        usage = _make_usage(calling)
        was_there = False
        if ref := checkpoint_refs.split(self._site, job):
            version, was_there = self._register_checkpoint(ref, name, project, watcher)
        else:
            version = self._register_best(job, name, project, watcher)
        store = self._stores.own
        if description:
            version = store.amend(version, description=printable(description))
        if calling and usage != ModelUsage():
            usage = calling.over(version.usage)
            readiness.interface(store.path(version), usage, str(version), strict=True)
            version = store.amend(version, usage=usage)
        if project:
            return self.publish(str(version), project, watcher=watcher)
        return msgspec.structs.replace(self._report(version), was_there=was_there)

    def _register_checkpoint(
        self, ref: checkpoint_refs.CheckpointRef, name: str | None, project: str | None, watcher: Watcher | None
    ) -> tuple[Version, bool]:
        """Return the version that holds a checkpoint, and whether it was in the registry before."""
        task, checkpoint, version = checkpoint_refs.find(self._site, self._stores.own, ref, name)
        if version:
            return version, True
        assert checkpoint
        pick = TaskResult(task).pick_named(checkpoint.path)
        if pick is None:
            raise InputError(f"{checkpoint.path} holds no model's weights", fix=f"computeai checkpoints {task.name}")
        self._site.create_workspace()
        self._stores.for_project(project, to_write=True)  # This refuses before a long copy.
        if name is None:
            name = checkpoint_refs.choose_name(task, checkpoint, ref.which)
        return register.add(self._stores.own, name, task, pick, None, watcher), False

    def _register_best(self, job: str, name: str | None, project: str | None, watcher: Watcher | None) -> Version:
        started = [task for task in job_refs.find(self._site, job).task_records() if task.attempts]
        ended_well = [task for task in started if task.has_ended_well]
        best = winner.choose_best(ended_well or started)
        if best is None:
            detail = f"It has no intact checkpoint, and has written none of {_KNOWN_FORMATS}."
            raise ComputeAIError(f"{job} has no model", detail, f"computeai models add $(computeai path {job})/FILE")
        task = best[0]
        self._site.create_workspace()
        self._stores.for_project(project, to_write=True)  # This refuses before a long copy.
        if name is None:
            name = as_name(task.records.model_name)
        version = register.add(self._stores.own, name, *best, None, watcher)
        with log.on_error(f"the records of {job} cannot be told about {version}", OSError):
            registration.supersede(task.folder, str(version))
        return version
