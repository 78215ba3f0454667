"""What datasets, shared code and models have in common."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import ClassVar, Literal

import msgspec

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common import files
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.errors import ComputeAIError, InputError, nearest, printable
from computeai_hpc.registry import export, in_use
from computeai_hpc.registry.sources import fetch
from computeai_hpc.spec.plan import qualified
from computeai_hpc.storage.file_formats import preview
from computeai_hpc.storage.file_formats.preview import Preview
from computeai_hpc.storage.versions import folders, manifest, purge, summary
from computeai_hpc.storage.versions.draft import Draft
from computeai_hpc.storage.versions.manifest import FOLDER, ManifestEntry
from computeai_hpc.storage.versions.records import Kind, Lineage, Version
from computeai_hpc.storage.versions.version_store import VersionStore

_SAMPLE_TO_LIST, _SAMPLE_TO_SHOW = 100, 2000
_FIRST_FILES, _MOST_PREVIEWS = 12, 8
Texts = list[str]


class VersionInfo(msgspec.Struct, frozen=True, kw_only=True):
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
    aliases: Texts
    whole: bool
    purge_date: float | None
    warnings: Texts
    lineage: Lineage | None = None
    metrics: dict[str, float | None] = {}
    project: str = ""
    author: str = ""

    @property
    def full_name(self) -> str:
        return qualified(self.project, self.name)

    @property
    def reference(self) -> str:
        return f"{self.full_name}@{self.version}"


class FileLine(msgspec.Struct, frozen=True):
    path: str
    size: int


class Contents(msgspec.Struct, frozen=True, kw_only=True):
    versions: list[int]
    first_files: list[FileLine]
    kinds: dict[str, int]  # how many files have each extension
    classes: dict[str, dict[str, int]]
    previews: list[Preview]


class FileChange(msgspec.Struct, frozen=True):
    change: Literal["added", "removed", "changed"]
    path: str
    size_before: int | None
    size_after: int | None


Items = list[VersionInfo]
Changes = list[FileChange]


def _text(raw: bytes) -> str:
    return printable(os.fsdecode(raw))


class Collection:
    """A version is given as NAME, NAME@3 or NAME@ALIAS, and a project's after "PROJECT:". Paths are full ones."""

    KIND: ClassVar[Kind]

    def __init__(self, site: Site) -> None:
        self._site = site

    @property
    def _shelves(self) -> StoreResolver:
        return StoreResolver(self._site, self.KIND)

    def _at(self, version: Version) -> VersionStore:
        return self._shelves.of(version.project)

    def _find(self, reference: str) -> Version:
        return self._shelves.find(reference)

    def _draft(
        self,
        shelf: VersionStore,
        name: str,
        key: str,
        watcher: Watcher | None,
        fresh_for: float = 0,
        on_scratch: bool = False,
    ) -> Draft:
        shelf.check_name(name)
        self._site.create_workspace()
        return Draft(self._shelves.of(shelf.project, to_write=True), name, key, watcher, fresh_for, on_scratch)

    def _item(self, version: Version, most: int | None = _SAMPLE_TO_LIST, by_content: bool = False) -> VersionInfo:
        shelf = self._at(version)
        state = purge.examine(shelf, version, self._site.profile.purge_days, most, by_content)
        return VersionInfo(
            name=version.name,
            version=version.number,
            path=str(shelf.path(version)),
            files=version.files,
            size=version.size,
            new_files=version.new_files,
            new_size=version.new_size,
            added=version.time,
            source=version.source,
            linked=version.linked,
            description=version.description,
            aliases=[alias for alias, number in shelf.aliases(version.name).items() if number == version.number],
            whole=state.health.is_whole,
            purge_date=state.date,
            warnings=list(filter(None, (state.damage and f"{state.damage} Try: {state.fix}", state.warning))),
            lineage=version.lineage,
            metrics=version.metrics,
            project=version.project,
            author=version.author,
        )

    def _entries(self, version: Version) -> Iterator[ManifestEntry]:
        listing = self._at(version).content(version) / manifest.NAME
        if not listing.exists():
            state = purge.examine(self._at(version), version, None, 1)
            raise ComputeAIError(f"{version} is not whole", state.damage or "", state.fix)
        return manifest.read(listing)

    def _latest(self) -> list[Version]:
        shelves = self._shelves
        return [version for shelf in (shelves.own, *shelves.shared) for version in shelf.all_latest()]

    @remote()
    def names(self) -> Texts:
        return [qualified(version.project, version.name) for version in self._latest()]

    @remote()
    def all(self, name: str | None = None, every_version: bool = False) -> Items:
        found = [self._find(name)] if name else self._latest()
        for latest in found:
            with suppress(OSError):  # a kill, or a purge, may have left its link behind
                self._at(latest).publish(latest.name)
        most = None if name or every_version else 1
        return [self._item(version) for one in found for version in islice(self._at(one).versions(one.name), most)]

    @remote(once=True)
    def publish(
        self, reference: str, project: str, name: str | None = None, watcher: Watcher | None = None
    ) -> VersionInfo:
        """A copy that is the project's own, whatever becomes of the original."""
        version = self._find(reference)
        source, target = self._at(version), self._shelves.of(projects.checked_name(project), to_write=True)
        if (state := purge.examine(source, version, None, None)).damage:
            raise InputError(f"{version} is not whole", state.damage, state.fix)
        if name not in (None, version.name) and self.KIND == "code":
            raise InputError("code is imported by its name", fix="leave out --name")
        with self._draft(target, name or version.name, f"{version} {version.content}", watcher) as draft:
            folders.copy(draft, folders.walk(source.root(version), "", lambda _: False), str(version))
            said = {key: getattr(version, key) for key in ("main", "description", "metrics", "usage", "price")}
            # The author's environment is not the members', and its set-up lines would run as them.
            # A command may hold a token.
            lineage = version.lineage and msgspec.structs.replace(version.lineage, python=None, setup=[], command=[])
            return self._item(draft.commit(source=f"{version}, as published", lineage=lineage, **said))

    @remote()
    def item(self, reference: str) -> VersionInfo:
        return self._item(self._find(reference), _SAMPLE_TO_SHOW)

    @remote()
    def check(self, reference: str, by_content: bool = False) -> VersionInfo:
        return self._item(self._find(reference), None, by_content)

    @remote()
    def contents(self, reference: str, file: str | None = None, rows: int = 5, encoding: str | None = None) -> Contents:
        shelf = self._at(version := self._find(reference))
        content, root = shelf.content(version), shelf.root(version)
        counted = files.read_if_whole(content / summary.NAME, summary.Summary) or summary.Summary()
        chosen = [self._file(version, file)] if file else [os.fsdecode(kind.first) for kind in counted.kinds]
        made = (preview.preview_file(root / path, path, rows, encoding) for path in chosen)
        previews = list(islice(filter(None, made), _MOST_PREVIEWS))
        if file and not previews:
            raise InputError(f"there is no preview of such a file as {file}", fix=f"less {root / chosen[0]}")
        first = islice(manifest.read(content / manifest.NAME), _FIRST_FILES)
        return Contents(
            versions=sorted(other.number for other in shelf.versions(version.name)),
            first_files=[
                FileLine(printable(entry.path) + "/" * (entry.digest == FOLDER), entry.size) for entry in first
            ],
            kinds={kind.extension: kind.files for kind in counted.kinds},
            classes={_text(top) or ".": {_text(name): n for name, n in counts} for top, counts in counted.classes},
            previews=previews,
        )

    @remote()
    def file(self, reference: str, typed: str) -> str:
        return self._file(self._find(reference), typed)

    def _file(self, version: Version, typed: str) -> str:
        path = os.path.normpath(typed)
        if path.split("/")[0] in ("", "..") or not (self._at(version).root(version) / path).is_file():
            meant = nearest(path, (entry.path for entry in islice(self._entries(version), 2000)))
            raise InputError(
                f'{version} has no file "{typed}"', fix=meant or f"computeai {self._at(version).command} show {version}"
            )
        return path

    @remote()
    def diff(self, before: str, after: str | None = None) -> Changes:
        """With one version, against the one before it."""
        new = self._find(after or before)
        earlier = (version for version in self._at(new).versions(new.name) if version.number < new.number)
        if (old := self._find(before) if after else next(earlier, None)) is None:
            raise InputError(f"{new} has no earlier version", fix="give two versions")
        left, right = ({entry.path: entry for entry in self._entries(v) if entry.digest != FOLDER} for v in (old, new))
        changes = []
        for path in sorted(left.keys() | right.keys()):
            was, now = left.get(path), right.get(path)
            if not (was and now and self._is_same(old, was, new, now)):
                kind: Literal["added", "removed", "changed"] = (
                    "changed" if was and now else "added" if now else "removed"
                )
                changes.append(FileChange(kind, printable(path), was.size if was else None, now.size if now else None))
        return changes

    def _is_same(self, old: Version, was: ManifestEntry, new: Version, now: ManifestEntry) -> bool:
        if was.size != now.size or (old.linked and new.linked and old.source == new.source):
            return (was.size, was.stamp) == (now.size, now.stamp)
        pairs = ((old, was), (new, now))
        first, second = (e.digest or files.digest_of(self._at(v).root(v) / e.path) for v, e in pairs)
        return first == second

    @remote(downloads="folder")
    def get(
        self,
        reference: str,
        folder: str,
        only: Texts | None = None,
        force: bool = False,
        watcher: Watcher | None = None,
    ) -> Texts:
        """The paths of the files, within `folder`."""
        version = self._find(reference)
        entries = self._matching(version, only)
        export.copy_out(version, self._at(version).root(version), entries, Path(folder), force, ProgressMeter(watcher))
        return [printable(entry.path) for entry in entries if entry.digest != FOLDER]

    def _matching(self, version: Version, only: Texts | None) -> list[ManifestEntry]:
        entries = list(self._entries(version))
        if only:
            wanted = fetch.select([entry.path for entry in entries], only)
            entries = [entry for entry in entries if entry.path in wanted]
        if not entries:
            raise InputError(f"no file of {version} matches {', '.join(only or [])}", fix="check --only")
        return entries

    @remote()
    def listing(self, reference: str, only: Texts | None) -> tuple[str, list[ManifestEntry]]:
        """Its folder, and its files with their checksums, for a copy to another machine."""
        root = self._at(version := self._find(reference)).root(version)
        entries = self._matching(version, only)
        return str(root), [e if e.digest else e._replace(digest=files.digest_of(root / e.path)) for e in entries]

    def _amend(self, reference: str, **changes: object) -> Version:
        version = self._find(reference)
        return self._shelves.of(version.project, to_write=True).amend(version, **changes)

    @remote()
    def set_source(self, reference: str, source: str) -> VersionInfo:
        return self._item(self._amend(reference, source=printable(source)))

    @remote()
    def describe(self, reference: str, description: str) -> VersionInfo:
        return self._item(self._amend(reference, description=printable(description)))

    @remote(once=True)
    def alias(self, reference: str, alias: str, remove: bool = False) -> VersionInfo:
        version = self._find(f"{reference.partition('@')[0]}@{alias}" if remove else reference)
        self._shelves.of(version.project, to_write=True).set_alias(
            version.name, alias, None if remove else version.number
        )
        return self._item(version)

    @remote(once=True)
    def remove(self, reference: str, dry_run: bool = False, up_to: int | None = None) -> Items:
        """A name alone is all of its versions, or those `up_to` this number."""
        shelf = self._at(found := self._find(reference))
        doomed = (
            [found] if "@" in reference else [v for v in shelf.versions(found.name) if v.number <= (up_to or v.number)]
        )
        users = in_use.users(self._site, self.KIND)
        for version in doomed:
            if version.project and version.author != self._site.user:
                raise InputError(
                    f"{version} was added by {version.author}, who alone can remove it", "Nothing was removed."
                )
            if jobs := users.get(str(version)):
                raise InputError(
                    f"{version} is in use by {', '.join(jobs[:10])}", "Nothing was removed.", "again once it has ended"
                )
        items = [self._item(version, 1) for version in doomed]
        for version in () if dry_run else reversed(doomed):
            shelf.remove(version)
        return items
