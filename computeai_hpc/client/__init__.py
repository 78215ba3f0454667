"""The one door for every front end. It never prompts or prints, and takes and returns plain values.

Each topic is imported when it is first used, so that a command loads only the code that it runs.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from computeai_hpc.cluster.site.site import Site

if TYPE_CHECKING:
    from computeai_hpc.client.cluster import ClusterApi
    from computeai_hpc.client.jobs import JobsApi
    from computeai_hpc.client.scripts import ScriptsApi
    from computeai_hpc.cluster.teams.admin import Admin
    from computeai_hpc.cluster.teams.projects import Projects
    from computeai_hpc.jobs.images import Images
    from computeai_hpc.jobs.status.job_list import JobList
    from computeai_hpc.recipes.api import Recipes
    from computeai_hpc.registry.catalogue import Catalogue
    from computeai_hpc.registry.code import SharedCode
    from computeai_hpc.registry.datasets import Datasets
    from computeai_hpc.registry.models import Models
    from computeai_hpc.serving.deployments.api import Deployments
    from computeai_hpc.serving.deployments.keys import Keys
    from computeai_hpc.serving.deployments.providers import Providers
    from computeai_hpc.serving.deployments.routes import Routes
    from computeai_hpc.serving.sessions.api import Sessions

IDLE_INTERVAL = 300


class Client:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._site = Site(environ)

    def watch(self, idle: bool) -> None:
        """For a screen that refreshes by itself: the queue gets half of the site's pace, and the load the rest."""
        usual = 2 * self._site.profile.query_interval
        self._site.is_watching, self._site.query_interval = True, max(usual, IDLE_INTERVAL) if idle else usual

    @cached_property
    def jobs(self) -> JobsApi:
        from computeai_hpc.client.jobs import JobsApi

        return JobsApi(self._site)

    @cached_property
    def scripts(self) -> ScriptsApi:
        from computeai_hpc.client.scripts import ScriptsApi

        return ScriptsApi(self._site)

    @cached_property
    def cluster(self) -> ClusterApi:
        from computeai_hpc.client.cluster import ClusterApi

        return ClusterApi(self._site)

    @cached_property
    def board(self) -> JobList:
        from computeai_hpc.jobs.status.job_list import JobList

        return JobList(self._site)

    @cached_property
    def datasets(self) -> Datasets:
        from computeai_hpc.registry.datasets import Datasets

        return Datasets(self._site)

    @cached_property
    def code(self) -> SharedCode:
        from computeai_hpc.registry.code import SharedCode

        return SharedCode(self._site)

    @cached_property
    def models(self) -> Models:
        from computeai_hpc.registry.models import Models

        return Models(self._site)

    @cached_property
    def deployments(self) -> Deployments:
        from computeai_hpc.serving.deployments.api import Deployments

        return Deployments(self._site)

    @cached_property
    def keys(self) -> Keys:
        from computeai_hpc.serving.deployments.keys import Keys

        return Keys(self._site)

    @cached_property
    def sessions(self) -> Sessions:
        from computeai_hpc.serving.sessions.api import Sessions

        return Sessions(self._site)

    @cached_property
    def images(self) -> Images:
        from computeai_hpc.jobs.images import Images

        return Images(self._site)

    @cached_property
    def projects(self) -> Projects:
        from computeai_hpc.cluster.teams.projects import Projects

        return Projects(self._site)

    @cached_property
    def admin(self) -> Admin:
        from computeai_hpc.cluster.teams.admin import Admin

        return Admin(self._site)

    @cached_property
    def catalogue(self) -> Catalogue:
        from computeai_hpc.registry.catalogue import Catalogue

        return Catalogue(self._site)

    @cached_property
    def providers(self) -> Providers:
        from computeai_hpc.serving.deployments.providers import Providers

        return Providers(self._site)

    @cached_property
    def routes(self) -> Routes:
        from computeai_hpc.serving.deployments.routes import Routes

        return Routes(self._site)

    @cached_property
    def recipes(self) -> Recipes:
        from computeai_hpc.recipes.api import Recipes

        return Recipes(self._site)

    def locate(self, host: str, port: int) -> tuple[str, int]:
        """The address at which the caller reaches a node's port."""
        return host, port
