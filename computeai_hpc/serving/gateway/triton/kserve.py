"""The routes of the KServe v2 protocol that are open, and what is checked on the way to Triton."""

import re
import time
import zlib
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from urllib.parse import quote, unquote

from computeai_hpc.serving.gateway import speedups
from computeai_hpc.serving.gateway.gate import Gate
from computeai_hpc.serving.gateway.http import client, forwarding
from computeai_hpc.serving.gateway.http.connections import Dial, HttpResponse
from computeai_hpc.serving.gateway.http.errors import HttpError, encode_response, too_large
from computeai_hpc.serving.gateway.http.server import HttpRequest
from computeai_hpc.serving.gateway.triton.schema import Schema
from computeai_hpc.serving.gateway.triton.server import Triton
from computeai_hpc.storage.deployments.records import Revision
from computeai_hpc.storage.file_formats.protobuf import ProtobufMessage

_ROUTE = re.compile(
    rb"/v2(?:/health/(?:live|ready)|/models/stats"
    rb"|/models/([^/?]+)(/versions/\d{1,9})?(/infer|/generate|/generate_stream|/ready|/config|/stats)?)?/?(?:\?.*)?"
)
_INFERENCES = (b"/infer", b"/generate", b"/generate_stream")
_INFER = "ModelInfer"
_SERVER_METHODS = ("ServerLive", "ServerReady", "ServerMetadata")
_MODEL_METHODS = ("ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics", _INFER)
_MODEL_NAME_FIELD = 1
_CLOSED = "only inference, health, and a model's metadata, configuration and statistics are open"
_BINARY = b"inference-header-content-length"
_MOST_FIELDS = 20_000  # Parsing a message with millions of fields would hold up the other requests.


