"""A chat completion, for a caller that speaks Messages."""

import json

from computeai_hpc.serving.gateway.llm.anthropic.blocks import OUR_SIGNATURE, use_of
from computeai_hpc.serving.gateway.llm.assembly import WholeCompletion
from computeai_hpc.serving.gateway.llm.protocol import (
    BadAnswer,
    Json,
    Tokens,
    ending_of,
    new_id,
    parts_of,
    reasoning_of,
)


def _usage(usage: Json) -> Json:
    tokens = Tokens.in_chat(usage)
    made: Json = {
        "input_tokens": max(0, tokens.input - tokens.cache_read - tokens.cache_write),
        "cache_read_input_tokens": tokens.cache_read,
        "cache_creation_input_tokens": tokens.cache_write,
        "output_tokens": tokens.output,
    }
    if tokens.reasoning:
        made["output_tokens_details"] = {"thinking_tokens": tokens.reasoning}
    return made


def _uses(choice: Json) -> list[Json]:
    """A call that was cut off is left out, so that nobody runs the tool without its arguments."""
    is_whole = ending_of(choice.get("finish_reason")) == "stop"
    uses = []
    for call in choice["message"].get("tool_calls") or ():
        use = use_of(call)
        if use is None and is_whole:
            raise BadAnswer("its model called a tool with arguments that are not a JSON object")
        if use and (is_whole or call["function"].get("arguments")):
            uses.append(use)
    return uses


def _stop(choice: Json) -> Json:
    ending = ending_of(choice.get("finish_reason"))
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


def _message(model: str, content: list[Json], usage: Json) -> Json:
    own = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}
    return own | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}


def answer_from_openai(answer: Json, shows_thinking: bool = False) -> Json:
    choice = answer["choices"][0]
    message = choice["message"]
    content = parts_of(message.get("content") or message.get("refusal")) + _uses(choice)
    if shows_thinking and (thinking := reasoning_of(message)):
        content.insert(0, {"type": "thinking", "thinking": thinking, "signature": OUR_SIGNATURE})
    return _message(answer["model"], content, answer["usage"]) | _stop(choice)


class ChunksToMessageEvents:
    """Text is passed on as it comes. Tool calls wait for the end, when it is known whether they are whole."""

    def __init__(self, model: str, shows_thinking: bool = False) -> None:
        self._shows_thinking = shows_thinking
        self._events: list[Json] = [{"type": "message_start", "message": _message(model, [], {})}]
        self._whole = WholeCompletion()
        self._index = -1
        self._open: str | None = None  # the type of the block that is being written

    def _add(self, **delta: str) -> None:
        self._events.append({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _close(self) -> None:
        if self._open == "thinking":
            self._add(type="signature_delta", signature=OUR_SIGNATURE)
        if self._open:
            self._events.append({"type": "content_block_stop", "index": self._index})
        self._open = None

    def _begin(self, block: Json) -> None:
        self._close()
        self._index += 1
        self._open = block["type"]
        self._events.append({"type": "content_block_start", "index": self._index, "content_block": block})

    def _taken(self) -> list[Json]:
        events = self._events
        self._events = []
        return events

    def feed(self, chunk: Json) -> list[Json]:
        self._whole.feed(chunk)
        for choice in (chunk.get("choices") or [])[:1]:
            delta = choice.get("delta") or {}
            if self._shows_thinking and (thinking := reasoning_of(delta)):
                if self._open != "thinking":
                    self._begin({"type": "thinking", "thinking": "", "signature": ""})
                self._add(type="thinking_delta", thinking=thinking)
            if text := delta.get("content") or delta.get("refusal"):
                if self._open != "text":
                    self._begin({"type": "text", "text": ""})
                self._add(type="text_delta", text=text)
        return self._taken() or [{"type": "ping"}]

    def end(self, usage: Json) -> list[Json]:
        choice = self._whole.answer()["choices"][0]
        for use in _uses(choice):
            self._begin(use | {"input": {}})
            self._add(type="input_json_delta", partial_json=json.dumps(use["input"], ensure_ascii=False))
        self._close()
        last = {"type": "message_delta", "delta": _stop(choice), "usage": _usage(usage)}
        return [*self._taken(), last, {"type": "message_stop"}]
