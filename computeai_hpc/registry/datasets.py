"""Add and edit datasets."""

import os
from itertools import islice
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.common.progress import Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.common.text import is_url
from computeai_hpc.errors import ComputeAIError, InputError, printable
from computeai_hpc.registry.collection import Collection, VersionInfo
from computeai_hpc.registry.sources import fetch
from computeai_hpc.storage.versions import folders, manifest, purge


def _check_open(path: Path, store: Path, project: str) -> None:
    """Linked files keep their own permissions."""
    group, sample = store.stat().st_gid, islice(path.rglob("*"), 1000)
    for one, needs in (
        *((above, 0o1) for above in path.parents),
        *((p, 0o5 if p.is_dir() else 0o4) for p in (path, *sample)),
    ):
        found = one.stat()
        if (found.st_mode >> 3 if found.st_gid == group else found.st_mode) & needs != needs:
            raise InputError(f"the members of {project} cannot read {one}", fix="leave out --link, or open it to them")


class Datasets(Collection):
    KIND = "datasets"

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
        name = fetch.name_for(source) if name is None else name
        (shelf := self._shelves.of(project)).check_free(name)
        if link and (only or is_url(source)):
            raise InputError("--link takes a whole file or folder that is on the cluster", fix="leave out --link")
        key = f"{fetch.key_of(source)} {extract} {link} {only}"
        # A file that is about to be purged is not shared: whoever adds it again wants it for longer.
        with self._draft(shelf, name, key, watcher, purge.fresh_for(self._site.profile.purge_days)) as draft:
            elsewhere = None
            if link:
                path = Path(source).resolve()
                if shelf.project:
                    _check_open(path, shelf.store, shelf.project)
                elsewhere = path if path.is_dir() else None
                folders.refer(
                    draft, fetch.walk(self._site, path, "" if elsewhere else Path(source).name), not elsewhere
                )
            else:
                source = fetch.fill(self._site, draft, source, extract, only or [])
            version = draft.commit(elsewhere, source=printable(source), linked=link, description=printable(description))
        return self._item(version)

    @remote(once=True, uploads={"put": "dataset_edits"})
    def edit(
        self, reference: str, put: list[tuple[str, str]], remove: list[str], watcher: Watcher | None = None
    ) -> VersionInfo:
        """`put` has sources, each with its path in the dataset."""
        base = self._find(reference)
        if not put and not remove:
            raise InputError("there is nothing to add or remove")
        if base.linked:
            fix = f"edit them there, then: computeai data add --link {base.source} --name {base.name}"
            raise InputError(f"the files of {base} are not ours to change", f"They are in {base.source}.", fix)
        entries, found, removed = list(self._entries(base)), [], set[str]()
        for pattern in remove:
            if not (matching := fetch.select([entry.path for entry in entries], [pattern])):
                raise InputError(f'nothing in {base} matches "{pattern}"', fix=f"computeai data show {base}")
            removed |= matching
        for source, typed in put:
            inner = os.path.normpath(os.path.join(typed, os.path.basename(source)) if typed.endswith("/") else typed)
            if inner.split("/")[0] in ("", "..") or (inner == "." and not os.path.isdir(source)):
                raise InputError(f'"{typed}" is not a path inside the dataset', fix=f"--add {source}=folder/name")
            if os.path.isfile(source) and (self._at(base).root(base) / inner).is_dir():
                raise InputError(f'"{typed}" is a folder in {base}', fix=f"--add {source}={inner}/")
            found += fetch.walk(self._site, fetch.existing(source), "" if inner == "." else inner)
        replaced, root = {item.path for item in found}, self._at(base).root(base)
        stored = root, (self._at(base).content(base) / manifest.NAME).stat().st_mtime
        with self._draft(self._at(base), base.name, f"{base} {put} {remove}", watcher) as draft:
            draft.meter.begin("linking", base.size)
            kept = [e for e in entries if e.path not in replaced and e.path not in removed]
            for entry in (entry for entry in kept if entry.is_file and not draft.carry(entry, stored)):
                path = root / entry.path
                if not path.exists() or files.digest_of(path) != entry.digest:
                    raise ComputeAIError(
                        f"{entry.path} of {base} is missing or altered", fix="--remove or --add that file too"
                    )
                draft.copy(entry.path, str(path), path.stat())
            folders.copy(draft, found, "what is to be added")
            for entry in (entry for entry in kept if not entry.is_file):
                draft.carry(entry)
            version = draft.commit(source=f"an edit of {base}", description=base.description)
        item = self._item(version)
        if passed := [
            str(other) for other in self._at(base).versions(base.name) if base.number < other.number < item.version
        ]:
            item.warnings.append(f"It was made from {base}, so it lacks what {', '.join(passed[:5])} changed.")
        return item
