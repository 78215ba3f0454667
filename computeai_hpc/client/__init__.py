"""The client, which every front end calls. It never prompts or prints, and takes and returns plain values.

Each topic is imported when it is first used, so that a command loads only the code that it runs.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Protocol, TypeVar

from computeai_hpc.cluster.site.site import Site

if TYPE_CHECKING:
    from computeai_hpc.client.cluster import ClusterApi
    from computeai_hpc.client.jobs import JobsApi
    from computeai_hpc.client.results import ResultsApi
    from computeai_hpc.client.scripts import ScriptsApi
    from computeai_hpc.cluster.teams.admin import Admin
    from computeai_hpc.cluster.teams.projects import Projects
    from computeai_hpc.jobs.images import Images
    from computeai_hpc.jobs.query.api import JobQueries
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

# A command asks Slurm whenever it needs to. A screen that refreshes by itself keeps to the site's pace.
Pace = Literal["command", "screen", "idle screen"]


class _SiteTopic(Protocol):
    """A group of the client's methods, each of which is declared with a decorator from common/rpc.py."""

    def __init__(self, site: Site) -> None: ...


Topic = TypeVar("Topic", bound=_SiteTopic)


def _make_site(environ: Mapping[str, str], pace: Pace) -> Site:
    site = Site(environ)
    if pace != "command":
        site.is_watching = True
        # The queue gets half of the queries that the site allows, and the cluster's load gets the rest.
        site.query_interval = 2 * site.profile.query_interval
    if pace == "idle screen":
        site.query_interval = max(site.query_interval, IDLE_INTERVAL)
    return site


class Client:
    """Everything that a user can do on this machine's site, by topic. RemoteClient does the same over SSH."""

    is_remote = False

    def __init__(self, environ: Mapping[str, str], pace: Pace = "command") -> None:
        self._environ = environ
        self._site = _make_site(environ, pace)
        self._paced_clients: dict[Pace, Client] = {pace: self}

    def for_screen(self, idle: bool = False) -> Client:
        """Return the client for a screen that refreshes by itself. It keeps what it has read, and asks Slurm seldom."""
        pace: Pace = "idle screen" if idle else "screen"
        if pace not in self._paced_clients:
            self._paced_clients[pace] = self._make_paced_client(pace)
        return self._paced_clients[pace]

    def _make_paced_client(self, pace: Pace) -> Client:
        return Client(self._environ, pace)

    def _open_topic(self, name: str, topic: type[Topic]) -> Topic:
        """Return the object that has a topic's methods. `name` is that of the topic's property."""
        return topic(self._site)

    @cached_property
    def jobs(self) -> JobsApi:
        from computeai_hpc.client.jobs import JobsApi

        return self._open_topic("jobs", JobsApi)

    @cached_property
    def results(self) -> ResultsApi:
        from computeai_hpc.client.results import ResultsApi

        return self._open_topic("results", ResultsApi)

    @cached_property
    def scripts(self) -> ScriptsApi:
        from computeai_hpc.client.scripts import ScriptsApi

        return self._open_topic("scripts", ScriptsApi)

    @cached_property
    def cluster(self) -> ClusterApi:
        from computeai_hpc.client.cluster import ClusterApi

        return self._open_topic("cluster", ClusterApi)

    @cached_property
    def board(self) -> JobList:
        from computeai_hpc.jobs.status.job_list import JobList

        return self._open_topic("board", JobList)

    @cached_property
    def queries(self) -> JobQueries:
        from computeai_hpc.jobs.query.api import JobQueries

        return self._open_topic("queries", JobQueries)

    @cached_property
    def datasets(self) -> Datasets:
        from computeai_hpc.registry.datasets import Datasets

        return self._open_topic("datasets", Datasets)

    @cached_property
    def code(self) -> SharedCode:
        from computeai_hpc.registry.code import SharedCode

        return self._open_topic("code", SharedCode)

    @cached_property
    def models(self) -> Models:
        from computeai_hpc.registry.models import Models

        return self._open_topic("models", Models)

    @cached_property
    def deployments(self) -> Deployments:
        from computeai_hpc.serving.deployments.api import Deployments

        return self._open_topic("deployments", Deployments)

    @cached_property
    def keys(self) -> Keys:
        from computeai_hpc.serving.deployments.keys import Keys

        return self._open_topic("keys", Keys)

    @cached_property
    def sessions(self) -> Sessions:
        from computeai_hpc.serving.sessions.api import Sessions

        return self._open_topic("sessions", Sessions)

    @cached_property
    def images(self) -> Images:
        from computeai_hpc.jobs.images import Images

        return self._open_topic("images", Images)

    @cached_property
    def projects(self) -> Projects:
        from computeai_hpc.cluster.teams.projects import Projects

        return self._open_topic("projects", Projects)

    @cached_property
    def admin(self) -> Admin:
        from computeai_hpc.cluster.teams.admin import Admin

        return self._open_topic("admin", Admin)

    @cached_property
    def catalogue(self) -> Catalogue:
        from computeai_hpc.registry.catalogue import Catalogue

        return self._open_topic("catalogue", Catalogue)

    @cached_property
    def providers(self) -> Providers:
        from computeai_hpc.serving.deployments.providers import Providers

        return self._open_topic("providers", Providers)

    @cached_property
    def routes(self) -> Routes:
        from computeai_hpc.serving.deployments.routes import Routes

        return self._open_topic("routes", Routes)

    @cached_property
    def recipes(self) -> Recipes:
        from computeai_hpc.recipes.api import Recipes

        return self._open_topic("recipes", Recipes)

    def locate(self, host: str, port: int) -> tuple[str, int]:
        """Return the address at which the caller reaches a node's port."""
        return host, port
