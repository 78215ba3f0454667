"""Send each request to a server that is ready, and to another if that one has gone."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.serving.gateway.admission import Admission
from computeai_hpc.serving.gateway.http import connections, pinned
from computeai_hpc.serving.gateway.http.connections import HttpResponse
from computeai_hpc.serving.gateway.http.errors import UNSENT, HttpError, not_ready, server_lost
from computeai_hpc.serving.gateway.http.response_stream import Headers
from computeai_hpc.storage.deployments.records import Directory, Server

if TYPE_CHECKING:
    from computeai_hpc.serving.gateway.http.client import StreamedResponse
    from computeai_hpc.serving.gateway.triton.grpc_proxy import GrpcChannel

T = TypeVar("T")
Locate = Callable[[str, int], tuple[str, int]]  # This turns a node's address into one that can be reached from here.
_REFRESH_EVERY = 0.5
_SECONDS_AVOIDED = 1  # A server that has failed gets no request for this long.
_RETRY_SECONDS = 5  # Requests are tried for this long while the directory names servers that do not answer.
_MOST_LOST = 2  # A request that crashes one server must not go on to crash them all.


@dataclass
class ServerLink:
    """The balancer's connections to one server, and its record of how busy that server is."""

    server: Server
    dial: connections.Dial
    calls: int = 0
    last_used: float = 0
    avoided_until: float = 0
    grpc_channel: asyncio.Future[GrpcChannel] | None = None
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)

    @cached_property
    def http(self) -> connections.ConnectionPool:
        return connections.ConnectionPool(self.dial)

    def end_call(self) -> None:
        self.calls -= 1

    def make_unreachable_error(self, error: OSError) -> HttpError:
        return not_ready(f"{self.server.url} cannot be reached: {error}")

    async def close(self) -> None:
        self.http.close()
        if self.grpc_channel:
            await self.grpc_channel
        await self.cleanup.aclose()


