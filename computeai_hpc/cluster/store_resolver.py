"""Find a dataset, model or piece of code in the user's own store, or in the stores of their projects."""

from functools import cached_property

from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import FACTS_LIFETIME, Site
from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.storage.versions.records import Kind, Version
from computeai_hpc.storage.versions.version_store import VersionStore


def list_readable_projects(site: Site) -> list[str]:
    """Return the projects whose folders the user may read, and last the site's catalogue."""
    names = sorted(_guess_projects(site) - {"", projects.SITE})
    return [name for name in (*names, projects.SITE) if projects.readable(site, name)]


def _guess_projects(site: Site) -> set[str]:
    """Return the user's Unix groups and Slurm accounts. The folder of all projects is too large to be listed."""
    if not site.profile.project_folder:
        return set()
    from computeai_hpc.cluster import quota

    names = {*projects.list_unix_groups(), projects.chosen(site) or "", site.settings.defaults.project or ""}
    with log.on_error("cannot ask Slurm for the user's projects", ComputeAIError):
        if site.cluster().accounting:
            names.update(quota.list_own_accounts(quota.read_associations(site, FACTS_LIFETIME)))
    return names


class StoreResolver:
    """Resolves [PROJECT:]NAME[@VERSION]. With no project, a name is the user's own, or else that of one project."""

    def __init__(self, site: Site, kind: Kind) -> None:
        self._site = site
        self.kind = kind
        self.own = VersionStore(site.workspace, kind)

    def for_project(self, project: str | None, to_write: bool = False) -> VersionStore:
        """Return a project's store, or with no project the user's own."""
        if not project:
            return self.own
        project = projects.checked_name(project)
        folder = projects.folder(self._site, project, to_write)
        return VersionStore(self._site.workspace, self.kind, (project, folder))

    @cached_property
    def shared(self) -> list[VersionStore]:
        """Return the stores of all the projects that the user may read."""
        return list(map(self.for_project, list_readable_projects(self._site)))

    def find_store(self, reference: str) -> tuple[VersionStore, str]:
        """Return the store that a reference means, and the reference without its project."""
        project, _, in_store = reference.strip().rpartition(":")
        name = in_store.partition("@")[0]
        if project or self.own.latest(name):
            return self.for_project(project), in_store
        stores = [store for store in self.shared if store.latest(name)]
        if not stores:
            return self.own, in_store
        if len(stores) > 1:
            fix = " or ".join(f"{store.project}:{in_store}" for store in stores)
            raise InputError(f'several of your projects have a {self.own.noun} "{name}"', fix=fix)
        return stores[0], in_store

    def has(self, reference: str) -> bool:
        """Return whether the reference's name has any version."""
        store, in_store = self.find_store(reference)
        return store.latest(in_store.partition("@")[0]) is not None

    def find(self, reference: str) -> Version:
        """Return the version that a reference names, or raise an error."""
        store, in_store = self.find_store(reference)
        return store.find(in_store)
