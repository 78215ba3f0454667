"""A chat completion, for a caller that speaks Responses."""

import time
from typing import Any, NamedTuple

from computeai_hpc.serving.gateway.llm.anthropic.blocks import to_tool_use
from computeai_hpc.serving.gateway.llm.assembly import WholeCompletion, as_chunk
from computeai_hpc.serving.gateway.llm.protocol import (
    BadAnswer,
    Json,
    Tokens,
    classify_ending,
    get_first_delta,
    get_reasoning,
    new_id,
    pick_fields,
)
from computeai_hpc.serving.gateway.llm.responses import tools

_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")
_TOOL_DEFAULTS: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
_INCOMPLETE_FOR = {"length": "max_output_tokens", "content_filter": "content_filter"}


class _TextKind(NamedTuple):
    """A kind of text that a model writes, with what its item, its part and its events must hold beside the text."""

    name: str
    field: str
    id_prefix: str
    item: Json
    part: Json
    event: Json


_MESSAGE = {"type": "message", "role": "assistant"}
_TEXT = _TextKind("output_text", "text", "msg", _MESSAGE, {"annotations": []}, {"logprobs": []})
_REFUSAL = _TextKind("refusal", "refusal", "msg", _MESSAGE, {}, {})
_REASONING = _TextKind("reasoning_text", "text", "rs", {"type": "reasoning", "summary": []}, {}, {})


def _convert_usage(usage: Json) -> Json:
    tokens = Tokens.from_usage(usage)
    return pick_fields(usage, "cost") | {
        "input_tokens": tokens.input,
        "input_tokens_details": {"cached_tokens": tokens.cache_read, "cache_write_tokens": tokens.cache_write},
        "output_tokens": tokens.output,
        "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
        "total_tokens": tokens.input + tokens.output,
    }


class ChunksToResponseEvents:
    """Turns the chunks of a chat completion into the events of Responses.

    Text is passed on as it comes. Tool calls wait for the end, when it is known whether they are whole.
    """

    def __init__(self, model: str, request: Json) -> None:
        own = {"id": new_id("resp"), "object": "response", "created_at": int(time.time()), "model": model}
        self._response = own | {"store": False, "error": None, "incomplete_details": None}
        self._response |= _TOOL_DEFAULTS | pick_fields(request, *_ECHOED, *_TOOL_DEFAULTS)
        self._tools = tools.by_chat_name(request)
        self._whole = WholeCompletion()
        self._output: list[Json] = []  # the items that are done
        self._open: _TextKind | None = None
        self._item: Json = {}
        self._pieces: list[str] = []
        self._events: list[Json] = []
        self._count = 0
        for name in ("created", "in_progress"):
            self._emit(name, response=self._response | {"status": "in_progress", "output": []})

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": f"response.{kind}", "sequence_number": self._count, **fields})
        self._count += 1

    def _emit_in_item(self, kind: str, **fields: Any) -> None:
        self._emit(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _begin_item(self, item: Json) -> None:
        self._item = item | {"status": "in_progress"}
        self._emit("output_item.added", output_index=len(self._output), item=self._item)

    def _end_item(self, **fields: Any) -> None:
        item = self._item | fields
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _write(self, kind: _TextKind, text: str) -> None:
        if self._open is not kind:
            self._close("completed")
            self._open = kind
            self._begin_item(kind.item | {"id": new_id(kind.id_prefix), "content": []})
            part = kind.part | {"type": kind.name, kind.field: ""}
            self._emit_in_item("content_part.added", content_index=0, part=part)
        self._pieces.append(text)
        self._emit_in_item(f"{kind.name}.delta", content_index=0, delta=text, **kind.event)

    def _close(self, status: str) -> None:
        if kind := self._open:
            text = {kind.field: "".join(self._pieces)}
            part = kind.part | {"type": kind.name} | text
            self._emit_in_item(f"{kind.name}.done", content_index=0, **text, **kind.event)
            self._emit_in_item("content_part.done", content_index=0, part=part)
            self._end_item(content=[part], status=status)
        self._open = None
        self._pieces = []

    def _write_custom_call(self, call: Json, names: Json) -> None:
        use = to_tool_use(call)
        text = use["input"].get("input") if use else None
        if not isinstance(text, str):
            raise BadAnswer("its model called a custom tool without its input")
        self._begin_item({"type": "custom_tool_call", "id": new_id("ctc"), "call_id": call["id"], "input": ""} | names)
        self._emit_in_item("custom_tool_call_input.delta", delta=text)
        self._emit_in_item("custom_tool_call_input.done", input=text)
        self._end_item(input=text, status="completed")

    def _write_call(self, call: Json) -> None:
        tool = self._tools.get(call["function"]["name"])
        names = tool.names if tool else pick_fields(call["function"], "name")  # A model may make up a name.
        if tool and tool.is_custom:
            self._write_custom_call(call, names)
            return
        arguments = call["function"].get("arguments") or "{}"
        self._begin_item({"type": "function_call", "id": new_id("fc"), "call_id": call["id"], "arguments": ""} | names)
        self._emit_in_item("function_call_arguments.delta", delta=arguments)
        self._emit_in_item("function_call_arguments.done", name=names["name"], arguments=arguments)
        self._end_item(arguments=arguments, status="completed")

    def _take_events(self) -> list[Json]:
        events = self._events
        self._events = []
        return events

    def feed(self, chunk: Json) -> list[Json]:
        """Return the events for a chunk, which may be none."""
        self._whole.feed(chunk)
        delta = get_first_delta(chunk)
        if reasoning := get_reasoning(delta):
            self._write(_REASONING, reasoning)
        if text := delta.get("content"):
            self._write(_TEXT, text)
        if refusal := delta.get("refusal"):
            self._write(_REFUSAL, refusal)
        return self._take_events()

    def end(self, usage: Json) -> list[Json]:
        """Return the events that end the stream, with the tool calls that were held back."""
        choice = self._whole.answer()["choices"][0]
        status = "completed"
        if reason := _INCOMPLETE_FOR.get(classify_ending(choice["finish_reason"])):
            status = "incomplete"
            self._response["incomplete_details"] = {"reason": reason}
        self._close(status)
        for call in choice["message"].get("tool_calls") or ():
            # A call that was cut off is left out, since agents run every call that they are given.
            if status == "completed" or (call["function"].get("arguments") and to_tool_use(call)):
                self._write_call(call)
        self._emit(
            status, response=self._response | {"status": status, "output": self._output, "usage": _convert_usage(usage)}
        )
        return self._take_events()

    def failure(self, message: str) -> list[Json]:
        """Return the events that end a stream that has broken off."""
        error = {"code": "server_error", "message": message}
        self._emit("failed", response=self._response | {"status": "failed", "output": self._output, "error": error})
        # OpenAI's client raises only for an event that has "error".
        return [*self._take_events(), {"type": "error", "sequence_number": self._count, "error": error, **error}]


def from_chat(answer: Json, request: Json) -> Json:
    """Return a whole chat completion as a response, which is the last event of a stream with one chunk."""
    writer = ChunksToResponseEvents(answer["model"], request)
    writer.feed(as_chunk(answer))
    response: Json = writer.end(answer["usage"])[-1]["response"]
    return response
