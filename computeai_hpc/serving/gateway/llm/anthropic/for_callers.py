"""A chat completion, for a caller that speaks Messages."""

import json

from computeai_hpc.serving.gateway.llm.anthropic.blocks import OUR_SIGNATURE, to_tool_use
from computeai_hpc.serving.gateway.llm.assembly import WholeCompletion
from computeai_hpc.serving.gateway.llm.protocol import (
    BadAnswer,
    Json,
    Tokens,
    as_parts,
    classify_ending,
    get_first_delta,
    get_reasoning,
    new_id,
)


def _convert_usage(usage: Json) -> Json:
    tokens = Tokens.from_usage(usage)
    made: Json = {
        "input_tokens": max(0, tokens.input - tokens.cache_read - tokens.cache_write),
        "cache_read_input_tokens": tokens.cache_read,
        "cache_creation_input_tokens": tokens.cache_write,
        "output_tokens": tokens.output,
    }
    if tokens.reasoning:
        made["output_tokens_details"] = {"thinking_tokens": tokens.reasoning}
    return made


def _convert_tool_calls(choice: Json) -> list[Json]:
    """Return the tool_use blocks. A call that was cut off is left out, so that no tool runs without its arguments."""
    is_whole = classify_ending(choice.get("finish_reason")) == "stop"
    uses = []
    for call in choice["message"].get("tool_calls") or ():
        use = to_tool_use(call)
        if use is None and is_whole:
            raise BadAnswer("its model called a tool with arguments that are not a JSON object")
        if use and (is_whole or call["function"].get("arguments")):
            uses.append(use)
    return uses


def _convert_stop_reason(choice: Json) -> Json:
    ending = classify_ending(choice.get("finish_reason"))
    sequence = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM and SGLang name the sequence.
    if ending == "length":
        reason = "max_tokens"
    elif ending == "content_filter" or choice["message"].get("refusal"):
        reason = "refusal"
    elif choice["message"].get("tool_calls"):
        reason = "tool_use"
    elif isinstance(sequence, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
    else:
        reason = "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _make_message(model: str, content: list[Json], usage: Json) -> Json:
    own = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}
    return own | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": _convert_usage(usage)}


def answer_from_openai(answer: Json, shows_thinking: bool = False) -> Json:
    """Return a whole chat completion as a message."""
    choice = answer["choices"][0]
    message = choice["message"]
    content = as_parts(message.get("content") or message.get("refusal")) + _convert_tool_calls(choice)
    if shows_thinking and (thinking := get_reasoning(message)):
        content.insert(0, {"type": "thinking", "thinking": thinking, "signature": OUR_SIGNATURE})
    return _make_message(answer["model"], content, answer["usage"]) | _convert_stop_reason(choice)


class ChunksToMessageEvents:
    """Turns the chunks of a chat completion into the events of Messages.

    Text is passed on as it comes. Tool calls wait for the end, when it is known whether they are whole.
    """

    def __init__(self, model: str, shows_thinking: bool = False) -> None:
        self._shows_thinking = shows_thinking
        self._events: list[Json] = [{"type": "message_start", "message": _make_message(model, [], {})}]
        self._whole = WholeCompletion()
        self._index = -1
        self._open: str | None = None  # the type of the block that is being written

    def _add_delta(self, **delta: str) -> None:
        self._events.append({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _close_block(self) -> None:
        if self._open == "thinking":
            self._add_delta(type="signature_delta", signature=OUR_SIGNATURE)
        if self._open:
            self._events.append({"type": "content_block_stop", "index": self._index})
        self._open = None

    def _begin_block(self, block: Json) -> None:
        self._close_block()
        self._index += 1
        self._open = block["type"]
        self._events.append({"type": "content_block_start", "index": self._index, "content_block": block})

    def _take_events(self) -> list[Json]:
        events = self._events
        self._events = []
        return events

    def _write_thinking(self, thinking: str) -> None:
        if self._open != "thinking":
            self._begin_block({"type": "thinking", "thinking": "", "signature": ""})
        self._add_delta(type="thinking_delta", thinking=thinking)

    def _write_text(self, text: str) -> None:
        if self._open != "text":
            self._begin_block({"type": "text", "text": ""})
        self._add_delta(type="text_delta", text=text)

    def feed(self, chunk: Json) -> list[Json]:
        """Return the events for a chunk. If there are none, a ping keeps the caller waiting."""
        self._whole.feed(chunk)
        delta = get_first_delta(chunk)
        thinking = get_reasoning(delta)
        if thinking and self._shows_thinking:
            self._write_thinking(thinking)
        if text := delta.get("content") or delta.get("refusal"):
            self._write_text(text)
        return self._take_events() or [{"type": "ping"}]

    def end(self, usage: Json) -> list[Json]:
        """Return the events that end the stream, with the tool calls that were held back."""
        choice = self._whole.answer()["choices"][0]
        for use in _convert_tool_calls(choice):
            self._begin_block(use | {"input": {}})
            self._add_delta(type="input_json_delta", partial_json=json.dumps(use["input"], ensure_ascii=False))
        self._close_block()
        last = {"type": "message_delta", "delta": _convert_stop_reason(choice), "usage": _convert_usage(usage)}
        return [*self._take_events(), last, {"type": "message_stop"}]
