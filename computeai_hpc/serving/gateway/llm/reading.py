"""An upstream's answer, checked, counted, and brought into the form of a chat completion."""

from computeai_hpc.serving.gateway.llm import anthropic
from computeai_hpc.serving.gateway.llm.failures import UpstreamError, make_event_error
from computeai_hpc.serving.gateway.llm.meter import TokenMeter
from computeai_hpc.serving.gateway.llm.protocol import BadAnswer, Json, classify_ending
from computeai_hpc.serving.gateway.llm.upstreams import Upstream


class AnswerReader:
    """Reads one answer, whole or event by event, and passes what it sees to the meter."""

    def __init__(self, upstream: Upstream, sent: Json, meter: TokenMeter) -> None:
        self.is_finished = False
        self._upstream = upstream
        self._meter = meter
        self._events = anthropic.EventsToChunks() if upstream.protocol == "anthropic" else None
        # Some upstreams ignore parallel_tool_calls. An engine ignores all tools if the model's template has none.
        self._wants_one_call = sent.get("parallel_tool_calls") is False
        self._owes_a_call = bool(upstream.engine) and sent.get("tool_choice") == "required"

    def _check_calls(self, message: Json, finish_reason: str | None) -> None:
        """Drop the tool calls that the request has ruled out, and refuse an answer that lacks a required call."""
        if calls := message.get("tool_calls"):
            self._owes_a_call = False
            if self._wants_one_call:
                message["tool_calls"] = [call for call in calls[:1] if not call.get("index")] or None
        if self._owes_a_call and finish_reason and classify_ending(finish_reason) == "stop":
            raise BadAnswer("its model called no tool, though tool_choice requires one. It may not support tools")

    def completion(self, given: Json) -> Json:
        """Return a whole answer as a chat completion. `chunks` may have seen its events before."""
        completion = anthropic.answer_to_openai(given) if self._events else given
        choices = completion.get("choices") or []
        if not (choices or completion.get("data")):
            raise BadAnswer("its answer is empty")
        if not self._meter.pieces:
            self._meter.note_output([choice.get("message") or choice.get("text") for choice in choices])
        self._meter.note_usage(completion.get("usage"))
        for choice in choices:
            self._check_calls(choice.get("message") or {}, choice.get("finish_reason"))
        return completion | {"usage": self._meter.report()}

    def chunks(self, event: Json) -> list[Json]:
        """Return an event of a stream as chunks of a chat completion, or raise the error that it reports."""
        if event.get("error"):
            has_output = bool(self._meter.pieces) or self.is_finished
            raise make_event_error(event, self._upstream, has_output)
        chunks = [event]
        if self._events:
            chunks = self._events.feed(event)
            if event["type"] == "message_start":
                self._meter.early_usage = self._events.usage_so_far
        for chunk in chunks:
            self._read_chunk(chunk)
        return chunks

    def _read_chunk(self, chunk: Json) -> None:
        choices = chunk.get("choices") or ()
        for choice in choices:
            self._meter.note_output(choice.get("delta") or choice.get("text"))
        self._meter.note_usage(chunk.pop("usage", None))
        for choice in choices:
            finish_reason = choice.get("finish_reason")
            if finish_reason == "network_error":  # This is Zhipu's way to break off.
                raise UpstreamError("its model failed")
            if finish_reason:
                self.is_finished = True
            self._check_calls(choice.get("delta") or {}, finish_reason)
