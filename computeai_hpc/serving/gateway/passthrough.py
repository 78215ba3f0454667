"""Any HTTP service, behind keys. Requests and answers are passed on as they are, less the key."""

import time

from computeai_hpc.serving.gateway.gate import Gate
from computeai_hpc.serving.gateway.http import client, forwarding
from computeai_hpc.serving.gateway.http.server import HttpRequest
from computeai_hpc.serving.gateway.process import HttpProcess
from computeai_hpc.storage.deployments.records import Revision

_HOLDER = b"x-computeai-holder"


class Passthrough(Gate[HttpProcess]):
    """The gate of a user's own service. Every request counts as an inference, whatever its method."""

    def create_backend(self, revision: Revision, mounts: list[str]) -> HttpProcess:
        return HttpProcess(self._deployment, revision)

    def admit(self, authorization: bytes, is_inference: bool) -> str:
        return super().admit(authorization, is_inference=True)

    def count_failure(self, is_inference: bool) -> None:
        super().count_failure(is_inference=True)

    def _make_headers(self, request: HttpRequest) -> list[tuple[bytes, bytes]]:
        """Return the request's headers, with the name of the key's holder in place of the key."""
        key = self.admission.keys.get(request.caller)
        holder = key.holder if key else self._deployment.owner
        headers = forwarding.filter_headers(request.headers.items(), b"authorization", b"x-api-key", _HOLDER)
        return [*headers, (_HOLDER, holder.encode())]

    async def answer(self, request: HttpRequest) -> list[bytes]:
        began = time.perf_counter()
        headers = self._make_headers(request)
        request.stream.cancel_on_disconnect()
        try:
            with self._use_backend() as process:
                if request.is_upgrade:
                    far = await forwarding.open_websocket(process.dial, request, headers)
                    self._count_success(request, began)
                    return await request.stream.join(far)
                async with client.request(process.dial, request.method, request.target, headers, request.body) as reply:
                    if reply.status >= 500:
                        process.is_suspect = True
                    if reply.status < 400:
                        self._count_success(request, began)
                    return await forwarding.relay_response(reply, request)
        finally:
            self._server.active = time.time()
