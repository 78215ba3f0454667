"""An answer, written in its caller's protocol.

Each writer is given the upstream's own JSON, and the same in the form of a chat completion.
"""

from typing import Protocol

import msgspec

from computeai_hpc.serving.gateway.http.errors import encode_llm_error
from computeai_hpc.serving.gateway.llm import anthropic
from computeai_hpc.serving.gateway.llm.protocol import MESSAGES, RESPONSES, Json
from computeai_hpc.serving.gateway.llm.responses import answers


class AnswerWriter(Protocol):
    def whole(self, given: Json, completion: Json) -> Json:
        """Return the body for a caller that has asked for no stream."""

    def piece(self, event: Json, chunks: list[Json]) -> bytes:
        """Return what to send for one of the upstream's events."""

    def end(self, usage: Json) -> bytes:
        """Return what ends a stream that is whole."""

    def failure(self, message: str) -> bytes:
        """Return what ends a stream that has broken off."""


def _encode_data(chunk: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)


def _encode_events(events: list[Json]) -> bytes:
    return b"".join([b"event: %b\n%b" % (event["type"].encode(), _encode_data(event)) for event in events])


class _ChatWriter:
    def __init__(self, model: str, request: Json) -> None:
        self._model = model
        self._wants_usage = (request.get("stream_options") or {}).get("include_usage")
        self._last: Json = {}

    def whole(self, given: Json, completion: Json) -> Json:
        return completion

    def piece(self, event: Json, chunks: list[Json]) -> bytes:
        written = []
        for chunk in chunks:
            if chunk.get("choices"):
                self._last = chunk | {"model": self._model}
                written.append(_encode_data(self._last))
        return b"".join(written)

    def end(self, usage: Json) -> bytes:
        counts = _encode_data(self._last | {"choices": [], "usage": usage}) if self._wants_usage else b""
        return counts + b"data: [DONE]\n\n"

    def failure(self, message: str) -> bytes:
        return b"data: %b\n\n" % encode_llm_error(502, message)


class _MessagesWriter:
    """Writes Messages from an upstream that speaks Messages too."""

    def __init__(self, model: str) -> None:
        self._model = model

    def whole(self, given: Json, completion: Json) -> Json:
        return given | {"model": self._model}

    def piece(self, event: Json, chunks: list[Json]) -> bytes:
        if event["type"] == "message_start":
            event["message"]["model"] = self._model
        return _encode_events([event])

    def end(self, usage: Json) -> bytes:
        return b""

    def failure(self, message: str) -> bytes:
        return b"event: error\ndata: %b\n\n" % encode_llm_error(502, message)


class _TranslatedMessagesWriter(_MessagesWriter):
    def __init__(self, model: str, request: Json) -> None:
        super().__init__(model)
        thinking = request.get("thinking") or {}
        self._shows_thinking = thinking.get("type") in ("enabled", "adaptive") and thinking.get("display") != "omitted"
        self._events = anthropic.ChunksToMessageEvents(model, self._shows_thinking)

    def whole(self, given: Json, completion: Json) -> Json:
        return anthropic.answer_from_openai(completion, self._shows_thinking)

    def piece(self, event: Json, chunks: list[Json]) -> bytes:
        return b"".join([_encode_events(self._events.feed(chunk)) for chunk in chunks])

    def end(self, usage: Json) -> bytes:
        return _encode_events(self._events.end(usage))


class _ResponsesWriter:
    def __init__(self, model: str, request: Json) -> None:
        self._request = request
        self._events = answers.ChunksToResponseEvents(model, request)

    def whole(self, given: Json, completion: Json) -> Json:
        return answers.from_chat(completion, self._request)

    def piece(self, event: Json, chunks: list[Json]) -> bytes:
        # A comment keeps the caller waiting while a long tool call is held back.
        return b"".join([_encode_events(self._events.feed(chunk)) for chunk in chunks]) or b":\n"

    def end(self, usage: Json) -> bytes:
        return _encode_events(self._events.end(usage))

    def failure(self, message: str) -> bytes:
        return _encode_events(self._events.failure(message))


def create_writer(path: str, upstream_path: str, model: str, request: Json) -> AnswerWriter:
    """Return the writer for a request to `path` that the upstream answers at `upstream_path`."""
    if path == RESPONSES:
        return _ResponsesWriter(model, request)
    if path != MESSAGES:
        return _ChatWriter(model, request)
    return _MessagesWriter(model) if upstream_path == MESSAGES else _TranslatedMessagesWriter(model, request)