class Balancer:
    """Spreads requests over the servers of one deployment, and follows them as they come and go."""

    def __init__(
        self, read_directory: Callable[[], Directory], locate: Locate, retry_seconds: float = _RETRY_SECONDS
    ) -> None:
        self._read_directory = read_directory
        self._locate = locate
        self._retry_seconds = retry_seconds
        self._links: dict[str, ServerLink] = {}
        self._leaving: list[ServerLink] = []
        self._secret: str | None = None
        self._update(read_directory())

    def _update(self, directory: Directory) -> None:
        deployment = directory.deployment
        if deployment.secret != self._secret:  # A new deployment has taken the name.
            self._secret = deployment.secret
            self.admission = Admission(deployment.secret)
        self.directory = directory
        self.limit = deployment.request_limit
        self.admission.keys = directory.keys
        links = {}
        for server in directory.servers:
            key = f"{deployment.id}-{server.id}"
            dial = partial(self._dial, server, deployment.secret)
            links[key] = self._links.pop(key) if key in self._links else ServerLink(server, dial)
        self._leaving += self._links.values()
        self._links = links
        # By an old record a server would seem dead, and its last calls would be cut off.
        records = {(server.id, server.port): server for server in (*directory.servers, *directory.leaving)}
        for link in (*links.values(), *self._leaving):
            link.server = records.get((link.server.id, link.server.port), link.server)

    async def _dial(self, server: Server, secret: str) -> asyncio.Transport:
        address = self._locate(server.host, server.port)
        if self.directory.is_shared:
            return await pinned.dial_by_certificate(server.certificate, address)
        return await connections.dial_server(server, secret, address)

    async def follow(self) -> None:
        """Keep the list of servers and keys up to date, until cancelled."""
        while True:
            await asyncio.sleep(_REFRESH_EVERY)
            try:
                self._update(await asyncio.to_thread(self._read_directory))
            except InputError:  # The deployment has been removed, and its keys with it.
                self._update(replace(self.directory, servers=[], leaving=[], keys={}, is_over=True))
            except (ComputeAIError, OSError) as error:  # The servers that we know may still answer.
                log.debug("the servers of %s cannot be listed: %s", self.directory.deployment.name, error)
                continue
            finished = [link for link in self._leaving if not link.calls or not link.server.is_alive]
            for link in finished:
                self._leaving.remove(link)
                await link.close()

    async def close(self) -> None:
        for link in (*self._links.values(), *self._leaving):
            await link.close()

    @property
    def owner_header(self) -> tuple[bytes, bytes]:
        """Return the header with which a request is made as the deployment's owner, or with a member's key."""
        return b"authorization", f"Bearer {self._secret}".encode()

    async def choose_link(self, deadline: float | None = None) -> ServerLink:
        """Return the least busy server. Wait until the deadline while all of them are being avoided."""
        if deadline is None:
            deadline = time.monotonic() + self._retry_seconds
        while self._links:
            now = time.monotonic()
            usable = [link for link in self._links.values() if link.avoided_until <= now]
            if usable:
                link = min(usable, key=lambda link: (link.calls, link.last_used))
                link.last_used = now
                return link
            if now > deadline:
                raise not_ready(f"no server of {self.directory.deployment.name} can be reached")
            await asyncio.sleep(0.05)
        raise not_ready(f"{self.directory.deployment.name} {self._describe_absence()}")

    def _describe_absence(self) -> str:
        if self.directory.is_over:
            return "has ended"
        # A member cannot tell a job that waits from one that has ended.
        return "has no server that is ready" if self.directory.is_shared else "is starting"

    async def try_servers(self, send: Callable[[ServerLink], Awaitable[T]]) -> T:
        """Call `send` with one server after another, while it fails with 503 (not sent) or 502 (server lost)."""
        lost_count = 0
        deadline = time.monotonic() + self._retry_seconds
        grace = 0 if self._retry_seconds else 1  # Even a balancer that never waits tries each of the other servers.
        while True:
            link = await self.choose_link(deadline)
            link.calls += 1
            try:
                return await send(link)
            except HttpError as error:
                if error.status not in (502, 503):
                    raise
                if error.status == 502:
                    lost_count += 1
                if lost_count >= _MOST_LOST or time.monotonic() > deadline + _RETRY_SECONDS * lost_count + grace:
                    raise
                link.avoided_until = time.monotonic() + _SECONDS_AVOIDED
            finally:
                link.calls -= 1

    async def send(self, method: bytes, target: bytes, headers: bytes, body: bytes = b"") -> HttpResponse:
        """Return the whole response to a request that is safe to repeat, as Triton's are."""

        async def send_to(link: ServerLink) -> HttpResponse:
            try:
                answer = await link.http.send(method, target, headers, body)
            except connections.UnsentError as error:
                raise link.make_unreachable_error(error) from None
            except ConnectionError:
                raise server_lost() from None
            if answer.status == 503:
                raise not_ready("the server is restarting")
            if answer.status == 502:
                raise HttpError(502, "the model's server ended during the request")
            return answer

        return await self.try_servers(send_to)

    @asynccontextmanager
    async def hold_server(self, begin: Callable[[ServerLink, AsyncExitStack], Awaitable[T]]) -> AsyncIterator[T]:
        """Begin a request, and count its server as busy until the block ends.

        The request goes to another server only if the first has certainly not acted on it.
        """

        async def begin_at(link: ServerLink) -> T:
            try:
                begun = await begin(link, stack)
            except connections.UnsentError as error:
                raise link.make_unreachable_error(error) from None
            link.calls += 1
            stack.callback(link.end_call)
            return begun

        async with AsyncExitStack() as stack:
            yield await self.try_servers(begin_at)

    def request(
        self, method: bytes, target: bytes, headers: Headers, body: bytes
    ) -> AbstractAsyncContextManager[StreamedResponse]:
        """Send a request that must not be repeated, and give its response as soon as the headers arrive."""
        from computeai_hpc.serving.gateway.http import client  # aiohttp is slow to import, and `predict` needs none.

        async def begin(link: ServerLink, stack: AsyncExitStack) -> StreamedResponse:
            response = await stack.enter_async_context(client.request(link.dial, method, target, headers, body))
            if response.header(UNSENT.lower().encode()):
                await stack.aclose()
                raise not_ready("the server is restarting")
            return response

        return self.hold_server(begin)
