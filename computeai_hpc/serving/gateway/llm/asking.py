"""Ask one of the user's own deployments for a chat completion, as its owner."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.serving.gateway.balancer import Balancer
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.llm.protocol import CALLERS_FAULT, Json


class Said(NamedTuple):
    text: str
    tokens_in: int
    tokens_out: int
    cost: float
    finish: str | None


async def complete(balancer: Balancer, request: Json, hear: Callable[[str], object] = lambda _: None) -> Said:
    """`hear` gets the text as it comes."""
    body = msgspec.json.encode(request | {"stream": True, "stream_options": {"include_usage": True}})
    text, rest, usage, finish, silent = "", b"", None, None, f"{request['model']} gave no answer"
    try:
        async with balancer.ask(b"POST", b"/v1/chat/completions", [balancer.as_owner], body) as reply:
            while data := await reply.read():
                *lines, rest = (rest + data).split(b"\n")
                for event in (msgspec.json.decode(line[5:]) for line in lines if line.startswith(b"data: {")):
                    if "error" in event:
                        raise ComputeAIError(event["error"]["message"])
                    usage = event.get("usage") or usage
                    for choice in event["choices"][:1]:
                        finish = choice.get("finish_reason") or finish
                        if piece := (choice.get("delta") or {}).get("content"):
                            text += piece
                            hear(piece)
            if usage is None:
                kind = InputError if reply.status in CALLERS_FAULT else ComputeAIError
                raise kind(msgspec.json.decode(rest)["error"]["message"] if reply.status != 200 else silent)
    except HttpError as refusal:
        raise ComputeAIError(silent, f"{refusal.message}.", "computeai deployments") from None
    except ConnectionError:
        raise ComputeAIError(silent, "Its server went during the request.", "again") from None
    return Said(text, usage["prompt_tokens"], usage["completion_tokens"], usage["cost"], finish)
