"""The user's projects: Slurm's accounts, each with its quota and its folder."""

import msgspec

from computeai_hpc.cluster import query_cache, quota
from computeai_hpc.cluster.quota import Quota
from computeai_hpc.cluster.schedulers.slurm import associations, queue
from computeai_hpc.cluster.schedulers.slurm.queue import TeamJob
from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.rpc import remote
from computeai_hpc.errors import InputError, nearest


class Project(msgspec.Struct, frozen=True, kw_only=True):
    """One of Slurm's accounts, as the user sees it."""

    name: str
    tenant: str | None
    is_member: bool
    is_current: bool  # A job is charged to this project unless it names another.
    folder: str | None
    quota: list[Quota]


def accounts_under(site: Site, typed: str) -> list[str]:
    """Return the account of this name, and for a tenant its projects too. A cached "no" is checked with Slurm."""
    quota.require_accounting(site, "projects")
    name = projects.checked_name(typed)
    for max_age in (None, 0):
        visible = quota.read_associations(site, max_age)
        if any(association.account == name for association in visible):
            return associations.list_downwards(visible, name)
    meant = nearest(name, quota.list_own_accounts(visible))
    raise InputError(f'there is no project "{name}"', fix=meant or "computeai projects")


class Projects:
    """The client's calls about projects."""

    def __init__(self, site: Site) -> None:
        self._site = site

    @remote()
    def current(self) -> str | None:
        """Return the project that the user has chosen or configured, without asking Slurm."""
        defaults = self._site.settings.defaults
        return projects.chosen(self._site) or defaults.project or defaults.account

    @remote()
    def all(self, everyones: bool = False) -> list[Project]:
        """Return the user's projects, or with `everyones` all the accounts that the user may see."""
        site = self._site
        quota.require_accounting(site, "projects")
        site.create_workspace()
        visible = quota.read_associations(site)
        own = quota.list_own_accounts(visible)
        current = self.current() or quota.default_account(visible)
        parents = {association.account: association.parent for association in visible if not association.user}
        names = sorted({*parents, *own} - {"root"}) if everyones else own
        return [
            Project(
                name=name,
                tenant=None if parents.get(name, "") in ("", "root") else parents[name],
                is_member=name in own,
                is_current=name == current,
                folder=_find_folder(site, name),
                quota=quota.list_for_account(visible, name),
            )
            for name in names
        ]

    @remote()
    def use(self, project: str | None) -> str | None:
        """Choose the project that later jobs are charged to. None leaves that to the settings, and to Slurm."""
        if project is not None:
            project = projects.checked_name(project)
            quota.require_member(self._site, project)
            settings = self._site.settings
            objection = settings.policy.objection("project", project, settings.defaults.project)
            if objection:
                raise InputError("the project cannot be chosen here", f"{objection}.")
        projects.choose(self._site, project)
        return project

    @remote()
    def jobs(self, project: str) -> list[TeamJob]:
        """Return the waiting and running jobs of all the project's members, as far as PrivateData shows them."""
        site = self._site
        accounts = accounts_under(site, project)
        return query_cache.answer(
            site, f"jobs-of-{accounts[0]}", list[TeamJob], lambda: queue.query_account_jobs(accounts, site.environ)
        )


def _find_folder(site: Site, project: str) -> str | None:
    folder = projects.locate_group_folder(site, project)
    if folder and folder.parent.exists() and folder.exists():
        return str(folder)
    return None
