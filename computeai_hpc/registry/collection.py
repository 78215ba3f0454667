"""List, inspect, copy and remove versions. Datasets, shared code and models have these methods in common."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import ClassVar

import msgspec

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common import files, log
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.errors import ComputeAIError, InputError, nearest, printable
from computeai_hpc.registry import export, in_use
from computeai_hpc.registry.contents import Contents, FileChange, VersionFiles, compare, describe_contents, index_files
from computeai_hpc.registry.sources import fetch
from computeai_hpc.spec.plan import qualified
from computeai_hpc.storage.versions import folders, manifest, purge
from computeai_hpc.storage.versions.draft import Draft
from computeai_hpc.storage.versions.manifest import FOLDER, ManifestEntry
from computeai_hpc.storage.versions.records import Kind, Lineage, ModelUsage, Version
from computeai_hpc.storage.versions.version_store import VersionStore

# Only this many of a version's files are looked for, to tell whether the version is whole.
_SAMPLE_TO_LIST = 100
_SAMPLE_TO_SHOW = 2000


class VersionInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A version as users see it."""

    name: str
    version: int
    path: str
    files: int
    size: int
    new_files: int
    new_size: int
    added: float
    source: str
    linked: bool
    description: str
    aliases: list[str]
    whole: bool
    purge_date: float | None
    warnings: list[str]
    lineage: Lineage | None = None
    metrics: dict[str, float | None] = {}
    project: str = ""
    author: str = ""
    was_there: bool = False  # `add` has found this version, and has made no other.

    @property
    def full_name(self) -> str:
        return qualified(self.project, self.name)

    @property
    def reference(self) -> str:
        return f"{self.full_name}@{self.version}"


