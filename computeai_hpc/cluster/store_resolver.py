"""The user's own shelf of one kind, and those of their projects."""

from contextlib import suppress
from functools import cached_property

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import FACTS_LIFETIME, Site
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.storage.versions.records import Kind, Version
from computeai_hpc.storage.versions.version_store import VersionStore


def within_reach(site: Site) -> list[str]:
    """The projects whose folders the user may read. Their parent is never listed: it may hold thousands."""
    names = set[str]()
    if site.profile.project_folder:
        from computeai_hpc.cluster import quota

        names = {*projects.group_names(), projects.chosen(site) or "", site.settings.defaults.project or ""}
        with suppress(ComputeAIError):
            if site.cluster().accounting:
                names |= set(quota.mine(quota.known(site, FACTS_LIFETIME)))
    return [name for name in [*sorted(names - {"", projects.SITE}), projects.SITE] if projects.readable(site, name)]


class StoreResolver:
    """A version is [PROJECT:]NAME[@VERSION]. With no project it is the user's own, or else the only one so named."""

    def __init__(self, site: Site, kind: Kind) -> None:
        self._site, self.kind = site, kind
        self.own = VersionStore(site.workspace, kind)

    def of(self, project: str | None, to_write: bool = False) -> VersionStore:
        if not project:
            return self.own
        project = projects.checked_name(project)
        return VersionStore(self._site.workspace, self.kind, (project, projects.folder(self._site, project, to_write)))

    @cached_property
    def shared(self) -> list[VersionStore]:
        return list(map(self.of, within_reach(self._site)))

    def holder(self, reference: str) -> tuple[VersionStore, str]:
        """And the reference within it."""
        project, _, rest = reference.strip().rpartition(":")
        name = rest.partition("@")[0]
        if project or self.own.latest(name):
            return self.of(project), rest
        found = [shelf for shelf in self.shared if shelf.latest(name)]
        if len(found) > 1:
            fix = " or ".join(f"{shelf.project}:{rest}" for shelf in found)
            raise InputError(f'several of your projects have a {self.own.noun} "{name}"', fix=fix)
        return (found or [self.own])[0], rest

    def has(self, reference: str) -> bool:
        shelf, rest = self.holder(reference)
        return shelf.latest(rest.partition("@")[0]) is not None

    def find(self, reference: str) -> Version:
        shelf, rest = self.holder(reference)
        return shelf.find(rest)
