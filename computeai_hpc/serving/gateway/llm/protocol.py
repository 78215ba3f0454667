"""What the protocols share. Each is translated to OpenAI's chat completions, and from them."""

import os
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"
RESPONSES_COUNT = "/v1/responses/input_tokens"
MESSAGES = "/v1/messages"
MESSAGES_COUNT = "/v1/messages/count_tokens"

# Reading JSON of an unexpected shape raises one of these.
MALFORMED = (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError, msgspec.MsgspecError)
CALLERS_FAULT = (400, 413, 422)

# These fields of OpenAI's label a request, or tune its speed. The answer is the same without them.
OPENAI_LABELS = frozenset(
    {"metadata", "user", "safety_identifier", "service_tier", "stream_options"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
_WHOLE = ("stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls", "function_call")
_FILTERED = ("content_filter", "sensitive")


class Untranslatable(ValueError):
    """This upstream cannot be given the request with its meaning intact. Another may be."""


class BadAnswer(ValueError):
    """The upstream's answer cannot be passed on. The message says why, and holds nothing secret."""


def cannot_send(what: str) -> Untranslatable:
    """Return the error for a part of a request that this upstream has no way to take."""
    return Untranslatable(f"{what} cannot be sent to this model")


def refuse_others(fields: Json, known: Collection[str], prefix: str = "") -> None:
    """Raise Untranslatable for the fields that are not known, unless they are null, false or empty."""
    others = [name for name, value in fields.items() if name not in known and _says_something(value)]
    if others:
        raise cannot_send(", ".join(f"{prefix}{name}" for name in others))


def _says_something(value: Any) -> bool:
    return value is not False and value not in (None, [], {}, "")


def pick_fields(body: Json, *names: str) -> Json:
    """Return only the named fields, and of those only the ones that are not null."""
    return {name: body[name] for name in names if body.get(name) is not None}


def without(body: Json, *names: str) -> Json:
    """Return a copy that lacks the named fields."""
    return {name: value for name, value in body.items() if name not in names}


def as_parts(content: Any) -> list[Json]:
    """Return a message's content as a list of parts. Every protocol lets a string stand for one part of text."""
    if isinstance(content, str) and content:
        return [{"type": "text", "text": content}]
    return list(content or [])


def join_text(content: Any) -> str:
    """Return the text parts of a message's content, one to a line."""
    return "\n".join(part["text"] for part in as_parts(content) if part["type"] == "text")


def chat_content(parts: list[Json]) -> str | list[Json]:
    """Return the parts as a chat message's content. Text alone becomes a string, which every engine takes."""
    return join_text(parts) if all(part["type"] == "text" for part in parts) else parts


def get_reasoning(message: Json) -> str:
    """Return a message's reasoning, under either of the names that engines give it."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return reasoning if isinstance(reasoning, str) else ""


def classify_ending(finish_reason: str | None) -> str:
    """Return "stop", "content_filter" or "length". An unknown reason is taken for a cut, never for a whole answer."""
    if finish_reason is None or finish_reason in _WHOLE:
        return "stop"
    return "content_filter" if finish_reason in _FILTERED else "length"


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def get_first_delta(chunk: Json) -> Json:
    """Return what a chunk of a chat completion adds to its first choice, which may be nothing."""
    choices = chunk.get("choices")
    if not choices:
        return {}
    return choices[0].get("delta") or {}


def _get_count(counts: Json, name: str) -> int:
    return int(counts.get(name) or 0)


class Tokens(NamedTuple):
    """The counts of one request's tokens."""

    input: int = 0  # This includes the cached ones.
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0  # This is a part of cache_write.
    reasoning: int = 0  # This is a part of output.

    @classmethod
    def from_usage(cls, usage: Json) -> "Tokens":
        """Return the counts in a chat completion's usage."""
        input_details = usage.get("prompt_tokens_details") or {}
        output_details = usage.get("completion_tokens_details") or {}
        tokens = cls(
            input=_get_count(usage, "prompt_tokens"),
            output=_get_count(usage, "completion_tokens"),
            cache_read=_get_count(input_details, "cached_tokens") or _get_count(usage, "prompt_cache_hit_tokens"),
            cache_write=_get_count(input_details, "cache_write_tokens"),
            cache_write_1h=_get_count(input_details, "cache_write_1h_tokens"),
            reasoning=_get_count(output_details, "reasoning_tokens"),
        )
        # Some providers count reasoning only in the total, and charge for it as output. Others put the cache there.
        unexplained = _get_count(usage, "total_tokens") - tokens.input - tokens.output
        if tokens.input and unexplained > 0 and unexplained != tokens.cache_read + tokens.cache_write:
            return tokens._replace(output=tokens.output + unexplained)
        return tokens
