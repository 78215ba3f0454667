"""Any HTTP service, behind keys. Requests and answers are passed on as they are, less the key."""

import time

from computeai_hpc.serving.gateway.gate import Gate
from computeai_hpc.serving.gateway.http import replies
from computeai_hpc.serving.gateway.http.server import HttpRequest
from computeai_hpc.serving.gateway.process import HttpProcess
from computeai_hpc.storage.deployments.records import Revision

_HOLDER = b"x-computeai-holder"


class Passthrough(Gate[HttpProcess]):
    def backend_for(self, revision: Revision, seen: list[str]) -> HttpProcess:
        return HttpProcess(self._deployment, revision)

    def admit(self, authorization: bytes, is_inference: bool) -> str:
        return super().admit(authorization, True)

    def failed(self, is_inference: bool) -> None:
        super().failed(True)

    async def answer(self, request: HttpRequest) -> list[bytes]:
        began, key = time.perf_counter(), self.admission.keys.get(request.caller)
        headers = replies.passed_on(request.headers.items(), b"authorization", b"x-api-key", _HOLDER)
        headers.append((_HOLDER, (key.holder if key else self._deployment.owner).encode()))
        request.outlet.end_with_the_caller()
        try:
            with self._using() as process:
                if request.is_upgrade:
                    far = await replies.upgraded(process.dial, request, headers)
                    request.has_succeeded = True
                    self._succeeded(began)
                    return await request.outlet.join(far)
                async with replies.ask(process.dial, request.method, request.target, headers, request.body) as reply:
                    process.is_suspect |= reply.status >= 500
                    if reply.status < 400:
                        request.has_succeeded = True
                        self._succeeded(began)
                    return await replies.relay(reply, request)
        finally:
            self._server.active = time.time()
