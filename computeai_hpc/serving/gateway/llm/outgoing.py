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
    """Return a request in any of the protocols as a chat completion's."""
    if path not in (MESSAGES, RESPONSES):
        return body
    chat = anthropic.request_to_openai(body) if path == MESSAGES else requests.to_chat(body)
    return chat if upstream.provider else dialects.with_one_system_message(chat)


def _for_anthropic(path: str, body: Json, upstream: Upstream) -> UpstreamRequest:
    if path == MESSAGES:
        return UpstreamRequest(MESSAGES, anthropic.without_our_thinking(body))
    if path not in (CHAT, RESPONSES):
        raise UpstreamError(f"it has no {path}", 404, 0)
    return UpstreamRequest(MESSAGES, anthropic.request_from_openai(as_chat(path, body, upstream)))


def _for_chat(path: str, body: Json, upstream: Upstream) -> UpstreamRequest:
    chat = as_chat(path, body, upstream)
    if path == MESSAGES and chat["messages"][-1]["role"] == "assistant":  # Chat would answer it, not go on with it.
        raise cannot_send("a last message with the role assistant")
    if path in (MESSAGES, RESPONSES):
        path = CHAT
    if chat.get("stream"):
        chat = chat | {"stream_options": (chat.get("stream_options") or {}) | {"include_usage": True}}
    if upstream.provider is None:
        chat = confinement.confine(dialects.for_engine(chat, upstream.engine))
    elif upstream.protocol == "zhipu":
        chat = dialects.for_zhipu(chat)
    elif path == CHAT:
        chat = dialects.for_openai(chat, upstream.provider)
    return UpstreamRequest(path, chat)


def translate_request(path: str, body: Json, upstream: Upstream) -> UpstreamRequest:
    """Return the request as this upstream takes it. Raise Untranslatable or UpstreamError if it cannot."""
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
