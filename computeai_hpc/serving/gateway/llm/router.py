"""The upstreams of a router: deployments and providers, as its routes choose them."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.serving.gateway.balancer import Balancer
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.llm import pricing
from computeai_hpc.serving.gateway.llm.upstreams import (
    JSON_HEADER,
    ROUTED,
    Habits,
    Upstream,
    UpstreamResponse,
    Upstreams,
)
from computeai_hpc.storage.deployments import routing
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import Directory
from computeai_hpc.storage.deployments.routing import Provider, Route, Target
from computeai_hpc.storage.versions.records import Price
from computeai_hpc.storage.workspace.layout import Workspace

_LOOK_EVERY = 0.5


class _OfProvider:
    def __init__(self, response: Any) -> None:
        self.status, self._response = response.status, response

    def header(self, name: bytes) -> bytes:
        return str(self._response.headers.get(name.decode(), "")).encode(errors="replace")

    async def read(self) -> bytes:
        return bytes(await self._response.content.readany())


def _ask_nobody(path: str, body: bytes, betas: str) -> AbstractAsyncContextManager[UpstreamResponse]:
    raise ConnectionError("its address is not known")


class Router(Upstreams):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._routes: dict[str, Route] = {}
        self._providers: dict[str, Provider] = {}
        self._unreadable_routes: set[str] = set()
        self._unreadable_providers: set[str] = set()
        self._balancers: dict[str, Balancer] = {}
        self._failed_until: dict[tuple[str, str], float] = {}
        self._habits: dict[tuple[str, str], Habits] = {}  # by the provider's name and address
        self._tasks: list[asyncio.Task[None]] = []

    def _directory(self, name: str) -> Directory:
        if (folder := DeploymentFolder.named(self._workspace, name)) is None:
            raise InputError(f"there is no deployment {name}")
        return folder.directory()

    def _new_balancers(self) -> dict[str, Balancer]:
        names = {target.name for route in self._routes.values() for target in route.targets if not target.is_provider}
        made = {}
        for name in names - self._balancers.keys():
            with suppress(ComputeAIError):
                made[name] = Balancer(partial(self._directory, name), lambda host, port: (host, port), patience=0)
        return made

    def _warn_of(self, errors: list[ComputeAIError]) -> None:
        warnings = [f"{error.title}. Try: {error.fix}" for error in errors]
        for warning in warnings:
            if warning not in self.warnings:
                print(f"computeai: {warning}", flush=True)
        self.warnings[:] = warnings  # The server's record holds this very list.

    async def _look(self) -> None:
        with suppress(OSError, ComputeAIError):
            providers, bad_providers = await asyncio.to_thread(routing.read_each, self._workspace, Provider)
            routes, bad_routes = await asyncio.to_thread(routing.read_each, self._workspace, Route)
            self._providers = providers
            # What a route was before its damage tells which requests must not go to another.
            self._routes = routes | {name: self._routes[name] for name in bad_routes if name in self._routes}
            self._unreadable_routes = set(bad_routes)
            self._unreadable_providers = set(bad_providers)
            self._warn_of([*bad_providers.values(), *bad_routes.values()])
            made = await asyncio.to_thread(self._new_balancers)
            self._balancers |= made
            self._tasks += [asyncio.create_task(balancer.follow()) for balancer in made.values()]

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            await self._look()

    async def start(self) -> None:
        import aiohttp

        self._session = aiohttp.ClientSession(
            trust_env=True,  # many sites reach the internet only through a proxy
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        await self._look()
        self._tasks.append(asyncio.create_task(self._keep_looking()))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._session.close()

    @asynccontextmanager
    async def _ask_provider(
        self, provider: Provider, path: str, body: bytes, betas: str
    ) -> AsyncIterator[UpstreamResponse]:
        import aiohttp

        headers, url = {"Content-Type": "application/json"}, provider.url + path.removeprefix("/v1")
        if provider.protocol == "anthropic":
            headers |= {"x-api-key": provider.secret, "anthropic-version": "2023-06-01"}
            headers |= {"anthropic-beta": betas} if betas else {}
            url = provider.url.removesuffix("/v1") + path
        elif provider.secret:
            headers["Authorization"] = f"Bearer {provider.secret}"
        try:
            # A redirect would take the secret along.
            async with self._session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                yield _OfProvider(response)
        except aiohttp.ClientError as error:
            raise ConnectionError(type(error).__name__) from None

    def _ask_deployment(
        self, name: str, path: str, body: bytes, betas: str
    ) -> AbstractAsyncContextManager[UpstreamResponse]:
        balancer = self._balancers[name]
        return balancer.ask(b"POST", path.encode(), [JSON_HEADER, balancer.as_owner, (ROUTED, b"1")], body)

    def _of_deployment(self, route: Route, name: str) -> Upstream:
        balancer = self._balancers.get(name)
        price = pricing.find_route_price(route, balancer.directory.price if balancer else Price())
        # Until one of its servers is ready, its price is not known either.
        problem = "" if balancer and balancer.directory.servers else "it is starting, or has ended"
        return Upstream(name, name, partial(self._ask_deployment, name), route.timeout, price, problem=problem)

    def _upstream(self, route: Route, target: Target, asked: str) -> Upstream | None:
        if not target.is_provider:
            return self._of_deployment(route, target.name)
        model = target.model or asked
        if target.name in self._unreadable_providers:
            problem = f"its file providers/{target.name}.json cannot be read"
            return Upstream(target.name, model, _ask_nobody, route.timeout, Price(), problem=problem)
        if (provider := self._providers.get(target.name)) is None:
            return None
        price = pricing.find_route_price(route, provider.cost_of(model))
        ask = partial(self._ask_provider, provider)
        habits = self._habits.setdefault((provider.name, provider.url), Habits())
        return Upstream(target.name, model, ask, route.timeout, price, provider, habits=habits)

    def _route_for(self, model: str, path: str) -> Route:
        route = routing.route_for(self._routes, model, path)
        for name in sorted(self._unreadable_routes):
            if name not in self._routes or self._routes[name] is route:
                raise HttpError(503, f"the file routes/{name}.json cannot be read, and may hold the route for {model}")
        if route is None:
            raise self._unknown(model)
        return route

    def models(self) -> list[str]:
        return sorted({route.model for route in self._routes.values()})

    def choices(self, model: str, path: str) -> list[Upstream]:
        route = self._route_for(model, path)
        # Sorting by these draws picks each next one in proportion to its weight.
        drawn = sorted(route.targets, key=lambda one: random.expovariate(one.weight) if one.weight else float("inf"))
        found = filter(None, (self._upstream(route, target, model) for target in drawn))
        now = time.monotonic()
        return sorted(found, key=lambda one: self._failed_until.get((one.name, one.model), 0) > now)

    def failed(self, upstream: Upstream, seconds: float) -> None:
        now = time.monotonic()
        self._failed_until = {key: until for key, until in self._failed_until.items() if until > now}
        self._failed_until[upstream.name, upstream.model] = now + seconds
