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
    name: str
    tenant: str | None
    is_member: bool
    is_current: bool  # what a job is charged to unless it says
    folder: str | None
    quota: list[Quota]


def accounts_under(site: Site, typed: str) -> list[str]:
    """A tenant stands for its projects too."""
    quota.require_accounting(site, "projects")
    name = projects.checked_name(typed)
    for max_age in (None, 0):
        every = quota.known(site, max_age)
        if any(one.account == name for one in every):
            return associations.family(every, name)
    raise InputError(f'there is no project "{name}"', fix=nearest(name, quota.mine(every)) or "computeai projects")


class Projects:
    def __init__(self, site: Site) -> None:
        self._site = site

    @remote()
    def current(self) -> str | None:
        """As chosen or configured. It asks nothing of Slurm."""
        defaults = self._site.settings.defaults
        return projects.chosen(self._site) or defaults.project or defaults.account

    @remote()
    def all(self, everyones: bool = False) -> list[Project]:
        site = self._site
        quota.require_accounting(site, "projects")
        site.create_workspace()
        every = quota.known(site)
        own, current = quota.mine(every), self.current() or quota.default_account(every)
        parents = {one.account: one.parent for one in every if not one.user}
        return [
            Project(
                name=name,
                tenant=None if parents.get(name, "") in ("", "root") else parents[name],
                is_member=name in own,
                is_current=name == current,
                folder=str(place)
                if (place := projects.place(site, name)) and place.parent.exists() and place.exists()
                else None,
                quota=quota.list_for_account(every, name),
            )
            for name in (sorted({*parents, *own} - {"root"}) if everyones else own)
        ]

    @remote()
    def use(self, project: str | None) -> str | None:
        """None leaves it to the settings, and to Slurm."""
        if project is not None:
            project = projects.checked_name(project)
            quota.require_member(self._site, project)
            settings = self._site.settings
            if objection := settings.policy.objection("project", project, settings.defaults.project):
                raise InputError("the project cannot be chosen here", f"{objection}.")
        projects.choose(self._site, project)
        return project

    @remote()
    def jobs(self, project: str) -> list[TeamJob]:
        """Those of all its members that wait or run, as far as Slurm's PrivateData shows them."""
        site, accounts = self._site, accounts_under(self._site, project)
        return query_cache.answer(
            site, f"jobs-of-{accounts[0]}", list[TeamJob], lambda: queue.query_account_jobs(accounts, site.environ)
        )
