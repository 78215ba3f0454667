"""A caller's request, in the form that one upstream takes."""

from typing import NamedTuple

from computeai_hpc.serving.gateway.llm import anthropic, confinement, dialects, stored
from computeai_hpc.serving.gateway.llm.failures import UpstreamError
from computeai_hpc.serving.gateway.llm.protocol import CHAT, MESSAGES, RESPONSES, Json, cannot_send
from computeai_hpc.serving.gateway.llm.responses import requests
from computeai_hpc.serving.gateway.llm.upstreams import Upstream

# A stream would lack what these ask for, or cannot be had with them.
_NEED_A_WHOLE_ANSWER = (
    *("logprobs", "prompt_logprobs", "return_token_ids", "echo", "best_of", "use_beam_search"),
    *("audio", "web_search_options", "moderation"),
)


class UpstreamRequest(NamedTuple):
    path: str
    body: Json


def as_chat(path: str, body: Json, upstream: Upstream) -> Json:
    if path not in (MESSAGES, RESPONSES):
        return body
    made = anthropic.request_to_openai(body) if path == MESSAGES else requests.to_chat(body)
    return made if upstream.provider else dialects.with_one_system_message(made)


def _for_anthropic(path: str, body: Json, upstream: Upstream) -> UpstreamRequest:
    if path == MESSAGES:
        return UpstreamRequest(MESSAGES, anthropic.without_our_thinking(body))
    if path not in (CHAT, RESPONSES):
        raise UpstreamError(f"it has no {path}", 404, 0)
    return UpstreamRequest(MESSAGES, anthropic.request_from_openai(as_chat(path, body, upstream)))


def _for_chat(path: str, body: Json, upstream: Upstream) -> UpstreamRequest:
    made = as_chat(path, body, upstream)
    if path == MESSAGES and made["messages"][-1]["role"] == "assistant":  # Chat would answer it, not go on with it.
        raise cannot_send("a last message with the role assistant")
    if path in (MESSAGES, RESPONSES):
        path = CHAT
    if made.get("stream"):
        made = made | {"stream_options": (made.get("stream_options") or {}) | {"include_usage": True}}
    if upstream.provider is None:
        made = confinement.confined(dialects.for_engine(made, upstream.engine))
    elif upstream.protocol == "zhipu":
        made = dialects.for_zhipu(made)
    elif path == CHAT:
        made = dialects.for_openai(made, upstream.provider)
    return UpstreamRequest(path, made)


def call_for(path: str, body: Json, upstream: Upstream) -> UpstreamRequest:
    """Raise Untranslatable or UpstreamError if this upstream cannot be given the request."""
    translate = _for_anthropic if upstream.protocol == "anthropic" else _for_chat
    call = translate(path, body, upstream)
    if upstream.provider:
        stored.refuse_references(call.body)
    return UpstreamRequest(call.path, call.body | {"model": upstream.model})


def can_be_streamed(path: str, body: Json) -> bool:
    """Return whether the same answer can be put together from a stream."""
    if path not in (CHAT, MESSAGES, RESPONSES) or body.get("n") not in (None, 1) or body.get("max_tokens") == 0:
        return False
    return not any(body.get(name) for name in _NEED_A_WHOLE_ANSWER)
