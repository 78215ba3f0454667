"""gRPC, passed on as bytes. The HTTP server splices gRPC connections to this server's private socket."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Protocol

import grpc

from computeai_hpc.serving.gateway.admission import CHECK_KEYS_EVERY
from computeai_hpc.serving.gateway.http import connections
from computeai_hpc.serving.gateway.http.errors import HttpError, not_ready, server_lost

SERVICE = "/inference.GRPCInferenceService/"
INFER = "ModelInfer"
STREAM = "ModelStreamInfer"
_Code = grpc.StatusCode
_CODES = {
    400: _Code.INVALID_ARGUMENT, 401: _Code.UNAUTHENTICATED, 403: _Code.PERMISSION_DENIED, 404: _Code.NOT_FOUND,
    413: _Code.RESOURCE_EXHAUSTED, 429: _Code.RESOURCE_EXHAUSTED, 502: _Code.UNAVAILABLE, 503: _Code.UNAVAILABLE,
}  # fmt: skip


class GrpcApp(Protocol):
    """What the gRPC server needs from whatever answers its calls. Messages are encoded protobuf."""

    @property
    def limit(self) -> int: ...

    def admit(self, authorization: bytes, is_inference: bool) -> str: ...

    def is_admitted(self, caller: str) -> bool: ...

    async def call(self, method: str, message: bytes, authorization: bytes) -> bytes: ...

    def stream(self, messages: AsyncIterator[bytes], authorization: bytes) -> AsyncIterator[bytes]: ...


@asynccontextmanager
async def _report_errors_to(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except HttpError as error:
        trailers = (("retry-after", str(error.retry_after)),) if error.retry_after else ()
        await context.abort(_CODES[error.status], error.message, trailers)
    except grpc.aio.AioRpcError as error:
        await context.abort(error.code(), error.details() or "", tuple(error.trailing_metadata() or ()))


async def _run_while_admitted(app: GrpcApp, caller: str, work: Awaitable[None]) -> None:
    task = asyncio.ensure_future(work)
    try:
        while True:
            await asyncio.wait([task], timeout=CHECK_KEYS_EVERY)
            if task.done():
                return task.result()
            if not app.is_admitted(caller):
                raise HttpError(401, "the API key has been revoked, or has expired")
    finally:
        task.cancel()


def _make_refusing_handler(error: HttpError) -> Any:
    """Return a handler that refuses a call. It takes the call as a stream, so that the message is never read."""

    async def refuse(messages: AsyncIterator[bytes], context: Any) -> None:
        async with _report_errors_to(context):
            raise error

    return grpc.stream_stream_rpc_method_handler(refuse)


class _GrpcHandlers(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, app: GrpcApp) -> None:
        self._app = app

    def service(self, details: Any) -> Any:
        app = self._app
        method = details.method.removeprefix(SERVICE)
        authorization = dict(details.invocation_metadata).get("authorization", "").encode()
        try:
            caller = app.admit(authorization, method == INFER)
        except HttpError as error:
            return _make_refusing_handler(error)

        async def answer_call(message: bytes, context: Any) -> bytes:
            async with _report_errors_to(context):
                return await app.call(method, message, authorization)

        async def pass_on(messages: AsyncIterator[bytes], context: Any) -> None:
            async for reply in app.stream(messages, authorization):
                await context.write(reply)

        async def answer_stream(messages: AsyncIterator[bytes], context: Any) -> None:
            async with _report_errors_to(context):
                await _run_while_admitted(app, caller, pass_on(messages, context))

        if method == STREAM:
            return grpc.stream_stream_rpc_method_handler(answer_stream)
        return grpc.unary_unary_rpc_method_handler(answer_call)


@asynccontextmanager
async def serve(app: GrpcApp, path: str, grace_seconds: float) -> AsyncIterator[connections.Dial]:
    """Answer gRPC on a Unix socket during the block, and give the way to reach that socket."""
    options = [
        ("grpc.max_receive_message_length", app.limit),
        ("grpc.max_connection_idle_ms", 60_000),
        ("grpc.server_handshake_timeout_ms", 10_000),
    ]
    server = grpc.aio.server(handlers=[_GrpcHandlers(app)], options=options)
    server.add_insecure_port(f"unix:{path}")
    await server.start()
    try:
        yield partial(connections.dial_socket, path)
    finally:
        await server.stop(grace_seconds)


class GrpcChannel:
    """Calls the inference service at a Unix socket, with messages that are already encoded."""

    def __init__(self, path: str) -> None:
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.max_reconnect_backoff_ms", 1000),
        ]
        self._channel = grpc.aio.insecure_channel(f"unix:{path}", options)
        self._methods: dict[str, Callable[..., Awaitable[bytes]]] = {}
        self._is_closed = False

    @contextmanager
    def _until_closed(self) -> Iterator[None]:
        """Turn the cancelling that `close` causes into an error. A cancelled handler leaves its caller waiting."""
        try:
            yield
        except (asyncio.CancelledError, grpc.aio.UsageError):
            task = asyncio.current_task()
            is_cancelled_by_caller = task is not None and task.cancelling() > 0
            if self._is_closed and not is_cancelled_by_caller:
                raise server_lost() from None
            raise

    async def call(self, method: str, message: bytes, authorization: bytes = b"") -> bytes:
        if method not in self._methods:
            self._methods[method] = self._channel.unary_unary(SERVICE + method)
        with self._until_closed():
            return await self._methods[method](message, metadata=_make_metadata(authorization))

    async def call_gateway(self, method: str, message: bytes, authorization: bytes) -> bytes:
        """Call a deployment's server. If it is away, raise the HttpError on which a balancer tries another server."""
        try:
            return await self.call(method, message, authorization)
        except grpc.aio.AioRpcError as error:
            if error.code() not in (_Code.UNAVAILABLE, _Code.CANCELLED):
                raise
            if "retry-after" in dict(error.trailing_metadata() or ()) or "failed to connect" in error.details():
                raise not_ready(error.details()) from None
            raise HttpError(502, error.details()) from None

    async def stream(self, messages: AsyncIterator[bytes], authorization: bytes = b"") -> AsyncIterator[bytes]:
        refusals = []

        async def until_refused() -> AsyncIterator[bytes]:
            try:
                async for message in messages:
                    yield message
            except HttpError as refusal:  # This is raised once the earlier messages have their answers.
                refusals.append(refusal)

        call = self._channel.stream_stream(SERVICE + STREAM)(until_refused(), metadata=_make_metadata(authorization))
        try:
            with self._until_closed():
                async for reply in call:
                    yield reply
        finally:
            call.cancel()
        if refusals:
            raise refusals[0]

    async def close(self) -> None:
        self._is_closed = True
        await self._channel.close()


def _make_metadata(authorization: bytes) -> tuple[tuple[str, str], ...]:
    return (("authorization", authorization.decode()),) if authorization else ()


def is_server_error(error: Exception) -> bool:
    """Return whether this is a gRPC error that blames the server, and not the request."""
    if not isinstance(error, grpc.aio.AioRpcError):
        return False
    return not any(code == error.code() for status, code in _CODES.items() if status < 500)
