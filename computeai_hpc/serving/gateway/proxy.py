"""The server behind `connect`: one local address that passes each request on to a deployment's servers."""

import asyncio
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from computeai_hpc.serving.gateway import speedups
from computeai_hpc.serving.gateway.admission import read_key
from computeai_hpc.serving.gateway.balancer import Balancer, ServerLink
from computeai_hpc.serving.gateway.http import connections, forwarding
from computeai_hpc.serving.gateway.http.errors import server_lost
from computeai_hpc.serving.gateway.http.listening import in_background
from computeai_hpc.serving.gateway.http.rules import HttpRules
from computeai_hpc.serving.gateway.http.server import HttpRequest, HttpServer
from computeai_hpc.serving.gateway.kinds import get_kind

if TYPE_CHECKING:
    from computeai_hpc.serving.gateway.triton.grpc_proxy import GrpcChannel

_HEADERS_FOR_TRITON = (
    b"authorization",
    b"x-api-key",
    b"inference-header-content-length",
    b"content-encoding",
    b"accept-encoding",
)
# Only the servers know the keys of another member's deployment. Its callers count as one, which bounds their memory.
_UNCHECKED = "unchecked"


class ProxyApp:
    """Answers HTTP and gRPC through a balancer. `socket_folder` is a private folder for the sockets of gRPC."""

    def __init__(self, balancer: Balancer, socket_folder: str) -> None:
        self._balancer = balancer
        self._socket_folder = socket_folder

    @property
    def limit(self) -> int:
        return self._balancer.limit

    @property
    def rules(self) -> HttpRules:
        return get_kind(self._balancer.directory.deployment.kind).http_rules

    def admit(self, authorization: bytes, is_inference: bool) -> str:
        if not self._balancer.directory.is_shared:
            return self._balancer.admission.identify(authorization)
        read_key(authorization)
        return _UNCHECKED

    def is_admitted(self, caller: str) -> bool:
        return caller == _UNCHECKED or self._balancer.admission.is_valid(caller)

    def count_failure(self, is_inference: bool) -> None:
        """Do nothing, because the deployment's servers keep the count."""

    async def answer(self, request: HttpRequest) -> list[bytes]:
        if request.is_streamed:
            return await self._answer_in_pieces(request)
        headers = request.header_lines(*_HEADERS_FOR_TRITON)
        response = await self._balancer.send(request.method, request.target, headers, request.body)
        return response.pieces

    async def _answer_in_pieces(self, request: HttpRequest) -> list[bytes]:
        request.stream.cancel_on_disconnect()
        headers = forwarding.filter_headers(request.headers.items())

        async def open_websocket(link: ServerLink, _: AsyncExitStack) -> asyncio.Transport:
            return await forwarding.open_websocket(link.dial, request, headers)

        try:
            if request.is_upgrade:
                async with self._balancer.hold_server(open_websocket) as far:
                    return await request.stream.join(far)
            async with self._balancer.request(request.method, request.target, headers, request.body) as response:
                return await forwarding.relay_response(response, request)
        except ConnectionError:
            raise server_lost() from None

    async def _open_channel(self, link: ServerLink) -> "GrpcChannel":
        """Open a channel through a socket of ours, which asks for the server's proof. gRPC itself cannot ask."""
        from computeai_hpc.serving.gateway.triton.grpc_proxy import GrpcChannel

        path = f"{self._socket_folder}/{id(link)}"
        listener = await asyncio.get_running_loop().create_unix_server(partial(connections.Splicing, link.dial), path)
        link.cleanup.callback(listener.close)
        channel = GrpcChannel(path)
        link.cleanup.push_async_callback(channel.close)
        return channel

    async def _get_channel(self, link: ServerLink) -> "GrpcChannel":
        if link.grpc_channel is None:
            link.grpc_channel = asyncio.ensure_future(self._open_channel(link))
        return await link.grpc_channel

    async def call(self, method: str, message: bytes, authorization: bytes) -> bytes:
        async def call_at(link: ServerLink) -> bytes:
            channel = await self._get_channel(link)
            return await channel.call_gateway(method, message, authorization)

        return await self._balancer.try_servers(call_at)

    async def stream(self, messages: AsyncIterator[bytes], authorization: bytes) -> AsyncIterator[bytes]:
        """Pass on a gRPC stream, which stays with one server and ends with it."""
        link = await self._balancer.choose_link()
        link.calls += 1
        try:
            channel = await self._get_channel(link)
            async for reply in channel.stream(messages, authorization):
                yield reply
        finally:
            link.end_call()


@asynccontextmanager
async def serve_proxy(balancer: Balancer, listener: socket.socket) -> AsyncIterator[None]:
    """Answer on a listening socket until the block ends. gRPC is offered only if grpcio is installed."""
    async with AsyncExitStack() as stack:
        # A socket's path must be short.
        socket_folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="computeai-", dir="/tmp"))
        stack.push_async_callback(balancer.close)
        app = ProxyApp(balancer, socket_folder)
        dial_grpc = None
        if speedups.has_grpc():
            from computeai_hpc.serving.gateway.triton import grpc_proxy

            dial_grpc = await stack.enter_async_context(grpc_proxy.serve(app, f"{socket_folder}/rpc", grace_seconds=0))
        loop = asyncio.get_running_loop()
        create_server = loop.create_unix_server if listener.family == socket.AF_UNIX else loop.create_server
        server = await create_server(HttpServer(app, dial_grpc), sock=listener)
        stack.callback(server.close)
        in_background(balancer.follow())
        yield
