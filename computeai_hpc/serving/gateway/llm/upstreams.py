"""Where a request may go, and the simplest case of that: a deployment's own engine."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from computeai_hpc.serving.gateway.backend import Backend, LoadError
from computeai_hpc.serving.gateway.http import client
from computeai_hpc.serving.gateway.http.client import StreamedResponse
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.llm.protocol import COMPLETIONS, BadAnswer
from computeai_hpc.serving.gateway.process import HttpProcess
from computeai_hpc.storage.deployments import routing
from computeai_hpc.storage.deployments.routing import Provider
from computeai_hpc.storage.versions.records import Price

LARGEST_ANSWER = 2**28
ROUTED = b"x-computeai-routed"  # With this header, a deployment leaves the counting to the router.
JSON_HEADER = (b"content-type", b"application/json")
_ENGINE_TIMEOUT = 1800

PendingResponse = AbstractAsyncContextManager[StreamedResponse]


async def read_whole(answer: StreamedResponse, start: bytes = b"") -> bytes:
    """Return the whole body of a response, of which `start` has been read already."""
    data = bytearray(start)
    while piece := await answer.read():
        data += piece
        if len(data) > LARGEST_ANSWER:
            raise BadAnswer("its answer has no end")
    return bytes(data)


@dataclass
class ProviderTraits:
    """What a router has learnt of a provider from its answers."""

    counts_streams: bool = True


class Upstream(NamedTuple):
    """One place that may answer a request: an engine, another deployment, or a provider's model."""

    name: str
    model: str
    post: Callable[[str, bytes, str], PendingResponse]  # This takes a path, a body, and Anthropic's betas.
    timeout: float
    price: Price
    provider: Provider | None = None
    engine: str = ""  # This is named only for a deployment's own engine.
    problem: str = ""  # This says why the upstream cannot be asked at present.
    traits: ProviderTraits | None = None  # Only a provider has them.

    @property
    def protocol(self) -> routing.Protocol:
        return self.provider.protocol if self.provider else "openai"


class Upstreams(Backend):
    """A backend that answers for language models."""

    def models(self) -> list[str]:
        """Return the names of the models that callers may ask for."""
        raise NotImplementedError

    def choices(self, model: str, path: str) -> list[Upstream]:
        """Return the upstreams for a request in the order in which to try them, or raise HttpError."""
        raise NotImplementedError

    def note_failure(self, upstream: Upstream, seconds: float) -> None:
        """Note that an upstream has failed, and is best avoided for so many seconds."""
        self.is_suspect = True

    def _make_unknown_model_error(self, model: str) -> HttpError:
        known = ", ".join(self.models()) or "none"
        return HttpError(404, f'expected a model among {known}, got "{model}"')


class EngineProcess(HttpProcess, Upstreams):
    """A deployment's own engine, such as vLLM, which is its only upstream."""

    def models(self) -> list[str]:
        return [self._deployment.name]

    def _post(self, path: str, body: bytes, betas: str = "") -> PendingResponse:
        return client.request(self.dial, b"POST", path.encode(), [JSON_HEADER], body)

    def choices(self, model: str, path: str) -> list[Upstream]:
        name = self._deployment.name
        if model not in ("", name):
            raise self._make_unknown_model_error(model)
        name_in_engine = self.fill_placeholders(self._command.model_name)
        engine = self._command.engine or "unnamed"
        return [Upstream(name, name_in_engine, self._post, _ENGINE_TIMEOUT, self.revision.price, engine=engine)]

    async def start(self) -> None:
        """Start the engine and send it a test request, since some engines are healthy before they have loaded anything.

        An engine for embeddings may refuse that request with a 4xx, which is no failure.
        """
        await super().start()
        body = {"model": self.fill_placeholders(self._command.model_name), "prompt": "Hello", "max_tokens": 1}
        try:
            async with asyncio.timeout(_ENGINE_TIMEOUT), self._post(COMPLETIONS, msgspec.json.encode(body)) as response:
                text = await response.read()
        except OSError as error:
            reason = f"a test request failed: {error}" if self.is_running else self._describe_exit()
            raise LoadError(reason) from None
        if response.status == 500:
            raise LoadError(f"a test request failed: {text.decode(errors='replace')[:500]}")