class Collection:
    """The versions of one kind, the user's own and those of the user's projects.

    A reference is NAME, NAME@3 or NAME@ALIAS. A project's starts with "PROJECT:". All paths are full paths.
    """

    KIND: ClassVar[Kind]

    def __init__(self, site: Site) -> None:
        self._site = site

    @property
    def _stores(self) -> StoreResolver:
        return StoreResolver(self._site, self.KIND)

    def _get_store(self, version: Version) -> VersionStore:
        return self._stores.for_project(version.project)

    def _find(self, reference: str) -> Version:
        return self._stores.find(reference)

    def _start_draft(
        self,
        store: VersionStore,
        name: str,
        key: str,
        watcher: Watcher | None,
        fresh_for: float = 0,
        on_scratch: bool = False,
    ) -> Draft:
        store.check_name(name)
        self._site.create_workspace()
        return Draft(self._stores.for_project(store.project, to_write=True), name, key, watcher, fresh_for, on_scratch)

    def _report(self, version: Version, most: int | None = _SAMPLE_TO_LIST, by_content: bool = False) -> VersionInfo:
        """Describe a version, after looking for `most` of its files, or with None for all of them."""
        store = self._get_store(version)
        state = purge.examine(store, version, self._site.profile.purge_days, most, by_content)
        warnings = []
        if state.damage:
            warnings.append(f"{state.damage} Try: {state.fix}")
        if state.warning:
            warnings.append(state.warning)
        return VersionInfo(
            name=version.name,
            version=version.number,
            path=str(store.path(version)),
            files=version.files,
            size=version.size,
            new_files=version.new_files,
            new_size=version.new_size,
            added=version.time,
            source=version.source,
            linked=version.linked,
            description=version.description,
            aliases=[alias for alias, number in store.aliases(version.name).items() if number == version.number],
            whole=state.health.is_whole,
            purge_date=state.date,
            warnings=warnings,
            lineage=version.lineage,
            metrics=version.metrics,
            project=version.project,
            author=version.author,
        )

    def _read_entries(self, version: Version) -> Iterator[ManifestEntry]:
        listing = self._get_store(version).content(version) / manifest.NAME
        if not listing.exists():
            state = purge.examine(self._get_store(version), version, None, 1)
            raise ComputeAIError(f"{version} is not whole", state.damage or "", state.fix)
        return manifest.read(listing)

    def _list_latest(self) -> list[Version]:
        stores = self._stores
        return [version for store in (stores.own, *stores.shared) for version in store.all_latest()]

    @remote()
    def names(self) -> list[str]:
        return [qualified(version.project, version.name) for version in self._list_latest()]

    @remote()
    def all(self, name: str | None = None, every_version: bool = False) -> list[VersionInfo]:
        """Return the latest version of each name, or all versions of one name or of every name."""
        found = [self._find(name)] if name else self._list_latest()
        for latest in found:
            # A kill or a purge may have left the link to the latest version out of date.
            with log.on_error(f"the link to {latest} cannot be renewed", OSError):
                self._get_store(latest).publish(latest.name)
        most = None if name or every_version else 1
        reports = []
        for latest in found:
            reports += [
                self._report(version) for version in islice(self._get_store(latest).versions(latest.name), most)
            ]
        return reports

    @remote(once=True)
    def publish(
        self, reference: str, project: str, name: str | None = None, watcher: Watcher | None = None
    ) -> VersionInfo:
        """Give a project a copy of a version that stays whatever becomes of the original."""
        version = self._find(reference)
        source = self._get_store(version)
        target = self._stores.for_project(projects.checked_name(project), to_write=True)
        state = purge.examine(source, version, None, None)
        if state.damage:
            raise InputError(f"{version} is not whole", state.damage, state.fix)
        if name not in (None, version.name) and self.KIND == "code":
            raise InputError("code is imported by its name", fix="leave out --name")
        with self._start_draft(target, name or version.name, f"{version} {version.content}", watcher) as draft:
            folders.copy(draft, folders.walk(source.root(version), "", lambda _: False), str(version))
            kept = {key: getattr(version, key) for key in ("main", "description", "metrics", "price")}
            kept["usage"] = self._make_usage_for_members(version, project)
            # The author's environment is not the members', and its set-up lines would run as them.
            # A command may hold a token.
            lineage = version.lineage and msgspec.structs.replace(version.lineage, python=None, setup=[], command=[])
            return self._report(draft.commit(source=f"{version}, as published", lineage=lineage, **kept))

    def _make_usage_for_members(self, version: Version, project: str) -> ModelUsage:
        return version.usage

    @remote()
    def item(self, reference: str) -> VersionInfo:
        return self._report(self._find(reference), _SAMPLE_TO_SHOW)

    @remote()
    def check(self, reference: str, by_content: bool = False) -> VersionInfo:
        """Look for every file of a version. With `by_content`, compare their checksums too."""
        return self._report(self._find(reference), None, by_content)

    @remote()
    def contents(self, reference: str, file: str | None = None, rows: int = 5, encoding: str | None = None) -> Contents:
        """Summarise a version, with a preview of one file, or else of the first file of each kind."""
        version = self._find(reference)
        path = self._find_file(version, file) if file else None
        return describe_contents(self._get_store(version), version, path, rows, encoding)

    @remote()
    def file(self, reference: str, typed: str) -> str:
        """Return the path within a version of the file that the user has typed, or raise InputError."""
        return self._find_file(self._find(reference), typed)

    def _find_file(self, version: Version, typed: str) -> str:
        path = os.path.normpath(typed)
        if path.split("/")[0] in ("", "..") or not (self._get_store(version).root(version) / path).is_file():
            meant = nearest(path, (entry.path for entry in islice(self._read_entries(version), 2000)))
            fix = meant or f"computeai {self._get_store(version).command} show {version}"
            raise InputError(f'{version} has no file "{typed}"', fix=fix)
        return path

    @remote()
    def diff(self, before: str, after: str | None = None) -> list[FileChange]:
        """Compare two versions, or one version with the one before it."""
        new = self._find(after or before)
        old = self._find(before) if after else self._find_previous(new)
        return compare(self._index_files(old), self._index_files(new))

    def _find_previous(self, version: Version) -> Version:
        for other in self._get_store(version).versions(version.name):
            if other.number < version.number:
                return other
        raise InputError(f"{version} has no earlier version", fix="give two versions")

    def _index_files(self, version: Version) -> VersionFiles:
        return index_files(version, self._get_store(version).root(version), self._read_entries(version))

    @remote(downloads="version")
    def get(
        self,
        reference: str,
        folder: str,
        only: list[str] | None = None,
        force: bool = False,
        watcher: Watcher | None = None,
    ) -> list[str]:
        """Copy a version's files to a folder, and return their paths within that folder."""
        version = self._find(reference)
        entries = self._select_entries(version, only)
        export.copy_out(
            version, self._get_store(version).root(version), entries, Path(folder), force, ProgressMeter(watcher)
        )
        return [printable(entry.path) for entry in entries if entry.digest != FOLDER]

    def _select_entries(self, version: Version, only: list[str] | None) -> list[ManifestEntry]:
        entries = list(self._read_entries(version))
        if only:
            wanted = fetch.select([entry.path for entry in entries], only)
            entries = [entry for entry in entries if entry.path in wanted]
        if not entries:
            raise InputError(f"no file of {version} matches {', '.join(only or [])}", fix="check --only")
        return entries

    @remote()
    def listing(self, reference: str, only: list[str] | None) -> tuple[str, list[ManifestEntry]]:
        """Return a version's folder, and its files with their checksums, for a copy to another machine."""
        version = self._find(reference)
        root = self._get_store(version).root(version)
        entries = [
            entry._replace(digest=entry.digest or files.hash_file(root / entry.path))
            for entry in self._select_entries(version, only)
        ]
        return str(root), entries

    def _amend(self, reference: str, **changes: object) -> Version:
        version = self._find(reference)
        return self._stores.for_project(version.project, to_write=True).amend(version, **changes)

    @remote()
    def set_source(self, reference: str, source: str) -> VersionInfo:
        return self._report(self._amend(reference, source=printable(source)))

    @remote()
    def describe(self, reference: str, description: str) -> VersionInfo:
        return self._report(self._amend(reference, description=printable(description)))

    @remote(once=True)
    def alias(self, reference: str, alias: str, remove: bool = False) -> VersionInfo:
        """Point an alias at a version, or remove the alias."""
        if remove:
            reference = f"{reference.partition('@')[0]}@{alias}"
        version = self._find(reference)
        store = self._stores.for_project(version.project, to_write=True)
        store.set_alias(version.name, alias, None if remove else version.number)
        return self._report(version)

    @remote(once=True)
    def remove(self, reference: str, dry_run: bool = False, up_to: int | None = None) -> list[VersionInfo]:
        """Remove a version. A name alone stands for all of its versions, or for those `up_to` this number."""
        found = self._find(reference)
        store = self._get_store(found)
        versions = [found]
        # A job's name stands for one version of a model of another name.
        if "@" not in reference and self._stores.has(reference):
            versions = [version for version in store.versions(found.name) if not up_to or version.number <= up_to]
        self._check_removable(versions)
        reports = [self._report(version, 1) for version in versions]
        if not dry_run:
            for version in reversed(versions):
                store.remove(version)
        return reports

    def _check_removable(self, versions: list[Version]) -> None:
        users = in_use.find_users(self._site, self.KIND)
        for version in versions:
            if version.project and version.author != self._site.user:
                title = f"{version} was added by {version.author}, who alone can remove it"
                raise InputError(title, "Nothing was removed.")
            if jobs := users.get(str(version)):
                title = f"{version} is in use by {', '.join(jobs[:10])}"
                raise InputError(title, "Nothing was removed.", "again, once those jobs have ended")
