"""The routes of the KServe v2 protocol that are open, and what is checked on the way to Triton."""

import re
import time
import zlib
from collections.abc import AsyncIterator
from urllib.parse import quote, unquote

import grpc

from computeai_hpc.serving.gateway.gate import Gate
from computeai_hpc.serving.gateway.http import replies
from computeai_hpc.serving.gateway.http.errors import HttpError, response, too_large
from computeai_hpc.serving.gateway.http.server import HttpRequest
from computeai_hpc.serving.gateway.triton import grpc_proxy
from computeai_hpc.serving.gateway.triton.schema import Schema
from computeai_hpc.serving.gateway.triton.server import Triton
from computeai_hpc.storage.deployments.records import Revision
from computeai_hpc.storage.file_formats.protobuf import ProtobufMessage

_ROUTE = re.compile(
    rb"/v2(?:/health/(?:live|ready)|/models/stats"
    rb"|/models/([^/?]+)(/versions/\d{1,9})?(/infer|/generate|/generate_stream|/ready|/config|/stats)?)?/?(?:\?.*)?"
)
_INFERENCES = (b"/infer", b"/generate", b"/generate_stream")
_OF_THE_SERVER = ("ServerLive", "ServerReady", "ServerMetadata")
_OF_A_MODEL = ("ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics", grpc_proxy.INFER)
_CLOSED = "only inference, health, and a model's metadata, configuration and statistics are open"
_BINARY = b"inference-header-content-length"
_LARGEST_PARSED = 20_000  # fields: a request of millions would hold up the others


class KServe(Gate[Triton]):
    def backend_for(self, revision: Revision, seen: list[str]) -> Triton:
        return Triton(self._deployment, revision, seen)

    def _note(self, backend: Triton, error: Exception) -> None:
        backend.is_suspect |= isinstance(error, grpc.aio.AioRpcError) and grpc_proxy.status_of(error) >= 500

    def _model(self, triton: Triton, asked: str) -> str:
        if (name := triton.main if asked == self._name else asked) not in triton.schemas:
            known = ", ".join(dict.fromkeys([*[self._name] * bool(triton.main), *triton.schemas]))
            raise HttpError(404, f'expected a model among {known}, got "{asked}"')
        return str(name)

    async def answer(self, request: HttpRequest) -> list[bytes]:
        began, route = time.perf_counter(), _ROUTE.fullmatch(request.target)
        if route is None:
            raise HttpError(403, _CLOSED)
        is_inference = route[3] in _INFERENCES
        if request.method != (expected := b"POST" if is_inference else b"GET"):
            raise HttpError(405, f"expected {expected.decode()}, got {request.method.decode()}")
        if request.target.startswith(b"/v2/health/live"):
            return [response(200)]
        with self._using() as triton:
            target, body = request.target.partition(b"?")[0].rstrip(b"/"), b""
            if route[1]:
                model = self._model(triton, unquote(route[1]))
                target = b"/v2/models/%b%b%b" % (quote(model).encode(), route[2] or b"", route[3] or b"")
            if is_inference:
                body = self._unpacked(request)
                if route[3] != b"/infer":
                    return await self._generate(triton, triton.schemas[model], request, target, body)
                triton.schemas[model].check_http(body, request.headers.get(_BINARY))
            answer = await triton.http.send(
                request.method, target, request.header_lines(_BINARY, b"accept-encoding"), body
            )
            if is_inference and answer.status == 200:
                request.has_succeeded = True
                self._succeeded(began)
            triton.is_suspect |= answer.status >= 500
            return answer.pieces

    async def _generate(
        self, triton: Triton, schema: Schema, request: HttpRequest, target: bytes, body: bytes
    ) -> list[bytes]:
        began = time.perf_counter()
        # Triton converts the values of such a request without a check, and would wrap 300 round to 44.
        if not triton.is_repository and any(slot.datatype != "BYTES" for slot in schema.inputs.values()):
            raise HttpError(400, "expected /infer, since /generate is for models that take only text")
        if not request.is_streamed:
            answer = await triton.http.send(b"POST", target, b"", body)
            status, pieces = answer
        else:
            request.outlet.end_with_the_caller()
            async with replies.ask(triton.http.dial, b"POST", target, (), body) as reply:
                status, pieces = reply.status, await replies.relay(reply, request)
        if status == 200:
            request.has_succeeded = True
            self._succeeded(began)
        return pieces

    def _unpacked(self, request: HttpRequest) -> bytes:
        if request.headers.get(b"content-encoding", b"identity").lower() == b"identity":
            return request.body
        try:
            body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(request.body, self.limit + 1)
        except zlib.error:
            raise HttpError(400, "expected a body in gzip or deflate, as Content-Encoding is set") from None
        if len(body) > self.limit:
            raise too_large(self.limit)
        return body

    def _checked(self, triton: Triton, message: bytes, is_inference: bool) -> bytes:
        try:
            request = ProtobufMessage(message, _LARGEST_PARSED)
            model = self._model(triton, asked := request.text(1))
            if is_inference:
                triton.schemas[model].check_rpc(request)
        except (ValueError, IndexError) as error:
            raise HttpError(400, f"the message cannot be read: {error}") from None
        return (
            message if model == asked else message + ProtobufMessage.field(1, model.encode())
        )  # the last of a field counts

    async def call(self, method: str, message: bytes, authorization: bytes) -> bytes:
        began = time.perf_counter()
        if method not in (*_OF_A_MODEL, *_OF_THE_SERVER):
            raise HttpError(403, _CLOSED)
        try:
            with self._using() as triton:
                if method in _OF_A_MODEL and (message or method != "ModelStatistics"):
                    message = self._checked(triton, message, method == grpc_proxy.INFER)
                reply = await triton.rpc.call(method, message)
        except Exception:  # not a caller's cancelling
            self.failed(method == grpc_proxy.INFER)
            raise
        if method == grpc_proxy.INFER:
            self._succeeded(began)
        return reply

    async def stream(self, messages: AsyncIterator[bytes], authorization: bytes) -> AsyncIterator[bytes]:
        async def checked() -> AsyncIterator[bytes]:
            async for message in messages:
                self.admit(authorization, True)  # each time, since a key may be revoked
                try:
                    yield self._checked(triton, message, True)
                except HttpError:
                    self.failed(True)
                    raise

        with self._using() as triton:
            async for reply in triton.rpc.stream(checked()):
                yield reply
