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

_NOUNS = {"datasets": "dataset", "code": "shared module", "models": "model"}
_COMMANDS = {"datasets": "data", "code": "code", "models": "models"}
_NAME = re.compile(r"\w[\w.+=-]{0,63}")
_MOST_VERSIONS_OFFERED = 20


def as_name(text: str) -> str:
    """Return the text if it can be a name in the registry, and else the nearest name that can."""
    return text if _NAME.fullmatch(text) else slug(text, keep=".")


class VersionStore:
    """The datasets, the shared code or the models of one user or one project."""

    def __init__(self, workspace: Workspace, kind: Kind, shared: tuple[str, Path] | None = None) -> None:
        """Open the user's own store, or with `shared` a project's: that is its name, and our part of its folder."""
        self.kind = kind
        self.noun = _NOUNS[kind]
        self.command = _COMMANDS[kind]
        self.project, self._top = shared or ("", workspace.durable)
        self.is_on_scratch = kind == "datasets" and not shared
        self.records = self._top / "catalogue" / kind
        # The versions' files are in `store`, but for those of a hub's model, which are in `scratch_store`.
        self.scratch_store = (self._top if shared else workspace.root) / "store" / kind
        self.store = self.scratch_store if self.is_on_scratch else self._top / "store" / kind
        # This folder has a link to the latest version of each name.
        self.links = None if shared else {"datasets": workspace.datasets, "code": workspace.code}.get(kind)

    def make(self, folder: Path) -> None:
        """Make a folder of this store, which in a project's store is open to its members."""
        if self.project:
            files.make_shared(folder, self._top)
        else:
            folder.mkdir(parents=True, exist_ok=True)

    def check_name(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            detail = "A name has up to 64 letters, digits and . _ + = -, and starts with a letter or digit."
            raise InputError(f"{name!r} cannot be a {self.noun}'s name", detail, f"--name {as_name(name)}")

    def names(self) -> list[str]:
        """Return every name that has ever had a version."""
        return sorted(files.names_in(self.records))

    def _list_numbers(self, name: str) -> list[int]:
        """Return the numbers of a name's versions, newest first."""
        if not _NAME.fullmatch(name):
            return []
        records = [entry for entry in files.names_in(self.records / name) if re.fullmatch(r"[0-9]+\.json", entry)]
        return sorted((int(entry.removesuffix(".json")) for entry in records), reverse=True)

    def _locate_record(self, name: str, number: int) -> Path:
        return self.records / name / f"{number}.json"

    def _read(self, name: str, number: int) -> Version:
        path = self._locate_record(name, number)
        files.refuse_if_newer(path, FORMAT)
        version = files.read_if_whole(path, Version)
        if version is None:
            raise ComputeAIError(f"the record of {name}@{number} is damaged", fix=f"restore or delete {path}")
        return msgspec.structs.replace(version, project=self.project)

    def history(self, name: str) -> Iterator[Version]:
        """Return a name's versions, newest first, including those that were removed."""
        return (self._read(name, number) for number in self._list_numbers(name))

    def versions(self, name: str) -> Iterator[Version]:
        """Return a name's present versions, newest first."""
        return (version for version in self.history(name) if not version.removed)

    def latest(self, name: str) -> Version | None:
        return next(self.versions(name), None)

    def all_latest(self) -> list[Version]:
        """Return the latest version of each name that has one."""
        return list(filter(None, map(self.latest, self.names())))

    def find(self, reference: str) -> Version:
        """Find the version that NAME, NAME@3 or NAME@ALIAS means. Raises InputError if there is none."""
        name, at, label = reference.strip().partition("@")
        latest = self.latest(name)
        if latest is None:
            meant = nearest(name, (version.name for version in self.all_latest()))
            raise InputError(
                f'there is no {self.noun} "{qualified(self.project, name)}"',
                fix=meant or f"computeai {self.command} list",
            )
        if not at or label == "latest":
            return latest
        return self._find_by_label(name, label, latest)

    def _find_by_label(self, name: str, label: str, latest: Version) -> Version:
        """Find a version by its number or its alias."""
        aliases = self.aliases(name)
        digits = re.fullmatch(r"v?([0-9]{1,9})", label)
        number = int(digits[1]) if digits else aliases.get(label)
        versions = list(self.versions(name))
        for version in versions:
            if version.number == number:
                return version
        numbers = [str(version.number) for version in reversed(versions[:_MOST_VERSIONS_OFFERED])]
        raise InputError(f'{name} has no version "{label}"', f"It has: {', '.join([*numbers, *aliases])}.", str(latest))

    def content(self, version: Version) -> Path:
        """Return the folder that holds a version's manifest, its summary and its `root`."""
        store = self.scratch_store if version.hub_files else self.store
        return store / version.content

    def root(self, version: Version) -> Path:
        """Return the folder of a version's files."""
        return self.content(version) / "files"

    def path(self, version: Version) -> Path:
        """Return the path that a job is given: the dataset's folder, the module, or the model's file or folder."""
        return self.root(version) / version.main

    def pin(self, version: Version) -> Pin:
        """Return what a job's plan records in order to use exactly this version."""
        return Pin(
            name=version.name,
            version=version.number,
            entry=version.main or version.name,
            path=str(self.path(version)),
            linked=version.linked,
            project=self.project,
        )

    def commit(self, version: Version) -> Version:
        """Record a version under the next number. If a job's attempt has its model already, return that version."""
        self.make(self.records / version.name)
        while True:
            number = max(self._list_numbers(version.name), default=0) + 1
            if version.unasked and version.lineage:
                earlier = self.find_by_attempt(version.name, version.lineage.attempt)
                if earlier:
                    return earlier
            with suppress(FileExistsError):  # Another process has taken the number.
                version = msgspec.structs.replace(version, number=number, project=self.project)
                files.create(self._locate_record(version.name, number), version, shared=bool(self.project))
                return version

    def find_by_attempt(self, name: str, attempt: str) -> Version | None:
        """Return the version that was made from this attempt of a job, even if it has been removed."""
        for version in self.history(name):
            if version.lineage and version.lineage.attempt == attempt and not version.lineage.checkpoint_of:
                return version
        return None

    def amend(self, version: Version, **changes: object) -> Version:
        """Change a version's record. Its files never change."""
        changed = msgspec.structs.replace(version, **changes)
        files.replace(self._locate_record(version.name, version.number), changed, shared=bool(self.project))
        return changed

    def remove(self, version: Version) -> None:
        """Delete a version's files, aliases and link. Its record stays, marked as removed."""
        self._mark_removed(version)
        for alias, number in self.aliases(version.name).items():
            if number == version.number:
                self.set_alias(version.name, alias, None)
        self.publish(version.name)
        if self.links:
            link = self.links / self.pin(version).entry
            if link.is_symlink() and link.readlink() == self.path(version):
                link.unlink(missing_ok=True)
        files.delete_tree(self.content(version))

    def _mark_removed(self, version: Version) -> None:
        try:
            self.amend(version, removed=True)
        except OSError as error:
            if error.errno not in files.FULL:
                raise
            files.delete_tree(self.content(version))  # This makes room for the record.
            self.amend(version, removed=True)

    def aliases(self, name: str) -> dict[str, int]:
        """Return the number of the version that each of a name's aliases stands for."""
        aliases = {}
        for entry in sorted(files.names_in(self.records / name)):
            if entry.startswith("@") and (number := files.read(self.records / name / entry, int)):
                aliases[entry.removeprefix("@")] = number
        return aliases

    def set_alias(self, name: str, alias: str, number: int | None) -> None:
        """Point an alias at a version, or with None remove the alias."""
        if not re.fullmatch(r"(?!v?[0-9]+$|latest$)\w[\w.-]{0,63}", alias):
            detail = "An alias is a word, other than latest or a version's number."
            raise InputError(f'"{alias}" cannot be an alias', detail, "prod")
        path = self.records / name / f"@{alias}"
        if number is None:
            path.unlink(missing_ok=True)
        else:
            files.replace(path, number, shared=bool(self.project))

    def _is_our_link(self, link: Path) -> bool:
        return link.is_symlink() and link.readlink().is_relative_to(self.store)

    def check_free(self, entry: str) -> None:
        """Raise InputError if something of the user's own stands where this link would go."""
        if self.links and os.path.lexists(self.links / entry) and not self._is_our_link(self.links / entry):
            raise InputError(f"{self.links / entry} was put there by hand", fix="another --name, or move that away")

    def publish(self, name: str) -> None:
        """Point the name's link at its latest version, and do so again if a later version has come meanwhile."""
        while self.links and (latest := self.latest(name)):
            link = self.links / self.pin(latest).entry
            target = self.path(latest)
            if os.path.lexists(link) and (not self._is_our_link(link) or link.readlink() == target):
                return
            self.links.mkdir(parents=True, exist_ok=True)
            with files.draft(link) as temporary:
                temporary.symlink_to(target)
                temporary.replace(link)
