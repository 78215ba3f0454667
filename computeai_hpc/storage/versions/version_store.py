"""The versions of one kind of thing.

A version exists from the moment that its record does. Records are on durable storage even where the files
are not, so that a purge cannot take a dataset without a trace.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError, nearest
from computeai_hpc.spec.job import slug
from computeai_hpc.spec.plan import Pin, qualified
from computeai_hpc.storage.versions.records import FORMAT, Kind, Version
from computeai_hpc.storage.workspace.layout import Workspace

_WORDS = {"datasets": ("dataset", "data"), "code": ("shared module", "code"), "models": ("model", "models")}
_NAME = re.compile(r"\w[\w.+=-]{0,63}")


def as_name(text: str) -> str:
    return text if _NAME.fullmatch(text) else slug(text, keep=".")


class VersionStore:
    def __init__(self, workspace: Workspace, kind: Kind, shared: tuple[str, Path] | None = None) -> None:
        """`shared` is a project, and our part of its folder."""
        self.kind = kind
        self.noun, self.command = _WORDS[kind]
        self.project, self._top = shared or ("", workspace.durable)
        self.records = self._top / "catalogue" / kind
        self.store = (workspace.root if kind == "datasets" and not shared else self._top) / "store" / kind
        self.scratch_store = self.store if shared else workspace.root / "store" / kind
        self.links = None if shared else {"datasets": workspace.datasets, "code": workspace.code}.get(kind)

    def make(self, folder: Path) -> None:
        if self.project:
            files.make_shared(folder, self._top)
        else:
            folder.mkdir(parents=True, exist_ok=True)

    def check_name(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            detail = "A name has up to 64 letters, digits and . _ + = -, and starts with a letter or digit."
            raise InputError(f"{name!r} cannot be a {self.noun}'s name", detail, f"--name {as_name(name)}")

    def names(self) -> list[str]:
        return sorted(files.names_in(self.records))

    def _numbers(self, name: str) -> list[int]:
        entries = files.names_in(self.records / name) if _NAME.fullmatch(name) else []
        return sorted((int(entry[:-5]) for entry in entries if re.fullmatch(r"[0-9]+\.json", entry)), reverse=True)

    def _record(self, name: str, number: int) -> Path:
        return self.records / name / f"{number}.json"

    def _read(self, name: str, number: int) -> Version:
        path = self._record(name, number)
        files.refuse_if_newer(path, FORMAT)
        if (version := files.read_if_whole(path, Version)) is None:
            raise ComputeAIError(f"the record of {name}@{number} is damaged", fix=f"restore or delete {path}")
        return msgspec.structs.replace(version, project=self.project)

    def history(self, name: str) -> Iterator[Version]:
        """Newest first, the removed ones too."""
        return (self._read(name, number) for number in self._numbers(name))

    def versions(self, name: str) -> Iterator[Version]:
        return (version for version in self.history(name) if not version.removed)

    def latest(self, name: str) -> Version | None:
        return next(self.versions(name), None)

    def all_latest(self) -> list[Version]:
        return [version for name in self.names() if (version := self.latest(name))]

    def find(self, reference: str) -> Version:
        """NAME, NAME@3 or NAME@ALIAS."""
        name, at, which = reference.strip().partition("@")
        if (latest := self.latest(name)) is None:
            meant = nearest(name, (version.name for version in self.all_latest()))
            raise InputError(
                f'there is no {self.noun} "{qualified(self.project, name)}"',
                fix=meant or f"computeai {self.command} list",
            )
        if not at or which == "latest":
            return latest
        aliases = self.aliases(name)
        number = int(found[1]) if (found := re.fullmatch(r"v?([0-9]{1,9})", which)) else aliases.get(which)
        known = list(self.versions(name))
        if version := next((version for version in known if version.number == number), None):
            return version
        choices = ", ".join([*(str(version.number) for version in reversed(known[:20])), *aliases])
        raise InputError(f'{name} has no version "{which}"', f"It has: {choices}.", str(latest))

    def content(self, version: Version) -> Path:
        store = self.scratch_store if version.hub_files else self.store
        return store / version.content

    def root(self, version: Version) -> Path:
        return self.content(version) / "files"

    def path(self, version: Version) -> Path:
        return self.root(version) / version.main

    def pin(self, version: Version) -> Pin:
        entry, path = version.main or version.name, str(self.path(version))
        return Pin(
            name=version.name,
            version=version.number,
            entry=entry,
            path=path,
            linked=version.linked,
            project=self.project,
        )

    def commit(self, version: Version) -> Version:
        """Under the next number; or the earlier version, if one is of the same attempt of a job."""
        self.make(self.records / version.name)
        while True:
            number = max(self._numbers(version.name), default=0) + 1
            if version.unasked and version.lineage and (twin := self.of_attempt(version.name, version.lineage.attempt)):
                return twin
            with suppress(FileExistsError):  # another add took the number
                version = msgspec.structs.replace(version, number=number, project=self.project)
                files.create(self._record(version.name, number), version, bool(self.project))
                return version

    def of_attempt(self, name: str, attempt: str) -> Version | None:
        return next((v for v in self.history(name) if v.lineage and v.lineage.attempt == attempt), None)

    def amend(self, version: Version, **changes: object) -> Version:
        """What is said about it. Its files never change."""
        changed = msgspec.structs.replace(version, **changes)
        files.replace(self._record(version.name, version.number), changed, bool(self.project))
        return changed

    def remove(self, version: Version) -> None:
        try:
            self.amend(version, removed=True)
        except OSError as error:
            if error.errno not in files.FULL:
                raise
            files.delete_tree(self.content(version))  # which makes room for the record
            self.amend(version, removed=True)
        for alias, number in self.aliases(version.name).items():
            if number == version.number:
                self.set_alias(version.name, alias, None)
        self.publish(version.name)
        link = self.links and self.links / self.pin(version).entry
        if link and link.is_symlink() and link.readlink() == self.path(version):
            link.unlink(missing_ok=True)
        files.delete_tree(self.content(version))

    def aliases(self, name: str) -> dict[str, int]:
        entries = sorted(entry for entry in files.names_in(self.records / name) if entry.startswith("@"))
        return {entry[1:]: number for entry in entries if (number := files.read(self.records / name / entry, int))}

    def set_alias(self, name: str, alias: str, number: int | None) -> None:
        if not re.fullmatch(r"(?!v?[0-9]+$|latest$)\w[\w.-]{0,63}", alias):
            detail = "An alias is a word, other than latest or a version's number."
            raise InputError(f'"{alias}" cannot be an alias', detail, "prod")
        path = self.records / name / f"@{alias}"
        if number is None:
            path.unlink(missing_ok=True)
        else:
            files.replace(path, number, bool(self.project))

    def _is_ours(self, link: Path) -> bool:
        return link.is_symlink() and link.readlink().is_relative_to(self.store)

    def check_free(self, entry: str) -> None:
        if self.links and os.path.lexists(self.links / entry) and not self._is_ours(self.links / entry):
            raise InputError(f"{self.links / entry} was put there by hand", fix="another --name, or move that away")

    def publish(self, name: str) -> None:
        """Point the name's link at its latest version; again, if a later one has come meanwhile."""
        while self.links and (latest := self.latest(name)):
            link, target = self.links / self.pin(latest).entry, self.path(latest)
            if os.path.lexists(link) and (not self._is_ours(link) or link.readlink() == target):
                return
            self.links.mkdir(parents=True, exist_ok=True)
            with files.draft(link) as temporary:
                temporary.symlink_to(target)
                temporary.replace(link)