class KServe(Gate[Triton]):
    """The gate of a Triton deployment. It speaks HTTP, and also gRPC if grpcio is installed."""

    def create_backend(self, revision: Revision, mounts: list[str]) -> Triton:
        return Triton(self._deployment, revision, mounts)

    def serve_grpc(self, socket_folder: Path) -> AbstractAsyncContextManager[Dial | None]:
        if not speedups.has_grpc():
            return super().serve_grpc(socket_folder)
        from computeai_hpc.serving.gateway.triton import grpc_proxy

        return grpc_proxy.serve(self, f"{socket_folder}/rpc", grace_seconds=1)

    def _note_error(self, backend: Triton, error: Exception) -> None:
        if backend.is_blamed_by(error):
            backend.is_suspect = True

    def _find_model(self, triton: Triton, asked: str) -> str:
        """Return Triton's own name for a model. The main model also answers to the deployment's name."""
        name = triton.main if asked == self._name else asked
        if name is not None and name in triton.schemas:
            return name
        known = list(triton.schemas)
        if triton.main:
            known.insert(0, self._name)
        raise HttpError(404, f'expected a model among {", ".join(dict.fromkeys(known))}, got "{asked}"')

    async def answer(self, request: HttpRequest) -> list[bytes]:
        began = time.perf_counter()
        asked, version, action = _parse_route(request)
        if request.target.startswith(b"/v2/health/live"):
            return [encode_response(200)]
        with self._use_backend() as triton:
            if asked:
                model = self._find_model(triton, unquote(asked))
                target = b"/v2/models/%b%b%b" % (quote(model).encode(), version, action)
            else:
                target = request.target.partition(b"?")[0].rstrip(b"/")
            is_inference = action in _INFERENCES
            body = []
            if is_inference:
                body = self._decompress_body(request)
                if action != b"/infer":
                    return await self._generate(triton, triton.schemas[model], request, target, b"".join(body))
                triton.schemas[model].check_http(body, request.headers.get(_BINARY))
            answer = await _pass_on(triton, request, target, body)
            if is_inference and answer.status == 200:
                self._count_success(request, began)
            elif answer.status >= 500:
                triton.is_suspect = True
            return answer.pieces

    async def _generate(
        self, triton: Triton, schema: Schema, request: HttpRequest, target: bytes, body: bytes
    ) -> list[bytes]:
        began = time.perf_counter()
        # Triton converts the values of such a request without a check, and would wrap 300 round to 44.
        if not triton.is_repository and any(slot.datatype != "BYTES" for slot in schema.inputs.values()):
            raise HttpError(400, "expected /infer, since /generate is for models that take only text")
        if request.is_streamed:
            request.stream.cancel_on_disconnect()
            async with client.request(triton.http.dial, b"POST", target, (), body) as response:
                status = response.status
                pieces = await forwarding.relay_response(response, request)
        else:
            status, pieces = await triton.http.send(b"POST", target, b"", body)
        if status == 200:
            self._count_success(request, began)
        return pieces

    def _decompress_body(self, request: HttpRequest) -> list[bytes]:
        if request.headers.get(b"content-encoding", b"identity").lower() == b"identity":
            return request.pieces
        gzip_or_deflate = zlib.decompressobj(zlib.MAX_WBITS | 32)
        try:
            body = gzip_or_deflate.decompress(request.body, self.limit + 1)
        except zlib.error:
            raise HttpError(400, "expected a body in gzip or deflate, as Content-Encoding is set") from None
        if len(body) > self.limit:
            raise too_large(self.limit)
        return [body]

    def _check_message(self, triton: Triton, message: bytes, is_inference: bool) -> bytes:
        """Return a gRPC message with Triton's own name for its model, or raise HttpError."""
        try:
            request = ProtobufMessage(message, _MOST_FIELDS)
            asked = request.text(_MODEL_NAME_FIELD)
            model = self._find_model(triton, asked)
            if is_inference:
                triton.schemas[model].check_rpc(request)
        except (ValueError, IndexError) as error:
            raise HttpError(400, f"the message cannot be read: {error}") from None
        if model == asked:
            return message
        # In protobuf, the last value of a field counts.
        return message + ProtobufMessage.field(_MODEL_NAME_FIELD, model.encode())

    async def call(self, method: str, message: bytes, authorization: bytes) -> bytes:
        """Answer a gRPC call."""
        began = time.perf_counter()
        if method not in _MODEL_METHODS and method not in _SERVER_METHODS:
            raise HttpError(403, _CLOSED)
        is_inference = method == _INFER
        is_about_all_models = method == "ModelStatistics" and not message
        try:
            with self._use_backend() as triton:
                if method in _MODEL_METHODS and not is_about_all_models:
                    message = self._check_message(triton, message, is_inference)
                reply = await triton.get_channel().call(method, message)
        except Exception:  # A call that its caller cancels is not counted as a failure.
            self.count_failure(is_inference)
            raise
        if is_inference:
            self._record_latency(began)
        return reply

    async def stream(self, messages: AsyncIterator[bytes], authorization: bytes) -> AsyncIterator[bytes]:
        """Answer a gRPC stream of inferences."""

        async def check_each() -> AsyncIterator[bytes]:
            async for message in messages:
                self.admit(authorization, is_inference=True)  # The key may have been revoked since the last message.
                try:
                    yield self._check_message(triton, message, is_inference=True)
                except HttpError:
                    self.count_failure(is_inference=True)
                    raise

        with self._use_backend() as triton:
            async for reply in triton.get_channel().stream(check_each()):
                yield reply


async def _pass_on(triton: Triton, request: HttpRequest, target: bytes, body: list[bytes]) -> HttpResponse:
    """Send a checked request to Triton, with its binary inputs in shared memory if they are large."""
    encoding = request.header_lines(b"accept-encoding")
    if body and _BINARY in request.headers:
        answer = await triton.shared_inputs.send(target, encoding, body, int(request.headers[_BINARY]))
        if answer:
            return answer
    return await triton.http.send(request.method, target, encoding + request.header_lines(_BINARY), *body)


def _parse_route(request: HttpRequest) -> tuple[bytes, ...]:
    """Return the model, the version and the action in a request's path, or raise HttpError. Each may be empty."""
    route = _ROUTE.fullmatch(request.target)
    if route is None:
        raise HttpError(403, _CLOSED)
    expected = b"POST" if route[3] in _INFERENCES else b"GET"
    if request.method != expected:
        raise HttpError(405, f"expected {expected.decode()}, got {request.method.decode()}")
    return route.groups(b"")
