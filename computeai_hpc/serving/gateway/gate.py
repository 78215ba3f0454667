"""What every kind of deployment does with a request: check its key, count it, and hand it to the backend."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Generic, TypeVar

from computeai_hpc.serving.gateway.admission import Admission
from computeai_hpc.serving.gateway.backend import Backend
from computeai_hpc.serving.gateway.http.connections import Dial, UnsentError
from computeai_hpc.serving.gateway.http.errors import HttpError, not_ready
from computeai_hpc.serving.gateway.http.rules import HttpRules
from computeai_hpc.serving.gateway.http.server import HttpRequest
from computeai_hpc.storage.deployments.records import BUCKETS_PER_DOUBLING, Deployment, Revision, Server, Use

B = TypeVar("B", bound=Backend)


class Gate(Generic[B]):
    """The app of a deployment's server. Each kind of deployment has a subclass."""

    def __init__(self, deployment: Deployment, server: Server, rules: HttpRules) -> None:
        self.limit = deployment.request_limit
        self.rules = rules
        self.admission = Admission(deployment.secret)
        self.backend: B | None = None
        self._deployment = deployment
        self._name = deployment.name
        self._server = server
        self._tally = server.tally

    def create_backend(self, revision: Revision, mounts: list[str]) -> B:
        """Return a backend that has not been started. If it runs in a container, that sees the folders in `mounts`."""
        raise NotImplementedError

    async def answer(self, request: HttpRequest) -> list[bytes]:
        """Return the bytes of the response that have not been streamed, or raise HttpError."""
        raise NotImplementedError

    def serve_grpc(self, socket_folder: Path) -> AbstractAsyncContextManager[Dial | None]:
        """Run a gRPC server during the block, and give the way to reach it. Give None if there is no such server."""
        return nullcontext()

    def note_other_servers(self, others: list[Server]) -> None:
        """Take note of the deployment's other servers, past and present."""

    async def close(self) -> None:
        """Write whatever has not been written yet."""

    def admit(self, authorization: bytes, is_inference: bool) -> str:
        """Return the caller, or raise HttpError. An inference is counted, and charged to its key's rate."""
        try:
            caller = self.admission.identify(authorization)
        except HttpError:
            self._tally.refused += 1
            raise
        if not is_inference:
            return caller
        if self.backend is None and self._server.state == "leaving":  # The successor will count this request.
            raise not_ready(f"{self._name} has moved")
        self._tally.requests += 1
        use = self._tally.keys.get(caller)
        if use is None:
            use = self._tally.keys[caller] = Use()
        use.requests += 1
        use.last = self._server.active = time.time()
        try:
            self.admission.charge(caller)
        except HttpError:
            self.count_failure(is_inference=True)
            raise
        return caller

    def is_admitted(self, caller: str) -> bool:
        return self.admission.is_valid(caller)

    def count_failure(self, is_inference: bool) -> None:
        if is_inference:
            self._tally.errors += 1

    def _record_latency(self, began: float) -> None:
        microseconds = (time.perf_counter() - began) * 1e6
        bucket = int(math.log2(microseconds + 1) * BUCKETS_PER_DOUBLING)
        self._tally.latencies[bucket] = self._tally.latencies.get(bucket, 0) + 1

    def _count_success(self, request: HttpRequest, began: float) -> None:
        request.has_succeeded = True
        self._record_latency(began)

    @contextmanager
    def _use_backend(self) -> Iterator[B]:
        """Give the backend, which is not stopped for an update until the block has ended."""
        backend = self.backend
        if backend is None:
            raise not_ready(f"{self._name} is starting")
        backend.calls += 1
        try:
            yield backend
        except UnsentError:
            raise not_ready(f"{self._name} is restarting") from None
        except ConnectionError:
            raise HttpError(502, "the model's server ended during the request") from None
        except Exception as error:
            self._note_error(backend, error)
            raise
        finally:
            backend.calls -= 1

    def _note_error(self, backend: B, error: Exception) -> None:
        """Take note of a request's failure that was not a lost connection."""
