"""gRPC, passed on as bytes. The front splices its connections to this server's private socket."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Protocol

import grpc

from computeai_hpc.serving.gateway.admission import CHECK_KEYS_EVERY
from computeai_hpc.serving.gateway.http.errors import HttpError

SERVICE = "/inference.GRPCInferenceService/"
INFER, STREAM = "ModelInfer", "ModelStreamInfer"
_Code = grpc.StatusCode
_CODES = {
    400: _Code.INVALID_ARGUMENT, 401: _Code.UNAUTHENTICATED, 403: _Code.PERMISSION_DENIED, 404: _Code.NOT_FOUND,
    413: _Code.RESOURCE_EXHAUSTED, 429: _Code.RESOURCE_EXHAUSTED, 502: _Code.UNAVAILABLE, 503: _Code.UNAVAILABLE,
}  # fmt: skip


class GrpcApp(Protocol):
    limit: int

    def admit(self, authorization: bytes, is_inference: bool) -> str: ...

    def is_admitted(self, caller: str) -> bool: ...

    async def call(self, method: str, message: bytes, authorization: bytes) -> bytes: ...

    def stream(self, messages: AsyncIterator[bytes], authorization: bytes) -> AsyncIterator[bytes]: ...


@asynccontextmanager
async def _errors_to(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except HttpError as refusal:
        trailers = (("retry-after", str(refusal.retry_after)),) if refusal.retry_after else ()
        await context.abort(_CODES[refusal.status], refusal.message, trailers)
    except grpc.aio.AioRpcError as error:
        await context.abort(error.code(), error.details() or "", tuple(error.trailing_metadata() or ()))


async def _while_admitted(app: GrpcApp, caller: str, work: Awaitable[None]) -> None:
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=CHECK_KEYS_EVERY))[0]:
            if not app.is_admitted(caller):
                raise HttpError(401, "the API key has been revoked, or has expired")
        task.result()
    finally:
        task.cancel()


class _GrpcHandlers(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, app: GrpcApp) -> None:
        self._app = app

    def service(self, details: Any) -> Any:
        method, app = details.method.removeprefix(SERVICE), self._app
        authorization = dict(details.invocation_metadata).get("authorization", "").encode()

        async def unary(message: bytes, context: Any) -> bytes:
            async with _errors_to(context):
                return await app.call(method, message, authorization)

        async def pass_on(messages: AsyncIterator[bytes], context: Any) -> None:
            async for reply in app.stream(messages, authorization):
                await context.write(reply)

        async def streaming(messages: AsyncIterator[bytes], context: Any) -> None:
            async with _errors_to(context):
                if refused:
                    raise refused
                await _while_admitted(app, caller, pass_on(messages, context))

        try:
            caller = app.admit(authorization, method == INFER)
            refused = None
        except HttpError as refusal:
            refused = refusal
        # As a stream, a refused call has its message left unread.
        is_stream = refused or method == STREAM
        return (
            grpc.stream_stream_rpc_method_handler(streaming)
            if is_stream
            else grpc.unary_unary_rpc_method_handler(unary)
        )


async def listen(app: GrpcApp, path: str) -> Any:
    options = {
        "max_receive_message_length": app.limit,
        "max_connection_idle_ms": 60_000,
        "server_handshake_timeout_ms": 10_000,
    }
    server = grpc.aio.server(handlers=[_GrpcHandlers(app)], options=[(f"grpc.{k}", v) for k, v in options.items()])
    server.add_insecure_port(f"unix:{path}")
    await server.start()
    return server


class Channel:
    def __init__(self, path: str) -> None:
        options = {"max_receive_message_length": -1, "enable_http_proxy": 0, "max_reconnect_backoff_ms": 1000}
        self._channel = grpc.aio.insecure_channel(f"unix:{path}", [(f"grpc.{k}", v) for k, v in options.items()])
        self._methods: dict[str, Callable[..., Awaitable[bytes]]] = {}
        self._is_closed = False

    @contextmanager
    def _until_closed(self) -> Iterator[None]:
        """Closing cancels the calls under way, and a handler that is cancelled leaves its caller waiting."""
        try:
            yield
        except (asyncio.CancelledError, grpc.aio.UsageError):
            if self._is_closed and not ((task := asyncio.current_task()) and task.cancelling()):
                raise HttpError(502, "the server went during the request") from None
            raise

    async def call(self, method: str, message: bytes, authorization: bytes = b"") -> bytes:
        if method not in self._methods:
            self._methods[method] = self._channel.unary_unary(SERVICE + method)
        with self._until_closed():
            return await self._methods[method](message, metadata=_metadata(authorization))

    async def stream(self, messages: AsyncIterator[bytes], authorization: bytes = b"") -> AsyncIterator[bytes]:
        refusals = []

        async def until_refused() -> AsyncIterator[bytes]:
            try:
                async for message in messages:
                    yield message
            except HttpError as refusal:  # raised once the earlier messages have their answers
                refusals.append(refusal)

        call = self._channel.stream_stream(SERVICE + STREAM)(until_refused(), metadata=_metadata(authorization))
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


def _metadata(authorization: bytes) -> tuple[tuple[str, str], ...]:
    return (("authorization", authorization.decode()),) if authorization else ()


def status_of(error: Any) -> int:
    return next((status for status, code in reversed(_CODES.items()) if code == error.code()), 500)
