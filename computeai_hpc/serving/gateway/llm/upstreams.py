"""Where a request may go, and the simplest case of that: a deployment's own engine."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

import msgspec

from computeai_hpc.serving.gateway.gate import Backend, LoadError
from computeai_hpc.serving.gateway.http import replies
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.llm.protocol import BadAnswer
from computeai_hpc.serving.gateway.process import HttpProcess
from computeai_hpc.storage.deployments import routing
from computeai_hpc.storage.deployments.routing import Provider
from computeai_hpc.storage.versions.records import Price

LARGEST_ANSWER = 2**28
ROUTED = b"x-computeai-routed"  # so that a deployment leaves the counting to the router
JSON_HEADER = (b"content-type", b"application/json")
_ENGINE_TAKES = 1800


class UpstreamResponse(Protocol):
    status: int

    def header(self, name: bytes) -> bytes: ...

    async def read(self) -> bytes: ...


async def read_whole(answer: UpstreamResponse, start: bytes = b"") -> bytes:
    data = bytearray(start)
    while piece := await answer.read():
        data += piece
        if len(data) > LARGEST_ANSWER:
            raise BadAnswer("its answer has no end")
    return bytes(data)


class Habits:
    """What a router has learnt of a provider from its answers."""

    counts_streams = True


class Upstream(NamedTuple):
    name: str
    model: str
    ask: Callable[
        [str, bytes, str], AbstractAsyncContextManager[UpstreamResponse]
    ]  # with a path, a body, and Anthropic's betas
    timeout: float
    price: Price
    provider: Provider | None = None
    engine: str = ""  # It is named only for a deployment's own engine.
    problem: str = ""  # why it cannot be asked at present
    habits: Habits | None = None  # Only a provider has them.

    @property
    def protocol(self) -> routing.Protocol:
        return self.provider.protocol if self.provider else "openai"


class Upstreams(Backend):
    def models(self) -> list[str]:
        raise NotImplementedError

    def choices(self, model: str, path: str) -> list[Upstream]:
        """In the order in which to try them."""
        raise NotImplementedError

    def failed(self, upstream: Upstream, seconds: float) -> None:
        self.is_suspect = True

    def _unknown(self, model: str) -> HttpError:
        return HttpError(404, f'expected a model among {", ".join(self.models()) or "none"}, got "{model}"')


class EngineProcess(HttpProcess, Upstreams):
    def models(self) -> list[str]:
        return [self._deployment.name]

    def _ask(self, path: str, body: bytes, betas: str = "") -> AbstractAsyncContextManager[UpstreamResponse]:
        return replies.ask(self.dial, b"POST", path.encode(), [JSON_HEADER], body)

    def choices(self, model: str, path: str) -> list[Upstream]:
        if model not in ("", self._deployment.name):
            raise self._unknown(model)
        own_name = self.filled(self._command.model_name)
        engine = self._command.engine or "unnamed"
        return [Upstream(self._deployment.name, own_name, self._ask, _ENGINE_TAKES, self.revision.price, engine=engine)]

    async def start(self) -> None:
        """Some engines are healthy before they have loaded anything. One for embeddings may refuse this, with a 4xx."""
        await super().start()
        body = {"model": self.filled(self._command.model_name), "prompt": "Hello", "max_tokens": 1}
        try:
            async with asyncio.timeout(_ENGINE_TAKES), self._ask("/v1/completions", msgspec.json.encode(body)) as reply:
                said = await reply.read()
        except OSError as error:
            raise LoadError(f"a test request failed: {error}" if self.is_running else self._reason()) from None
        if reply.status == 500:
            raise LoadError(f"a test request failed: {said.decode(errors='replace')[:500]}")
