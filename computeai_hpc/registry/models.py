"""The model registry."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.common.text import is_url
from computeai_hpc.errors import ComputeAIError, InputError, printable
from computeai_hpc.jobs.status import job_refs
from computeai_hpc.jobs.submission import registration
from computeai_hpc.registry import loaders, readiness
from computeai_hpc.registry.collection import Collection, VersionInfo
from computeai_hpc.registry.readiness import Interface
from computeai_hpc.registry.sources import archives, fetch, hubs, refetch
from computeai_hpc.runtime.registration import register, winner
from computeai_hpc.spec.tensors import parse_tensors
from computeai_hpc.storage.versions import folders, model_files, purge
from computeai_hpc.storage.versions.draft import Draft
from computeai_hpc.storage.versions.records import ModelUsage, Version
from computeai_hpc.storage.versions.version_store import as_name

FOLDER_MARKERS = ("saved_model.pb", "config.json")  # A user who names one of these files means its folder.
_KNOWN = ".onnx, .pt, .pth, .pt2, .h5, .keras, .safetensors, .gguf, a SavedModel or a Hugging Face folder"


class Calling(msgspec.Struct, frozen=True, kw_only=True):
    """As typed. What is not said stays as it was."""

    inputs: list[str] = []
    outputs: list[str] = []
    loader: str | None = None
    folder: str = "/"  # where the loader's module is looked for

    loader_files: dict[str, bytes] | None = None

    def collected(self) -> "Calling":
        """For another machine, which does not have that folder."""
        loader, code = loaders.collect(self.loader, Path(self.folder)) if self.loader else (None, {})
        return msgspec.structs.replace(self, loader=loader, loader_files=code, folder=".")

    def over(self, usage: ModelUsage) -> ModelUsage:
        own = self.collected() if self.loader_files is None else self
        loader, code = (own.loader, own.loader_files or {}) if own.loader else (usage.loader, usage.loader_files)
        return ModelUsage(
            inputs=parse_tensors(self.inputs, "--input-tensor") or usage.inputs,
            outputs=parse_tensors(self.outputs, "--output-tensor") or usage.outputs,
            loader=loader,
            loader_files=code,
        )


class Models(Collection):
    KIND = "models"

    def _find(self, reference: str) -> Version:
        registration.catch_up(self._site)
        return super()._find(reference)

    def _latest(self) -> list[Version]:
        registration.catch_up(self._site)
        return super()._latest()

    @remote()
    def interface(self, reference: str) -> Interface:
        version = self._find(reference)
        return readiness.interface(self._at(version).path(version), version.usage, str(version))

    @remote(uploads={"calling": "loader"})
    def set_calling(self, reference: str, calling: Calling) -> VersionInfo:
        version = self._find(reference)
        usage = calling.over(version.usage)
        readiness.interface(self._at(version).path(version), usage, str(version), strict=True)
        return self._item(self._amend(str(version), usage=usage))

    @remote(once=True, uploads={"calling": "loader", "source": "new_model"})
    def add(
        self,
        source: str,
        name: str | None = None,
        *,
        calling: Calling | None = None,
        only: list[str] | None = None,
        description: str = "",
        project: str | None = None,
        watcher: Watcher | None = None,
    ) -> VersionInfo:
        usage = calling.over(ModelUsage()) if calling else ModelUsage()
        name = fetch.name_for(source) if name is None else name
        # A project's copy is for all its members, who cannot read this user's scratch.
        on_scratch = hubs.is_hub(source) and not project
        is_plain = not only and not description and usage == ModelUsage()
        if on_scratch and is_plain and (purged := self._purged(name, source)):
            for version in purged:
                refetch.if_purged(self._site, version, ProgressMeter(watcher))
            return self._item(purged[0])
        key = f"{fetch.key_of(source)} {only}"
        fresh_for = purge.fresh_for(self._site.profile.purge_days) if on_scratch else 0
        with self._draft(self._shelves.of(project), name, key, watcher, fresh_for, on_scratch) as draft:
            is_packed = archives.SUFFIX.search(source) and not os.path.isdir(source)
            if only or is_packed or is_url(source):
                source = fetch.fill(self._site, draft, source, True, only or [])
                main = self._main_in(draft.root, source)
            else:
                main = self._copy(draft, Path(source), usage)
            readiness.interface(draft.root / main, usage, source, strict=True)
            version = draft.commit(source=printable(source), main=main, usage=usage, description=printable(description))
        return self._item(version)

    def _purged(self, name: str, source: str) -> list[Version]:
        """Return the versions of that very revision which have lost files."""
        shelf = self._shelves.own
        same = (version for version in shelf.versions(name) if version.hub_files and version.source == source)
        return [version for version in same if purge.examine(shelf, version, None, None).damage]

    @staticmethod
    def _main_in(folder: Path, label: str) -> str:
        if not (found := model_files.find(folder)):
            raise InputError(f"{label} holds no model", f"A model is {_KNOWN}.", "give the model's own file")
        return "" if found[0] == folder else str(found[0].relative_to(folder))

    def _copy(self, draft: Draft, path: Path, usage: ModelUsage) -> str:
        if path.name in FOLDER_MARKERS:
            path = path.parent
        kind = model_files.format_of(path)
        if kind is None and not usage.loader:
            if path.is_file():
                raise InputError(
                    f"{path} is not of a known format", f"A model is {_KNOWN}.", "--loader module:function"
                )
            if len(found := model_files.find(path)) > 1:
                raise InputError(f"{path} holds {len(found):,} models", fix=f"one of them, such as {found[0]}")
            return self._copy(draft, path / self._main_in(path, str(path)), usage)
        if not path.name.isprintable():
            raise InputError(f"the name of {path} is not plain text", fix="rename it")
        readiness.interface(path, usage, str(path), strict=True)  # before a long copy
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
        calling: Calling | None = None,
        description: str = "",
        project: str | None = None,
        watcher: Watcher | None = None,
    ) -> VersionInfo:
        """Whatever its state, and whatever the cap."""
        registration.catch_up(self._site)
        usage = calling.over(ModelUsage()) if calling else ModelUsage()
        histories = list(job_refs.find(self._site, job).histories())
        begun = [history for history in histories if history.attempts]
        completed = [history for history in begun if history.ending and history.ending.outcome == "done"]
        if (best := winner.best(completed or begun)) is None:
            detail = f"It has no intact checkpoint, and has written none of {_KNOWN}."
            raise ComputeAIError(f"{job} has no model", detail, f"computeai models add $(computeai path {job})/FILE")
        self._site.create_workspace()
        self._shelves.of(project, to_write=True)  # before a long copy
        version = register.add(
            self._shelves.own, as_name(best[0].job.name) if name is None else name, *best, None, watcher
        )
        with suppress(OSError):
            registration.supersede(best[0].folder, str(version))
        version = self._shelves.own.amend(version, description=printable(description))
        if usage != ModelUsage():
            readiness.interface(self._shelves.own.path(version), usage, str(version), strict=True)
            version = self._shelves.own.amend(version, usage=usage)
        return self.publish(str(version), project, watcher=watcher) if project else self._item(version)
