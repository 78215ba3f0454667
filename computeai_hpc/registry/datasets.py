"""Add and edit datasets."""

import os
from itertools import islice
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.common.progress import Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.common.text import is_url
from computeai_hpc.errors import ComputeAIError, InputError, printable
from computeai_hpc.jobs.submission import registration
from computeai_hpc.registry.collection import Collection, VersionInfo
from computeai_hpc.registry.sources import fetch
from computeai_hpc.storage.versions import folders, manifest, purge
from computeai_hpc.storage.versions.draft import Draft
from computeai_hpc.storage.versions.manifest import ManifestEntry
from computeai_hpc.storage.versions.records import Version
from computeai_hpc.storage.versions.version_store import VersionStore

_ENTER = 0o1
_READ = 0o4


def _check_readable_by_members(path: Path, store: Path, project: str) -> None:
    """Refuse to link files that a project's members cannot read. Linked files keep their own permissions."""
    group = store.stat().st_gid
    needs = dict.fromkeys(path.parents, _ENTER)
    for inside in (path, *islice(path.rglob("*"), 1000)):
        needs[inside] = _READ | _ENTER if inside.is_dir() else _READ
    for place, needed in needs.items():
        status = place.stat()
        allowed = status.st_mode >> 3 if status.st_gid == group else status.st_mode
        if allowed & needed != needed:
            fix = "leave out --link, or open that path to the members"
            raise InputError(f"the members of {project} cannot read {place}", fix=fix)


def _select_removed(base: Version, entries: list[ManifestEntry], patterns: list[str]) -> set[str]:
    paths = [entry.path for entry in entries]
    removed = set()
    for pattern in patterns:
        matching = fetch.select(paths, [pattern])
        if not matching:
            raise InputError(f'nothing in {base} matches "{pattern}"', fix=f"computeai data show {base}")
        removed |= matching
    return removed


def _choose_target(base: Version, root: Path, source: str, typed: str) -> str:
    """Return the path in the dataset at which a source is put. The dataset's top is ""."""
    target = os.path.join(typed, os.path.basename(source)) if typed.endswith("/") else typed
    target = os.path.normpath(target)
    if target.split("/")[0] in ("", "..") or (target == "." and not os.path.isdir(source)):
        raise InputError(f'"{typed}" is not a path inside the dataset', fix=f"--add {source}=folder/name")
    if os.path.isfile(source) and (root / target).is_dir():
        raise InputError(f'"{typed}" is a folder in {base}', fix=f"--add {source}={target}/")
    return "" if target == "." else target


def _carry_files(draft: Draft, base: Version, kept: list[ManifestEntry], root: Path, sealed: float) -> None:
    """Put the files that an edit keeps into the draft, by hard links where that is possible."""
    for entry in kept:
        if not entry.is_file or draft.carry(entry, (root, sealed)):
            continue
        path = root / entry.path
        if not path.exists() or files.hash_file(path) != entry.digest:
            raise ComputeAIError(f"{entry.path} of {base} is missing or altered", fix="--remove or --add that file too")
        draft.copy(entry.path, str(path), path.stat())


class Datasets(Collection):
    KIND = "datasets"

    def _find(self, reference: str) -> Version:
        registration.catch_up(self._site, patient=True)  # An `infer` job may have left its version to be made.
        return super()._find(reference)

    def _list_latest(self) -> list[Version]:
        registration.catch_up(self._site, patient=True)
        return super()._list_latest()

    @remote(once=True, uploads={"source": "new_dataset"})
    def add(
        self,
        source: str,
        name: str | None = None,
        *,
        extract: bool = True,
        link: bool = False,
        only: list[str] | None = None,
        description: str = "",
        project: str | None = None,
        watcher: Watcher | None = None,
    ) -> VersionInfo:
        """Add a path, an archive, a URL or a hub's dataset as a new version. With `link`, nothing is copied."""
        if name is None:
            name = fetch.suggest_name(source)
        store = self._stores.for_project(project)
        store.check_free(name)
        if link and (only or is_url(source)):
            raise InputError("--link takes a whole file or folder that is on the cluster", fix="leave out --link")
        key = f"{fetch.make_resume_key(source)} {extract} {link} {only}"
        # A file that is about to be purged is not shared: whoever adds it again wants it for longer.
        fresh_for = purge.fresh_for(self._site.profile.purge_days)
        with self._start_draft(store, name, key, watcher, fresh_for) as draft:
            linked_folder = None
            if link:
                linked_folder = self._link(draft, store, Path(source))
            else:
                source = fetch.fill(self._site, draft, source, extract, only or [])
            version = draft.commit(
                linked_folder, source=printable(source), linked=link, description=printable(description)
            )
        return self._report(version)

    def _link(self, draft: Draft, store: VersionStore, source: Path) -> Path | None:
        """List files in the draft that stay where they are. Return their folder, or None for a single file."""
        path = source.resolve()
        if store.project:
            _check_readable_by_members(path, store.store, store.project)
        if path.is_dir():
            folders.refer(draft, fetch.walk(self._site, path, ""), False)
            return path
        folders.refer(draft, fetch.walk(self._site, path, source.name), True)
        return None

    @remote(once=True, uploads={"put": "dataset_edits"})
    def edit(
        self, reference: str, put: list[tuple[str, str]], remove: list[str], watcher: Watcher | None = None
    ) -> VersionInfo:
        """Make a new version with some files added, replaced or removed. `put` has sources, each with its target."""
        base = self._find(reference)
        if not put and not remove:
            raise InputError("there is nothing to add or remove")
        if base.linked:
            fix = f"edit them there, then: computeai data add --link {base.source} --name {base.name}"
            raise InputError(f"the files of {base} are not ours to change", f"They are in {base.source}.", fix)
        version = self._commit_edit(base, put, remove, watcher)
        report = self._report(version)
        versions = self._get_store(base).versions(base.name)
        skipped = [str(other) for other in versions if base.number < other.number < version.number]
        if skipped:
            report.warnings.append(f"It was made from {base}, so it lacks what {', '.join(skipped[:5])} changed.")
        return report

    def _commit_edit(
        self, base: Version, put: list[tuple[str, str]], remove: list[str], watcher: Watcher | None
    ) -> Version:
        store = self._get_store(base)
        root = store.root(base)
        entries = list(self._read_entries(base))
        dropped = _select_removed(base, entries, remove)
        added = []
        for source, typed in put:
            target = _choose_target(base, root, source, typed)
            added += fetch.walk(self._site, fetch.check_exists(source), target)
        dropped.update(file.path for file in added)
        kept = [entry for entry in entries if entry.path not in dropped]
        sealed = (store.content(base) / manifest.NAME).stat().st_mtime
        with self._start_draft(store, base.name, f"{base} {put} {remove}", watcher) as draft:
            draft.meter.begin("linking", base.size)
            _carry_files(draft, base, kept, root, sealed)
            folders.copy(draft, added, "what is to be added")
            for entry in kept:
                if not entry.is_file:
                    draft.carry(entry)
            return draft.commit(source=f"an edit of {base}", description=base.description)
