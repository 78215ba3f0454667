"""The upstreams of a router: deployments and providers, as its routes choose them."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import aiohttp

from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.serving.gateway.balancer import Balancer
from computeai_hpc.serving.gateway.http.client import StreamedResponse
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.llm import pricing
from computeai_hpc.serving.gateway.llm.upstreams import (
    JSON_HEADER,
    ROUTED,
    PendingResponse,
    ProviderTraits,
    Upstream,
    Upstreams,
)
from computeai_hpc.storage.deployments import routing
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Directory
from computeai_hpc.storage.deployments.routing import Provider, Route, Target
from computeai_hpc.storage.versions.records import Price
from computeai_hpc.storage.workspace.layout import Workspace

_REFRESH_EVERY = 0.5


def _post_nowhere(path: str, body: bytes, betas: str) -> PendingResponse:
    raise ConnectionError("its address is not known")


class Router(Upstreams):
    """The backend of a router. It reads the routes and providers again twice a second."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._routes: dict[str, Route] = {}
        self._providers: dict[str, Provider] = {}
        self._unreadable_routes: set[str] = set()
        self._unreadable_providers: set[str] = set()
        self._balancers: dict[str, Balancer] = {}
        self._failed_until: dict[tuple[str, str], float] = {}
        self._traits: dict[tuple[str, str], ProviderTraits] = {}  # by the provider's name and address
        self._tasks: list[asyncio.Task[None]] = []

    def _read_directory(self, name: str) -> Directory:
        if (folder := DeploymentFolder.named(self._workspace, name)) is None:
            raise InputError(f"there is no deployment {name}")
        return folder.directory()

    def _create_missing_balancers(self) -> dict[str, Balancer]:
        names = {target.name for route in self._routes.values() for target in route.targets if not target.is_provider}
        created = {}
        for name in names - self._balancers.keys():
            read_directory = partial(self._read_directory, name)
            try:
                created[name] = Balancer(read_directory, lambda host, port: (host, port), retry_seconds=0)
            except ComputeAIError as error:  # A route may outlive its deployment, and callers are told so.
                log.debug("the deployment %s cannot be used: %s", name, error.title)
        return created

    def _warn_of(self, errors: list[ComputeAIError]) -> None:
        warnings = [f"{error.title}. Try: {error.fix}" for error in errors]
        for warning in warnings:
            if warning not in self.warnings:
                print(f"computeai: {warning}", flush=True)
        self.warnings[:] = warnings  # The server's record holds this very list.

    async def _refresh(self) -> None:
        try:
            await self._read_files()
        except (OSError, ComputeAIError) as error:
            log.warning_once("the routes and providers cannot be read, so the earlier ones stay in use: %s", error)

    async def _read_files(self) -> None:
        providers, bad_providers = await asyncio.to_thread(routing.read_each, self._workspace, Provider)
        routes, bad_routes = await asyncio.to_thread(routing.read_each, self._workspace, Route)
        self._providers = providers
        # What a route was before its damage tells which requests must not go to another.
        self._routes = routes | {name: self._routes[name] for name in bad_routes if name in self._routes}
        self._unreadable_routes = set(bad_routes)
        self._unreadable_providers = set(bad_providers)
        self._warn_of([*bad_providers.values(), *bad_routes.values()])
        created = await asyncio.to_thread(self._create_missing_balancers)
        self._balancers |= created
        self._tasks += [asyncio.create_task(balancer.follow()) for balancer in created.values()]

    async def _keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_EVERY)
            await self._refresh()

    async def start(self) -> None:

        self._session = aiohttp.ClientSession(
            trust_env=True,  # Many sites reach the internet only through a proxy.
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        await self._refresh()
        self._tasks.append(asyncio.create_task(self._keep_refreshing()))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._session.close()

    @asynccontextmanager
    async def _post_to_provider(
        self, provider: Provider, path: str, body: bytes, betas: str
    ) -> AsyncIterator[StreamedResponse]:
        headers = {"Content-Type": "application/json"}
        if provider.protocol == "anthropic":
            url = provider.url.removesuffix("/v1") + path
            headers |= {"x-api-key": provider.secret, "anthropic-version": "2023-06-01"}
            if betas:
                headers["anthropic-beta"] = betas
        else:
            url = provider.url + path.removeprefix("/v1")
            if provider.secret:
                headers["Authorization"] = f"Bearer {provider.secret}"
        try:
            # A redirect would take the secret along.
            async with self._session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                yield StreamedResponse(response)
        except aiohttp.ClientError as error:
            raise ConnectionError(type(error).__name__) from None

    def _post_to_deployment(self, name: str, path: str, body: bytes, betas: str) -> PendingResponse:
        balancer = self._balancers[name]
        return balancer.request(b"POST", path.encode(), [JSON_HEADER, balancer.owner_header, (ROUTED, b"1")], body)

    def _make_deployment_upstream(self, route: Route, name: str) -> Upstream:
        balancer = self._balancers.get(name)
        price = pricing.find_route_price(route, balancer.directory.price if balancer else Price())
        # Until one of its servers is ready, its price is not known either.
        problem = "" if balancer and balancer.directory.servers else "it is starting, or has ended"
        return Upstream(name, name, partial(self._post_to_deployment, name), route.timeout, price, problem=problem)

    def _make_upstream(self, route: Route, target: Target, asked: str) -> Upstream | None:
        if not target.is_provider:
            return self._make_deployment_upstream(route, target.name)
        model = target.model or asked
        if target.name in self._unreadable_providers:
            problem = f"its file providers/{target.name}.json cannot be read"
            return Upstream(target.name, model, _post_nowhere, route.timeout, Price(), problem=problem)
        provider = self._providers.get(target.name)
        if provider is None:
            return None
        price = pricing.find_route_price(route, provider.find_cost(model))
        post = partial(self._post_to_provider, provider)
        traits = self._traits.setdefault((provider.name, provider.url), ProviderTraits())
        return Upstream(target.name, model, post, route.timeout, price, provider, traits=traits)

    def _find_route(self, model: str, path: str) -> Route:
        route = routing.find_route(self._routes, model, path)
        for name in sorted(self._unreadable_routes):
            if name not in self._routes or self._routes[name] is route:
                raise HttpError(503, f"the file routes/{name}.json cannot be read, and may hold the route for {model}")
        if route is None:
            raise self._make_unknown_model_error(model)
        return route

    def models(self) -> list[str]:
        return sorted({route.model for route in self._routes.values()})

    def choices(self, model: str, path: str) -> list[Upstream]:
        route = self._find_route(model, path)
        targets = sorted(route.targets, key=_draw_place)
        upstreams = filter(None, (self._make_upstream(route, target, model) for target in targets))
        return sorted(upstreams, key=self._has_failed_lately)

    def _has_failed_lately(self, upstream: Upstream) -> bool:
        return self._failed_until.get((upstream.name, upstream.model), 0) > time.monotonic()

    def note_failure(self, upstream: Upstream, seconds: float) -> None:
        now = time.monotonic()
        self._failed_until = {key: until for key, until in self._failed_until.items() if until > now}
        self._failed_until[upstream.name, upstream.model] = now + seconds


def _draw_place(target: Target) -> float:
    """Draw a number such that sorting by it picks each next target in proportion to its weight."""
    return random.expovariate(target.weight) if target.weight else math.inf
