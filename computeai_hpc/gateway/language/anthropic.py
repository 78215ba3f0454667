"""Between Anthropic's Messages and OpenAI's chat completions: text, images and tools."""

import json
import os
import time
from contextlib import suppress
from typing import Any

Json = dict[str, Any]
_DEFAULT_MOST = 4096  # Anthropic requires a number
_TO_STOP = {"length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal", "sensitive": "refusal"}
_TO_FINISH = {"max_tokens": "length", "tool_use": "tool_calls", "refusal": "content_filter"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Untranslatable(ValueError):
    """The other protocol has no such thing."""


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) and content else list(content or [])


def _text(content: Any) -> str:
    return "\n".join(block["text"] for block in _blocks(content) if block["type"] == "text")


def _kept(body: Json, *names: str) -> Json:
    return {name: body[name] for name in names if body.get(name) is not None}


def _call_of(block: Json) -> Json:
    function = {"name": block["name"], "arguments": json.dumps(block["input"], ensure_ascii=False)}
    return {"id": block["id"], "type": "function", "function": function}


def _use_of(call: Json) -> Json:
    given = {}
    with suppress(json.JSONDecodeError):  # max_tokens may have cut it off
        given = json.loads(call["function"].get("arguments") or "{}")
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": given}


def _part_of(block: Json) -> Json:
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    if block["type"] != "image":
        raise Untranslatable(f'a block of type "{block["type"]}" cannot be sent to this model')
    source = block["source"]
    url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}


def _block_of(part: Json) -> Json:
    if part["type"] == "text":
        return {"type": "text", "text": part["text"]}
    if part["type"] != "image_url":
        raise Untranslatable(f'a part of type "{part["type"]}" cannot be sent to this model')
    url = part["image_url"]["url"]
    kind, _, data = url.removeprefix("data:").partition(";base64,")
    source = (
        {"type": "base64", "media_type": kind, "data": data} if url.startswith("data:") else {"type": "url", "url": url}
    )
    return {"type": "image", "source": source}


def request_to_openai(body: Json) -> Json:
    messages: list[Json] = [{"role": "system", "content": _text(body["system"])}] if body.get("system") else []
    for message in body["messages"]:
        blocks = [block for block in _blocks(message["content"]) if "thinking" not in block["type"]]
        messages += [
            {"role": "tool", "tool_call_id": block["tool_use_id"], "content": _text(block.get("content"))}
            for block in blocks
            if block["type"] == "tool_result"
        ]
        calls = [_call_of(block) for block in blocks if block["type"] == "tool_use"]
        # OpenAI's tool messages hold only text, so a result's images follow as the user's.
        results = (
            inner for block in blocks if block["type"] == "tool_result" for inner in _blocks(block.get("content"))
        )
        parts = [_part_of(inner) for inner in results if inner["type"] != "text"]
        parts += [_part_of(block) for block in blocks if block["type"] not in ("tool_use", "tool_result")]
        if parts or calls:
            content = parts if any(part["type"] != "text" for part in parts) else _text(parts)
            messages.append({"role": message["role"], "content": content} | ({"tool_calls": calls} if calls else {}))
    made = _kept(body, "max_tokens", "temperature", "top_p", "stream") | {"messages": messages}
    if body.get("stop_sequences"):
        made["stop"] = body["stop_sequences"]
    if any(tool.get("type", "custom") != "custom" for tool in body.get("tools") or ()):
        raise Untranslatable("a tool of Anthropic's own cannot be sent to this model")
    if body.get("tools"):
        functions = (
            _kept(tool, "name", "description") | {"parameters": tool["input_schema"]} for tool in body["tools"]
        )
        made["tools"] = [{"type": "function", "function": function} for function in functions]
    if choice := body.get("tool_choice"):
        made["tool_choice"] = _CHOICES.get(choice["type"]) or {"type": "function", "function": {"name": choice["name"]}}
    return made


