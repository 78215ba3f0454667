"""A caller's Responses request, as a chat completion's."""

import json

from computeai_hpc.serving.gateway.llm.protocol import (
    OPENAI_LABELS,
    Json,
    Untranslatable,
    as_parts,
    cannot_send,
    chat_content,
    join_text,
    pick_fields,
    refuse_others,
)
from computeai_hpc.serving.gateway.llm.responses import tools

_SAME = ("temperature", "top_p", "stream")
_TRANSLATED = ("model", "input", "instructions", "max_output_tokens", "text", "reasoning", "include")
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
# max_tool_calls limits only OpenAI's own tools, which are refused.
_HARMLESS = (*OPENAI_LABELS, "client_metadata", "max_tool_calls")
_NEUTRAL = {"truncation": "disabled", "top_logprobs": 0}
_STATEFUL = ("previous_response_id", "conversation", "store", "background", "prompt")
_RESULTS = ("function_call_output", "custom_tool_call_output")


def _make_stateless_error(what: str) -> Untranslatable:
    return Untranslatable(
        f'{what} cannot be used, since nothing is stored here. Send the whole conversation as "input"'
    )


def _convert_part(part: Json) -> Json:
    if part.get("file_id"):
        raise _make_stateless_error("file_id")
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": text} | {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": url}:
            return {"type": "image_url", "image_url": {"url": url} | pick_fields(part, "detail")}
        case {"type": "input_file", "file_data": str()}:
            return {"type": "file", "file": pick_fields(part, "file_data", "filename")}
        case {"type": "input_file"}:
            raise cannot_send("an input_file without file_data")
    raise cannot_send(f'a part of type "{part["type"]}"')


def _get_type(item: Json) -> object:
    """Return an item's type, which a message and a reference may leave out."""
    if item.get("type"):
        return item["type"]
    return "message" if "role" in item else "item_reference"


class _ChatHistory:
    """Joins items into messages. Responses has an item for each thing that a model said, and chat has one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._media: list[Json] = []  # A tool's message holds only text, so these follow the last one, as the user's.
        self._reasoning = ""

    def _last_is(self, role: str) -> bool:
        return bool(self._messages) and self._messages[-1]["role"] == role

    def _continue_turn(self, role: str) -> Json:
        if not self._last_is(role):
            self._messages.append({"role": role, "content": ""})
        if self._reasoning and role == "assistant":
            self._messages[-1]["reasoning_content"] = self._reasoning
            self._reasoning = ""
        return self._messages[-1]

    def _add_message(self, item: Json) -> None:
        parts = [_convert_part(part) for part in as_parts(item["content"])]
        # Most chat templates know no developer, and many take only one system message.
        role = "system" if item["role"] == "developer" else item["role"]
        if role in ("system", "assistant") and isinstance(chat_content(parts), str):
            turn = self._continue_turn(role)
            turn["content"] = chat_content(as_parts(turn["content"]) + parts)
        else:
            self._messages.append({"role": role, "content": chat_content(parts)})

    def _add_call(self, item: Json, arguments: str) -> None:
        function = {"name": tools.chat_name(item), "arguments": arguments}
        call = {"id": item["call_id"], "type": "function", "function": function}
        self._continue_turn("assistant").setdefault("tool_calls", []).append(call)

    def _add_media(self) -> None:
        if self._media:
            self._messages.append({"role": "user", "content": self._media})
            self._media = []

    def _add_result(self, item: Json) -> None:
        parts = [_convert_part(part) for part in as_parts(item["output"])]
        self._messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": join_text(parts)})
        self._media += [part for part in parts if part["type"] != "text"]

    def add(self, item: Json) -> None:
        item_type = _get_type(item)
        if item_type in _RESULTS:
            self._add_result(item)
            return
        self._add_media()
        if item_type == "message":
            self._add_message(item)
        elif item_type == "function_call":
            self._add_call(item, item["arguments"])
        elif item_type == "custom_tool_call":
            self._add_call(item, json.dumps({"input": item["input"]}, ensure_ascii=False))
        elif item_type == "reasoning":
            self._reasoning = "".join(part["text"] for part in item.get("content") or ())
        elif item_type == "item_reference":
            raise _make_stateless_error("an item_reference")
        else:
            raise cannot_send(f'an item of type "{item_type}"')

    def messages(self) -> list[Json]:
        self._add_media()
        return self._messages


def _convert_input(body: Json) -> list[Json]:
    conversation = _ChatHistory()
    if body.get("instructions"):
        conversation.add({"role": "system", "content": body["instructions"]})
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for item in items:
        conversation.add(item)
    return conversation.messages()


def _convert_tools(body: Json) -> Json:
    if not body.get("tools"):
        return {}
    converted = pick_fields(body, "parallel_tool_calls")
    converted["tools"] = [{"type": "function", "function": tool.function} for tool in tools.by_chat_name(body).values()]
    match body.get("tool_choice"):
        case str(word):
            converted["tool_choice"] = word
        case {"type": "function" | "custom"}:
            converted["tool_choice"] = {"type": "function", "function": {"name": tools.chat_name(body["tool_choice"])}}
        case {"type": "allowed_tools", "mode": mode, "tools": allowed}:
            names = [tools.chat_name(tool) for tool in allowed]
            converted["tools"] = [tool for tool in converted["tools"] if tool["function"]["name"] in names]
            converted["tool_choice"] = mode
        case other if other:
            raise cannot_send(f'a tool_choice of type "{other["type"]}"')
    return converted


def _convert_output(body: Json) -> Json:
    text = body.get("text") or {}
    reasoning = body.get("reasoning") or {}
    refuse_others(text, ("format", "verbosity"), "text.")
    refuse_others(reasoning, ("effort", "summary", "generate_summary", "context"), "reasoning.")
    converted = pick_fields(text, "verbosity")
    wanted = text.get("format") or {"type": "text"}
    if wanted["type"] == "json_schema":
        schema = pick_fields(wanted, "name", "description", "schema", "strict")
        converted["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif wanted["type"] != "text":
        converted["response_format"] = wanted
    if reasoning.get("effort"):
        converted["reasoning_effort"] = reasoning["effort"]
    if body.get("max_output_tokens") is not None:
        converted["max_tokens"] = body["max_output_tokens"]
    return converted


def to_chat(body: Json) -> Json:
    """Return a Responses request as a chat completion's.

    Raise Untranslatable for whatever has no counterpart, or needs something stored.
    """
    for name in _STATEFUL:
        if body.get(name):
            raise _make_stateless_error(name)
    neutral = [name for name, value in _NEUTRAL.items() if body.get(name) == value]
    refuse_others(body, (*_SAME, *_TRANSLATED, *_TOOL_FIELDS, *_HARMLESS, *neutral))
    # Whatever else can be included belongs to items that are never made here.
    if "message.output_text.logprobs" in (body.get("include") or ()):
        raise cannot_send("include of message.output_text.logprobs")
    return pick_fields(body, *_SAME) | {"messages": _convert_input(body)} | _convert_tools(body) | _convert_output(body)
