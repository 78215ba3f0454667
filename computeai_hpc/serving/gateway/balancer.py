"""Send each request to a server that is ready, and to another if that one has gone."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.serving.gateway.admission import Admission
from computeai_hpc.serving.gateway.http import connections, replies
from computeai_hpc.serving.gateway.http.connections import HttpResponse
from computeai_hpc.serving.gateway.http.errors import UNSENT, HttpError, not_ready
from computeai_hpc.serving.gateway.http.replies import Reply
from computeai_hpc.serving.gateway.http.response_stream import Headers
from computeai_hpc.serving.gateway.http.server import HttpRequest
from computeai_hpc.storage.deployments.records import Directory, Server

T = TypeVar("T")
Locate = Callable[[str, int], tuple[str, int]]  # from a node's address to one that can be reached from here
_LOOK_EVERY = 0.5
_SHUNNED_FOR = 1
_PATIENCE = 5  # while the directory names servers that do not answer
_MOST_LOST = 2  # a request that crashes one server must not go on to crash them all
_PASSED_ON = (
    b"authorization",
    b"x-api-key",
    b"inference-header-content-length",
    b"content-encoding",
    b"accept-encoding",
)


@dataclass
class _Link:
    server: Server
    dial: connections.Dial
    calls: int = 0
    last_used: float = 0
    shunned_until: float = 0
    rpc: "asyncio.Future[tuple[Any, asyncio.Server]] | None" = None

    @cached_property
    def http(self) -> connections.ConnectionPool:
        return connections.ConnectionPool(self.dial)


class Balancer:
    def __init__(
        self, look: Callable[[], Directory], locate: Locate, private: str = "", patience: float = _PATIENCE
    ) -> None:
        """`private` is a folder for the sockets that gRPC needs."""
        self._look, self._locate, self._private = look, locate, private
        self._patience = patience
        self._links: dict[str, _Link] = {}
        self._leaving: list[_Link] = []
        self._secret = ""
        self._take(look())

    def _take(self, directory: Directory) -> None:
        deployment = directory.deployment
        if deployment.secret != self._secret:  # a new deployment under the name
            self._secret, self._admission = deployment.secret, Admission(deployment.secret)
        self.directory, self.limit, self._admission.keys = directory, deployment.request_limit, directory.keys
        self.kind = deployment.kind
        links = {}
        for server in directory.servers:
            key, dial = f"{deployment.id}-{server.id}", partial(self._dial, server, deployment.secret)
            links[key] = self._links.pop(key) if key in self._links else _Link(server, dial)
        self._leaving += self._links.values()
        self._links = links
        # By an old record a server would seem dead, and its last calls would be cut off.
        news = {(server.id, server.port): server for server in (*directory.servers, *directory.leaving)}
        for link in (*links.values(), *self._leaving):
            link.server = news.get((link.server.id, link.server.port), link.server)

    async def _dial(self, server: Server, secret: str) -> asyncio.Transport:
        return await connections.dial_server(server, secret, self._locate(server.host, server.port))

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            try:
                self._take(await asyncio.to_thread(self._look))
            except InputError:  # it has been removed, and its keys with it
                self._take(Directory(deployment=self.directory.deployment, servers=[], keys={}, is_over=True))
            except (ComputeAIError, OSError):  # the servers that we know may still answer
                continue
            for link in [link for link in self._leaving if not link.calls or not link.server.is_alive]:
                self._leaving.remove(link)
                await self._close(link)

    async def _close(self, link: _Link) -> None:
        link.http.close()
        if link.rpc:
            channel, listener = await link.rpc
            await channel.close()
            listener.close()

    async def close(self) -> None:
        for link in (*self._links.values(), *self._leaving):
            await self._close(link)

    def admit(self, authorization: bytes, is_inference: bool) -> str:
        return self._admission.caller(authorization)

    def is_admitted(self, caller: str) -> bool:
        return self._admission.is_valid(caller)

    def failed(self, is_inference: bool) -> None:
        """The servers keep the count."""

    async def _choose(self, deadline: float) -> _Link:
        while self._links:
            now = time.monotonic()
            if links := [link for link in self._links.values() if link.shunned_until <= now]:
                link = min(links, key=lambda link: (link.calls, link.last_used))
                link.last_used = now
                return link
            if now > deadline:
                raise not_ready(f"no server of {self.directory.deployment.name} can be reached")
            await asyncio.sleep(0.05)
        raise not_ready(f"{self.directory.deployment.name} {'has ended' if self.directory.is_over else 'is starting'}")

    async def _persist(self, send: Callable[[_Link], Awaitable[T]]) -> T:
        lost, deadline = 0, time.monotonic() + self._patience
        while True:
            link = await self._choose(deadline)
            link.calls += 1
            try:
                return await send(link)
            except HttpError as refusal:
                if refusal.status not in (502, 503):
                    raise
                lost += refusal.status == 502
                if lost >= _MOST_LOST or time.monotonic() > deadline + _PATIENCE * lost + (not self._patience):
                    raise
                link.shunned_until = time.monotonic() + _SHUNNED_FOR
            finally:
                link.calls -= 1

    async def send(self, method: bytes, target: bytes, headers: bytes, body: bytes = b"") -> HttpResponse:
        async def once(link: _Link) -> HttpResponse:
            try:
                answer = await link.http.send(method, target, headers, body)
            except connections.Unsent as error:
                raise not_ready(f"{link.server.url} cannot be reached: {error}") from None
            except ConnectionError:
                raise HttpError(502, "the server went during the request") from None
            if answer.status in (502, 503):
                raise (
                    not_ready("the server is restarting")
                    if answer.status == 503
                    else HttpError(502, "the model's server ended during the request")
                )
            return answer

        return await self._persist(once)

    @property
    def as_owner(self) -> tuple[bytes, bytes]:
        return b"authorization", f"Bearer {self._secret}".encode()

    @asynccontextmanager
    async def _held(self, begin: Callable[[_Link, AsyncExitStack], Awaitable[T]]) -> AsyncIterator[T]:
        """A request goes to another server only if the first has certainly not acted on it."""

        async def once(link: _Link) -> T:
            try:
                begun = await begin(link, stack)
            except connections.Unsent as error:
                raise not_ready(f"{link.server.url} cannot be reached: {error}") from None
            link.calls += 1
            stack.callback(lambda: setattr(link, "calls", link.calls - 1))
            return begun

        async with AsyncExitStack() as stack:
            yield await self._persist(once)

    def ask(self, method: bytes, target: bytes, headers: Headers, body: bytes) -> AbstractAsyncContextManager[Reply]:
        async def begin(link: _Link, stack: AsyncExitStack) -> Reply:
            reply = await stack.enter_async_context(replies.ask(link.dial, method, target, headers, body))
            if reply.header(UNSENT.lower().encode()):
                await stack.aclose()
                raise not_ready("the server is restarting")
            return reply

        return self._held(begin)

    async def _relay(self, request: HttpRequest) -> list[bytes]:
        request.outlet.end_with_the_caller()
        headers = replies.passed_on(request.headers.items())
        try:
            if request.is_upgrade:
                async with self._held(lambda link, _: replies.upgraded(link.dial, request, headers)) as far:
                    return await request.outlet.join(far)
            async with self.ask(request.method, request.target, headers, request.body) as reply:
                return await replies.relay(reply, request)
        except ConnectionError:
            raise HttpError(502, "the server went during the request") from None

    async def answer(self, request: HttpRequest) -> list[bytes]:
        if self.kind != "triton" or request.is_streamed:
            return await self._relay(request)
        return (await self.send(request.method, request.target, request.header_lines(*_PASSED_ON), request.body)).pieces

    async def _channel(self, link: _Link) -> Any:
        """gRPC cannot ask for a server's proof, so it goes through a socket of ours that does."""
        from computeai_hpc.serving.gateway.triton.grpc_proxy import Channel

        async def open_channel() -> tuple[Channel, asyncio.Server]:
            path = f"{self._private}/{id(link)}"
            return Channel(path), await asyncio.get_running_loop().create_unix_server(
                partial(connections.Splicing, link.dial), path
            )

        link.rpc = link.rpc or asyncio.ensure_future(open_channel())
        return (await link.rpc)[0]

    async def call(self, method: str, message: bytes, authorization: bytes) -> bytes:
        import grpc

        async def once(link: _Link) -> bytes:
            try:
                reply: bytes = await (await self._channel(link)).call(method, message, authorization)
            except grpc.aio.AioRpcError as error:
                if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                    raise
                unsent = (
                    "retry-after" in dict(error.trailing_metadata() or ()) or "failed to connect" in error.details()
                )
                raise not_ready(error.details()) if unsent else HttpError(502, error.details()) from None
            return reply

        return await self._persist(once)

    async def stream(self, messages: AsyncIterator[bytes], authorization: bytes) -> AsyncIterator[bytes]:
        """It stays with one server, and ends with it."""
        link = await self._choose(time.monotonic() + self._patience)
        link.calls += 1
        try:
            async for reply in (await self._channel(link)).stream(messages, authorization):
                yield reply
        finally:
            link.calls -= 1
