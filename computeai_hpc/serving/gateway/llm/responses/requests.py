"""A caller's Responses request, as a chat completion's."""

import json

from computeai_hpc.serving.gateway.llm.protocol import (
    OPENAI_LABELS,
    Json,
    Untranslatable,
    cannot_send,
    chat_content,
    kept,
    parts_of,
    refuse_others,
    text_of,
)
from computeai_hpc.serving.gateway.llm.responses import tools

_SAME = ("temperature", "top_p", "stream")
_TRANSLATED = ("model", "input", "instructions", "max_output_tokens", "text", "reasoning", "include")
_OF_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
# max_tool_calls limits only OpenAI's own tools, which are refused.
_HARMLESS = (*OPENAI_LABELS, "client_metadata", "max_tool_calls")
_NEUTRAL = {"truncation": "disabled", "top_logprobs": 0}
_STATEFUL = ("previous_response_id", "conversation", "store", "background", "prompt")
_RESULTS = ("function_call_output", "custom_tool_call_output")


def _needs_state(what: str) -> Untranslatable:
    return Untranslatable(
        f'{what} cannot be used, since nothing is stored here. Send the whole conversation as "input"'
    )


def _part(part: Json) -> Json:
    if part.get("file_id"):
        raise _needs_state("file_id")
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": text} | {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": url}:
            return {"type": "image_url", "image_url": {"url": url} | kept(part, "detail")}
        case {"type": "input_file", "file_data": str()}:
            return {"type": "file", "file": kept(part, "file_data", "filename")}
        case {"type": "input_file"}:
            raise cannot_send("an input_file without file_data")
    raise cannot_send(f'a part of type "{part["type"]}"')


class _Conversation:
    """Responses has an item for each thing that a model said in a turn, where chat has one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._media: list[Json] = []  # A tool's message holds only text, so these follow the last one, as the user's.
        self._reasoning = ""

    def _last_is(self, role: str) -> bool:
        return bool(self._messages) and self._messages[-1]["role"] == role

    def _turn_of(self, role: str) -> Json:
        if not self._last_is(role):
            self._messages.append({"role": role, "content": ""})
        if self._reasoning and role == "assistant":
            self._messages[-1]["reasoning_content"] = self._reasoning
            self._reasoning = ""
        return self._messages[-1]

    def _add_message(self, item: Json) -> None:
        parts = [_part(part) for part in parts_of(item["content"])]
        # Most chat templates know no developer, and many take only one system message.
        role = "system" if item["role"] == "developer" else item["role"]
        if role in ("system", "assistant") and isinstance(chat_content(parts), str):
            turn = self._turn_of(role)
            turn["content"] = chat_content(parts_of(turn["content"]) + parts)
        else:
            self._messages.append({"role": role, "content": chat_content(parts)})

    def _add_call(self, item: Json, arguments: str) -> None:
        function = {"name": tools.chat_name(item), "arguments": arguments}
        call = {"id": item["call_id"], "type": "function", "function": function}
        self._turn_of("assistant").setdefault("tool_calls", []).append(call)

    def _add_media(self) -> None:
        if self._media:
            self._messages.append({"role": "user", "content": self._media})
            self._media = []

    def add(self, item: Json) -> None:
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind not in _RESULTS:
            self._add_media()
        if kind == "message":
            self._add_message(item)
        elif kind == "function_call":
            self._add_call(item, item["arguments"])
        elif kind == "custom_tool_call":
            self._add_call(item, json.dumps({"input": item["input"]}, ensure_ascii=False))
        elif kind in _RESULTS:
            parts = [_part(part) for part in parts_of(item["output"])]
            self._messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": text_of(parts)})
            self._media += [part for part in parts if part["type"] != "text"]
        elif kind == "reasoning":
            self._reasoning = "".join(part["text"] for part in item.get("content") or ())
        elif kind == "item_reference":
            raise _needs_state("an item_reference")
        else:
            raise cannot_send(f'an item of type "{kind}"')

    def messages(self) -> list[Json]:
        self._add_media()
        return self._messages


def _messages(body: Json) -> list[Json]:
    conversation = _Conversation()
    if body.get("instructions"):
        conversation.add({"role": "system", "content": body["instructions"]})
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for item in items:
        conversation.add(item)
    return conversation.messages()


def _tools(body: Json) -> Json:
    if not body.get("tools"):
        return {}
    made = kept(body, "parallel_tool_calls")
    made["tools"] = [{"type": "function", "function": tool.function} for tool in tools.by_chat_name(body).values()]
    match body.get("tool_choice"):
        case str(word):
            made["tool_choice"] = word
        case {"type": "function" | "custom"}:
            made["tool_choice"] = {"type": "function", "function": {"name": tools.chat_name(body["tool_choice"])}}
        case {"type": "allowed_tools", "mode": mode, "tools": allowed}:
            names = [tools.chat_name(tool) for tool in allowed]
            made["tools"] = [tool for tool in made["tools"] if tool["function"]["name"] in names]
            made["tool_choice"] = mode
        case other if other:
            raise cannot_send(f'a tool_choice of type "{other["type"]}"')
    return made


def _output(body: Json) -> Json:
    text = body.get("text") or {}
    reasoning = body.get("reasoning") or {}
    refuse_others(text, ("format", "verbosity"), "text.")
    refuse_others(reasoning, ("effort", "summary", "generate_summary", "context"), "reasoning.")
    made = kept(text, "verbosity")
    wanted = text.get("format") or {"type": "text"}
    if wanted["type"] == "json_schema":
        schema = kept(wanted, "name", "description", "schema", "strict")
        made["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif wanted["type"] != "text":
        made["response_format"] = wanted
    if reasoning.get("effort"):
        made["reasoning_effort"] = reasoning["effort"]
    if body.get("max_output_tokens") is not None:
        made["max_tokens"] = body["max_output_tokens"]
    return made


def to_chat(body: Json) -> Json:
    """Raise Untranslatable for whatever has no counterpart, or needs something stored."""
    for name in _STATEFUL:
        if body.get(name):
            raise _needs_state(name)
    neutral = [name for name, value in _NEUTRAL.items() if body.get(name) == value]
    refuse_others(body, (*_SAME, *_TRANSLATED, *_OF_TOOLS, *_HARMLESS, *neutral))
    # Whatever else can be included belongs to items that are never made here.
    if "message.output_text.logprobs" in (body.get("include") or ()):
        raise cannot_send("include of message.output_text.logprobs")
    return kept(body, *_SAME) | {"messages": _messages(body)} | _tools(body) | _output(body)
