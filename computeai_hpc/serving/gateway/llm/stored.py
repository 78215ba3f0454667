"""All keys share a provider's secret, so none may name something that the provider keeps under that secret."""

from typing import Any

from computeai_hpc.serving.gateway.llm.protocol import Json, Untranslatable

_FIELDS = ("previous_response_id", "conversation", "container", "thread", "resumption")
# These hold a message's parts. A tool's arguments are the caller's own, and may have any field.
_HOLDERS = ("messages", "content", "source", "file")


def _make_refusal(name: str) -> Untranslatable:
    return Untranslatable(f"{name} cannot be used, since all keys share what the provider stores. Send it in full")


def _check_parts(value: Any) -> None:
    if isinstance(value, list):
        for inner in value:
            _check_parts(inner)
    elif isinstance(value, dict):
        if value.get("file_id"):
            raise _make_refusal("file_id")
        if value.get("role") == "assistant" and value.get("audio"):
            raise _make_refusal("an earlier answer's audio")
        for name in _HOLDERS:
            _check_parts(value.get(name))


def refuse_references(body: Json) -> None:
    """Raise Untranslatable if a request names anything that the provider has stored."""
    for name in _FIELDS:
        if body.get(name):
            raise _make_refusal(name)
    _check_parts(body)
