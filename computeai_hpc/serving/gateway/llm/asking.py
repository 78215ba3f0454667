"""Ask one of the user's own deployments for a chat completion, as its owner."""

from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import msgspec

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.serving.gateway.balancer import Balancer
from computeai_hpc.serving.gateway.http.client import StreamedResponse
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.llm.protocol import CALLERS_FAULT, CHAT, Json


class ChatAnswer(NamedTuple):
    """A model's answer, with what it took."""

    text: str
    tokens_in: int
    tokens_out: int
    cost: float
    finish: str | None


async def _read_events(response: StreamedResponse) -> AsyncIterator[Json]:
    """Yield the events of a chat completion's stream, or raise the error that the server has sent in their place."""
    rest = b""
    while data := await response.read():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data: {"):
                continue
            event = msgspec.json.decode(line.removeprefix(b"data:"))
            if "error" in event:
                raise ComputeAIError(event["error"]["message"])
            yield event
    if response.status != 200:
        error_class = InputError if response.status in CALLERS_FAULT else ComputeAIError
        raise error_class(msgspec.json.decode(rest)["error"]["message"])


async def _read_answer(response: StreamedResponse, on_text: Callable[[str], object]) -> ChatAnswer | None:
    """Return the answer in a stream, or None if the stream ends before its count of tokens."""
    text = ""
    usage = None
    finish = None
    async for event in _read_events(response):
        usage = event.get("usage") or usage
        for choice in event["choices"][:1]:
            finish = choice.get("finish_reason") or finish
            delta = choice.get("delta") or {}
            if piece := delta.get("content"):
                text += piece
                on_text(piece)
    if usage is None:
        return None
    return ChatAnswer(text, usage["prompt_tokens"], usage["completion_tokens"], usage["cost"], finish)


async def complete(balancer: Balancer, request: Json, on_text: Callable[[str], object] = lambda _: None) -> ChatAnswer:
    """Return a chat completion, and call `on_text` with each piece of its text as that arrives."""
    body = msgspec.json.encode(request | {"stream": True, "stream_options": {"include_usage": True}})
    no_answer = f"{request['model']} gave no answer"
    try:
        async with balancer.request(b"POST", CHAT.encode(), [balancer.owner_header], body) as response:
            answer = await _read_answer(response, on_text)
    except HttpError as error:
        raise ComputeAIError(no_answer, f"{error.message}.", "computeai deployments") from None
    except ConnectionError:
        raise ComputeAIError(no_answer, "Its server went during the request.", "the same command again") from None
    if answer is None:
        raise ComputeAIError(no_answer)
    return answer
