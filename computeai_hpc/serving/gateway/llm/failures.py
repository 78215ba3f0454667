"""What it means when an upstream answers with an error."""

import re
from typing import Any

import msgspec

from computeai_hpc.serving.gateway.http.client import StreamedResponse
from computeai_hpc.serving.gateway.http.errors import HttpError
from computeai_hpc.serving.gateway.llm.protocol import CALLERS_FAULT, EMBEDDINGS, MALFORMED, Json
from computeai_hpc.serving.gateway.llm.upstreams import Upstream, read_whole

CANNOT = 501  # With this a deployment tells a router that the request is sound, and that another upstream may take it.
_SHUNNED_FOR = 5
# Anthropic and OpenAI tell of these with 400, as if the request were wrong.
_NO_MONEY = re.compile(r"credit balance|API usage limits?|spend(ing)? (limit|cap)|billing hard limit", re.IGNORECASE)


class UpstreamError(Exception):
    """An upstream has failed before the caller has had a byte, so another may be tried.

    The upstream that failed is tried last for `seconds`.
    """

    def __init__(self, why: str, status: int = 502, seconds: float = _SHUNNED_FOR) -> None:
        super().__init__(why)
        self.status = status
        self.seconds = seconds
        self.is_paid_for = False


def _extract_message(error: Any, upstream: Upstream) -> str:
    """Return the words of an upstream's error, less its secret."""
    while isinstance(error, dict):
        error = error.get("error") or error.get("message") or error.get("detail") or ""
    secret = upstream.provider.secret if upstream.provider else ""
    # Providers quote a key whole, or by its two ends.
    ends = (secret[:8], secret[-8:]) if secret else ()

    def hide(word: re.Match[str]) -> str:
        return "[secret]" if any(end in word[0] for end in ends) else word[0]

    return re.sub(r"\S+", hide, str(error))


async def _read_complaint(answer: StreamedResponse, upstream: Upstream) -> str:
    body = await read_whole(answer)
    try:
        return _extract_message(msgspec.json.decode(body), upstream)
    except MALFORMED:
        return _extract_message(body.decode(errors="replace"), upstream)


def _blame(status: int, complaint: str, upstream: Upstream) -> UpstreamError | HttpError:
    """Return the error for a status that blames the request, though the cause may be the provider's account."""
    if upstream.provider and _NO_MONEY.search(complaint):
        return UpstreamError("its account has no credit left, or has reached its limit")
    return HttpError(status, complaint)


def make_event_error(event: Json, upstream: Upstream, has_output: bool) -> UpstreamError | HttpError:
    """Return the error for an error event. Some engines answer 200, and only then find that a request is too long."""
    complaint = _extract_message(event, upstream)
    error = event["error"]
    if not has_output and isinstance(error, dict) and error.get("code") in CALLERS_FAULT:
        return _blame(error["code"], complaint, upstream)
    return UpstreamError(complaint[:300])


async def read_error(answer: StreamedResponse, upstream: Upstream, path: str) -> UpstreamError | HttpError:
    """Return the error for a response. It is an HttpError if the request is wrong, so no other upstream is tried."""
    if upstream.engine and path == EMBEDDINGS and answer.status in (404, 405, 501):
        advice = "Serve an embedding model with vllm, or with llama.cpp and `-- --embeddings`"
        return UpstreamError(
            f"its engine, {upstream.engine}, does not answer {EMBEDDINGS} for this model. {advice}", 400, 0
        )
    if answer.status == CANNOT and not upstream.provider:
        return UpstreamError(await _read_complaint(answer, upstream), 400, 0)
    if answer.status in CALLERS_FAULT:
        return _blame(answer.status, await _read_complaint(answer, upstream), upstream)
    after = answer.header(b"retry-after")
    seconds = min(300, int(after[:6])) if after.isdigit() else _SHUNNED_FOR
    status = answer.status if answer.status in (404, 429, 503) else 502
    return UpstreamError(f"it answers {answer.status}", status, seconds)
