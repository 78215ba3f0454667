"""Hold a conversation with one model."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from computeai_hpc.client.connect.target import CallTarget, find_target
from computeai_hpc.common.units import money
from computeai_hpc.errors import InputError
from computeai_hpc.serving.gateway.balancer import Balancer
from computeai_hpc.serving.gateway.kinds import get_kind
from computeai_hpc.serving.gateway.llm.asking import complete
from computeai_hpc.serving.gateway.llm.protocol import classify_ending

if TYPE_CHECKING:
    from computeai_hpc.client import Client


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    system: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, least, most in (("temperature", 0, 2), ("top_p", 0, 1), ("max_tokens", 1, 10**7)):
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise InputError(f"{name.replace('_', '-')} must be from {least} to {most:,}")


class Turn(msgspec.Struct, frozen=True, kw_only=True):
    """One answer of the model, with what it has cost."""

    model: str
    text: str
    tokens_in: int
    tokens_out: int
    cost: float
    seconds: float
    finish: str | None

    def __str__(self) -> str:
        cut = ", cut off at its limit" if classify_ending(self.finish) == "length" else ""
        tokens = f"{self.tokens_in:,} tokens in, {self.tokens_out:,} out"
        return f"{tokens}, {self.seconds:.1f} s, cost {money(self.cost, '')}{cut}"


def _find_model(client: "Client", typed: str) -> tuple[CallTarget, str]:
    """Return the deployment to call and the model to ask it for. The user's own come before a project's."""
    try:
        deployment, model = client.routes.resolve_model(typed)
    except InputError:
        deployment, _, model = typed.partition("/")
        if client.deployments.find_shared(deployment) is None:
            raise
    else:
        return find_target(client, deployment), model
    target = find_target(client, deployment)
    kind = get_kind(target.read_when_ready().deployment.kind)
    if kind.follows_routes and not model:
        raise InputError(f"{typed} is a router", fix=f"{typed}/MODEL")
    if not (kind.can_chat or kind.follows_routes):
        raise InputError(f"{deployment} is not a language model", fix=f"computeai {kind.use_command} {deployment}")
    return target, model or target.name


class Conversation:
    def __init__(self, client: "Client", name: str) -> None:
        self.name = name
        self._client = client
        self._target, self._model = _find_model(client, name)
        self.messages: list[dict[str, str]] = []

    async def send(self, text: str, sampling: Sampling, hear: Callable[[str], object]) -> Turn:
        """Send a message, and pass the answer's pieces to `hear`. A turn that fails or is cancelled is forgotten."""
        balancer = await asyncio.to_thread(Balancer, self._target.find_servers, self._client.locate)
        began = time.monotonic()
        settings = {name: value for name, value in msgspec.structs.asdict(sampling).items() if value is not None}
        system = [{"role": "system", "content": settings.pop("system")}] if "system" in settings else []
        question = {"role": "user", "content": text.encode(errors="replace").decode()}
        answer = await complete(
            balancer, {"model": self._model, "messages": [*system, *self.messages, question], **settings}, hear
        )
        self.messages += [question, {"role": "assistant", "content": answer.text}]
        return Turn(model=self.name, seconds=time.monotonic() - began, **answer._asdict())
