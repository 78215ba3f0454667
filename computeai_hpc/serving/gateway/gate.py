"""What every kind of deployment does with a request: check its key, count it, and lend it the engine."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from computeai_hpc.serving.gateway.admission import Admission
from computeai_hpc.serving.gateway.http.connections import Unsent
from computeai_hpc.serving.gateway.http.errors import HttpError, not_ready
from computeai_hpc.serving.gateway.http.server import HttpRequest
from computeai_hpc.storage.deployments.records import BUCKETS_PER_DOUBLING, Deployment, Revision, Server, Use

_NO_ROOM = re.compile(
    r"(?i)out.?of.?memory|MemoryError|bad_alloc|failed to allocate|(cannot|can't) allocate|ResourceExhausted"
    r"|ended with status -9"
)


class LoadError(Exception):
    @property
    def is_for_memory(self) -> bool:
        return _NO_ROOM.search(str(self)) is not None


class Backend:
    """What answers behind the gateway, for one revision."""

    def __init__(self) -> None:
        self.calls, self.is_suspect = 0, False
        self.warnings: list[str] = []
        self.max_batch_size: int | None = None
        self.typed_request: str | None = None

    @property
    def is_running(self) -> bool:
        return True

    async def start(self) -> None:
        """Returns once it answers, or raises LoadError."""

    async def probe(self) -> str | None:
        """What is wrong with it, if anything."""
        return None

    async def news(self) -> tuple[int, int]:
        """Inferences and batches since it was last asked."""
        return 0, 0

    async def stop(self) -> None:
        pass


B = TypeVar("B", bound=Backend)


class Gate(Generic[B]):
    def __init__(self, deployment: Deployment, server: Server) -> None:
        self.limit, self.kind = deployment.request_limit, deployment.kind
        self.admission = Admission(deployment.secret)
        self.backend: B | None = None
        self._deployment, self._name, self._server, self._tally = deployment, deployment.name, server, server.tally

    def backend_for(self, revision: Revision, seen: list[str]) -> B:
        """A container sees the folders in `seen`."""
        raise NotImplementedError

    async def answer(self, request: HttpRequest) -> list[bytes]:
        raise NotImplementedError

    def heard_of(self, others: list[Server]) -> None:
        """The deployment's other servers, past and present."""

    async def close(self) -> None:
        pass

    def admit(self, authorization: bytes, is_inference: bool) -> str:
        try:
            caller = self.admission.caller(authorization)
        except HttpError:
            self._tally.refused += 1
            raise
        if is_inference:
            if self.backend is None and self._server.state == "leaving":  # it is for the successor to count
                raise not_ready(f"{self._name} has moved")
            self._tally.requests += 1
            use = self._tally.keys.get(caller) or self._tally.keys.setdefault(caller, Use())
            use.requests += 1
            use.last = self._server.active = time.time()
            try:
                self.admission.charge(caller)
            except HttpError:
                self.failed(True)
                raise
        return caller

    def is_admitted(self, caller: str) -> bool:
        return self.admission.is_valid(caller)

    def failed(self, is_inference: bool) -> None:
        self._tally.errors += is_inference

    def _succeeded(self, began: float) -> None:
        bucket = int(math.log2((time.perf_counter() - began) * 1e6 + 1) * BUCKETS_PER_DOUBLING)
        self._tally.latencies[bucket] = self._tally.latencies.get(bucket, 0) + 1

    @contextmanager
    def _using(self) -> Iterator[B]:
        if (backend := self.backend) is None:
            raise not_ready(f"{self._name} is starting")
        backend.calls += 1
        try:
            yield backend
        except Unsent:
            raise not_ready(f"{self._name} is restarting") from None
        except ConnectionError:
            raise HttpError(502, "the model's server ended during the request") from None
        except Exception as error:
            self._note(backend, error)
            raise
        finally:
            backend.calls -= 1

    def _note(self, backend: B, error: Exception) -> None:
        """Any other failure of a request."""
