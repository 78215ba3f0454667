"""Where a request may go: the deployment's own engine; or, in a router, deployments and providers."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import msgspec

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.gateway import replies
from computeai_hpc.gateway.balancer import Balancer
from computeai_hpc.gateway.gate import Backend, LoadError
from computeai_hpc.gateway.language import routing
from computeai_hpc.gateway.language.routing import Provider, Route, Target
from computeai_hpc.gateway.process import Process
from computeai_hpc.gateway.records import DeploymentFolder, Directory
from computeai_hpc.gateway.refusal import Refusal
from computeai_hpc.store.records import Price
from computeai_hpc.workspace.layout import Workspace

CHAT = "/v1/chat/completions"
ROUTED = b"x-computeai-routed"  # so that a deployment leaves the counting to the router
_JSON = (b"content-type", b"application/json")
_ENGINE_TAKES = 1800
_LOOK_EVERY = 0.5


class Answer(Protocol):
    status: int

    def header(self, name: bytes) -> bytes: ...

    async def read(self) -> bytes: ...


class Upstream(NamedTuple):
    name: str
    model: str
    ask: Callable[[str, bytes, str], AbstractAsyncContextManager[Answer]]  # with a path, a body, and Anthropic's betas
    timeout: float
    price: Price
    provider: Provider | None = None

    @property
    def protocol(self) -> routing.Protocol:
        return self.provider.protocol if self.provider else "openai"


class Upstreams(Backend):
    def models(self) -> list[str]:
        raise NotImplementedError

    def choices(self, model: str, path: str) -> list[Upstream]:
        """In the order in which to try them."""
        raise NotImplementedError

    def failed(self, upstream: Upstream, seconds: float) -> None:
        self.is_suspect = True

    def _unknown(self, model: str) -> Refusal:
        return Refusal(404, f'expected a model among {", ".join(self.models()) or "none"}, got "{model}"')


class Engine(Process, Upstreams):
    def models(self) -> list[str]:
        return [self._deployment.name]

    def _ask(self, path: str, body: bytes, betas: str = "") -> AbstractAsyncContextManager[Answer]:
        return replies.ask(self.dial, b"POST", path.encode(), [_JSON], body)

    def choices(self, model: str, path: str) -> list[Upstream]:
        if model not in ("", self._deployment.name):
            raise self._unknown(model)
        own_name = self.filled(self._command.model_name)
        return [Upstream(self._deployment.name, own_name, self._ask, _ENGINE_TAKES, self.revision.price)]

    async def start(self) -> None:
        """Some engines are healthy before they have loaded anything. One for embeddings may refuse this, with a 4xx."""
        await super().start()
        body = {"model": self.filled(self._command.model_name), "prompt": "Hello", "max_tokens": 1}
        try:
            async with asyncio.timeout(_ENGINE_TAKES), self._ask("/v1/completions", msgspec.json.encode(body)) as reply:
                said = await reply.read()
        except OSError as error:
            raise LoadError(f"a test request failed: {error}" if self.is_running else self._reason()) from None
        if reply.status == 500:
            raise LoadError(f"a test request failed: {said.decode(errors='replace')[:500]}")


class _OfProvider:
    def __init__(self, response: Any) -> None:
        self.status, self._response = response.status, response

    def header(self, name: bytes) -> bytes:
        return str(self._response.headers.get(name.decode(), "")).encode(errors="replace")

    async def read(self) -> bytes:
        return bytes(await self._response.content.readany())


class Router(Upstreams):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._routes: dict[str, Route] = {}
        self._providers: dict[str, Provider] = {}
        self._balancers: dict[str, Balancer] = {}
        self._failed_until: dict[tuple[str, str], float] = {}
        self._tasks: list[asyncio.Task[None]] = []

    def _directory(self, name: str) -> Directory:
        if (folder := DeploymentFolder.named(self._workspace, name)) is None:
            raise InputError(f"there is no deployment {name}")
        return folder.directory()

    def _read(self) -> dict[str, Balancer]:
        self._providers, self._routes = (
            routing.read_all(self._workspace, Provider),
            routing.read_all(self._workspace, Route),
        )
        names = {target.name for route in self._routes.values() for target in route.targets if not target.is_provider}
        made = {}
        for name in names - self._balancers.keys():
            with suppress(ComputeAIError):
                made[name] = Balancer(partial(self._directory, name), lambda host, port: (host, port), patience=0)
        return made

    async def _look(self) -> None:
        with suppress(OSError, ComputeAIError):
            made = await asyncio.to_thread(self._read)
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
    async def _ask_provider(self, provider: Provider, path: str, body: bytes, betas: str) -> AsyncIterator[Answer]:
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

    def _ask_deployment(self, name: str, path: str, body: bytes, betas: str) -> AbstractAsyncContextManager[Answer]:
        if (balancer := self._balancers.get(name)) is None:
            raise ConnectionError("there is no such deployment")
        return balancer.ask(b"POST", path.encode(), [_JSON, balancer.as_owner, (ROUTED, b"1")], body)

    def _upstream(self, route: Route, target: Target, asked: str) -> Upstream | None:
        if not target.is_provider:
            own = self._balancers[target.name].directory.price if target.name in self._balancers else Price()
            return Upstream(
                target.name, target.name, partial(self._ask_deployment, target.name), route.timeout, route.price or own
            )
        if (provider := self._providers.get(target.name)) is None:
            return None
        model = target.model or asked
        ask = partial(self._ask_provider, provider)
        return Upstream(target.name, model, ask, route.timeout, route.price or provider.cost_of(model), provider)

    def models(self) -> list[str]:
        return sorted({route.model for route in self._routes.values()})

    def choices(self, model: str, path: str) -> list[Upstream]:
        if (route := routing.route_for(self._routes, model, path)) is None:
            raise self._unknown(model)
        # Sorting by these draws picks each next one in proportion to its weight.
        drawn = sorted(route.targets, key=lambda one: random.expovariate(one.weight) if one.weight else float("inf"))
        found, now = filter(None, (self._upstream(route, target, model) for target in drawn)), time.monotonic()
        return sorted(found, key=lambda one: self._failed_until.get((one.name, one.model), 0) > now)

    def failed(self, upstream: Upstream, seconds: float) -> None:
        now = time.monotonic()
        self._failed_until = {key: until for key, until in self._failed_until.items() if until > now}
        self._failed_until[upstream.name, upstream.model] = now + seconds