def request_from_openai(body: Json) -> Json:
    if (body.get("n") or 1) != 1 or (body.get("response_format") or {}).get("type", "text") != "text":
        raise Untranslatable("n and response_format cannot be sent to this model")
    system, messages = [], list[Json]()
    for message in body["messages"]:
        role, content = message["role"], message.get("content")
        if role in ("system", "developer"):
            system.append(_text(content))
            continue
        blocks = [*map(_block_of, _blocks(content)), *map(_use_of, message.get("tool_calls") or [])]
        if role == "tool":
            role, blocks = "user", [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": blocks}]
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    made = _kept(body, "temperature", "top_p", "stream") | {"messages": messages}
    made["max_tokens"] = body.get("max_completion_tokens") or body.get("max_tokens") or _DEFAULT_MOST
    if system:
        made["system"] = "\n".join(system)
    if "temperature" in made:
        made["temperature"] = min(1, made["temperature"])
    if stop := body.get("stop"):
        made["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if functions := [tool["function"] for tool in body.get("tools") or []]:
        made["tools"] = [
            _kept(one, "name", "description") | {"input_schema": one.get("parameters") or {"type": "object"}}
            for one in functions
        ]
    if isinstance(choice := body.get("tool_choice"), dict):
        made["tool_choice"] = {"type": "tool", "name": choice["function"]["name"]}
    elif choice:
        made["tool_choice"] = {"type": "any" if choice == "required" else choice}
    return made


def _usage_to_openai(usage: Json) -> Json:
    read = sum(usage.get(f"{kind}input_tokens") or 0 for kind in ("", "cache_read_", "cache_creation_"))
    written = usage.get("output_tokens") or 0
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _usage_from_openai(usage: Json) -> Json:
    return {"input_tokens": usage.get("prompt_tokens", 0), "output_tokens": usage.get("completion_tokens", 0)}


def _message(model: str, content: list[Json], stop: str | None, usage: Json) -> Json:
    own = {"id": f"msg_{os.urandom(12).hex()}", "type": "message", "role": "assistant", "model": model}
    return own | {"content": content, "stop_reason": stop, "stop_sequence": None, "usage": _usage_from_openai(usage)}


def answer_to_openai(answer: Json) -> Json:
    calls = [_call_of(block) for block in answer["content"] if block["type"] == "tool_use"]
    message = {"role": "assistant", "content": _text(answer["content"])} | ({"tool_calls": calls} if calls else {})
    choice = {"index": 0, "message": message, "finish_reason": _TO_FINISH.get(answer.get("stop_reason", ""), "stop")}
    own = {"id": answer["id"], "object": "chat.completion", "created": int(time.time())}
    return own | {"choices": [choice], "usage": _usage_to_openai(answer["usage"])}


def answer_from_openai(answer: Json) -> Json:
    choice = answer["choices"][0]
    content = [*_blocks(choice["message"].get("content")), *map(_use_of, choice["message"].get("tool_calls") or [])]
    return _message(answer["model"], content, _TO_STOP.get(choice.get("finish_reason"), "end_turn"), answer["usage"])


class EventsToChunks:
    def __init__(self) -> None:
        self._own: Json = {"object": "chat.completion.chunk", "created": int(time.time())}
        self._calls: dict[int, int] = {}  # by block
        self._with_arguments: set[int] = set()
        self.usage: Json = {}

    def _chunk(self, delta: Json, finish: str | None = None) -> Json:
        return self._own | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    def _arguments(self, block: int, text: str) -> list[Json]:
        if block not in self._calls:
            return []
        self._with_arguments.add(block)
        return [self._chunk({"tool_calls": [{"index": self._calls[block], "function": {"arguments": text}}]})]

    def feed(self, event: Json) -> list[Json]:
        match event:
            case {"type": "message_start", "message": message}:
                self._own["id"], self.usage = message["id"], dict(message["usage"])
                return [self._chunk({"role": "assistant", "content": ""})]
            case {"type": "content_block_start", "index": block, "content_block": {"type": "tool_use"} as use}:
                call: Json = _call_of(use) | {"index": self._calls.setdefault(block, len(self._calls))}
                call["function"]["arguments"] = ""
                return [self._chunk({"tool_calls": [call]})]
            case {"type": "content_block_delta", "delta": {"text": text}}:
                return [self._chunk({"content": text})]
            case {"type": "content_block_delta", "delta": {"thinking": text}}:
                return [self._chunk({"reasoning_content": text})]
            case {"type": "content_block_delta", "index": block, "delta": {"partial_json": text}} if text:
                return self._arguments(block, text)
            case {"type": "content_block_stop", "index": block} if block not in self._with_arguments:
                return self._arguments(block, "{}")
            case {"type": "message_delta", "delta": delta}:
                self.usage |= _kept(event.get("usage") or {}, *event.get("usage") or ())
                last = self._chunk({}, _TO_FINISH.get(delta.get("stop_reason"), "stop"))
                return [last | {"usage": _usage_to_openai(self.usage)}]
        return []

    @property
    def tokens_in(self) -> int:
        return int(_usage_to_openai(self.usage)["prompt_tokens"])


class ChunksToEvents:
    def __init__(self, model: str) -> None:
        self._opening: list[Json] = [{"type": "message_start", "message": _message(model, [], None, {})}]
        self._index, self._stop = -1, "end_turn"
        self._block: object = None

    def _turn_to(self, name: object, block: Json | None) -> list[Json]:
        if name == self._block:
            return []
        events: list[Json] = [{"type": "content_block_stop", "index": self._index}] * (self._block is not None)
        self._block, self._index = name, self._index + 1
        return events + [{"type": "content_block_start", "index": self._index, "content_block": block}] * bool(block)

    def _delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def feed(self, chunk: Json) -> list[Json]:
        events, self._opening = self._opening, []
        for choice in (chunk.get("choices") or [])[:1]:
            delta = choice.get("delta") or {}
            if text := delta.get("content"):
                events += self._turn_to("text", {"type": "text", "text": ""})
                events.append(self._delta(type="text_delta", text=text))
            for call in delta.get("tool_calls") or []:
                function = call.get("function") or {}
                block = {"type": "tool_use", "id": call.get("id"), "name": function.get("name"), "input": {}}
                events += self._turn_to(call.get("index", 0), block)
                events.append(self._delta(type="input_json_delta", partial_json=function.get("arguments") or ""))
            self._stop = _TO_STOP.get(choice.get("finish_reason"), self._stop)
        return events

    def end(self, usage: Json) -> list[Json]:
        delta = {"stop_reason": self._stop, "stop_sequence": None}
        last: Json = {"type": "message_delta", "delta": delta, "usage": _usage_from_openai(usage)}
        return [*self._opening, *self._turn_to(None, None), last, {"type": "message_stop"}]
