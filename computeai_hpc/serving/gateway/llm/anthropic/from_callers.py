"""A caller's Messages request, as a chat completion's."""

import json

from computeai_hpc.serving.gateway.llm.anthropic.blocks import OUR_SIGNATURE, to_tool_call
from computeai_hpc.serving.gateway.llm.protocol import (
    Json,
    as_parts,
    cannot_send,
    chat_content,
    join_text,
    pick_fields,
    refuse_others,
)

_SAME = ("max_tokens", "temperature", "top_p", "top_k", "stream")
_TRANSLATED = ("model", "messages", "system", "stop_sequences", "tools", "tool_choice", "thinking", "output_config")
_HARMLESS = ("metadata", "cache_control", "service_tier", "speed", "diagnostics", "context_management")
_TOOL_FIELDS = ("type", "name", "description", "input_schema", "strict", "cache_control", "eager_input_streaming")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORT_BELOW = {4096: "low", 16384: "medium"}  # by the budget of tokens


def _make_data_url(source: Json) -> str:
    return f"data:{source['media_type']};base64,{source['data']}"


def _convert_document(block: Json) -> list[Json]:
    source = block["source"]
    if (block.get("citations") or {}).get("enabled"):
        raise cannot_send("a document's citations")
    heading = as_parts(block.get("title")) + as_parts(block.get("context"))
    if source["type"] == "text":
        return heading + as_parts(source["data"])
    if source["type"] == "content":
        return heading + _convert_blocks(as_parts(source["content"]))
    if source["type"] == "base64":
        return [*heading, {"type": "file", "file": {"filename": "document.pdf", "file_data": _make_data_url(source)}}]
    raise cannot_send(f'a document whose source is of type "{source["type"]}"')


def _convert_image(source: Json) -> Json:
    if source["type"] not in ("base64", "url"):
        raise cannot_send(f'an image whose source is of type "{source["type"]}"')
    url = source["url"] if source["type"] == "url" else _make_data_url(source)
    return {"type": "image_url", "image_url": {"url": url}}


def _convert_blocks(blocks: list[Json]) -> list[Json]:
    parts = []
    for block in blocks:
        if block["type"] == "text":
            parts.append({"type": "text", "text": block["text"]})
        elif block["type"] == "image":
            parts.append(_convert_image(block["source"]))
        elif block["type"] == "document":
            parts += _convert_document(block)
        else:
            raise cannot_send(f'a block of type "{block["type"]}"')
    return parts


def _convert_tool_result(block: Json) -> tuple[Json, list[Json]]:
    """Return a tool's message, and the parts that it cannot hold because it holds only text."""
    parts = _convert_blocks(as_parts(block.get("content")))
    text = f"Error: {join_text(parts)}" if block.get("is_error") else join_text(parts)
    message = {"role": "tool", "tool_call_id": block["tool_use_id"], "content": text}
    return message, [part for part in parts if part["type"] != "text"]


def _convert_message(message: Json) -> list[Json]:
    """Return the chat messages for one message. Each tool result is a message, and its images follow as the user's."""
    messages: list[Json] = []
    parts: list[Json] = []
    fields: Json = {}
    for block in as_parts(message["content"]):
        if block["type"] == "tool_result":
            result, media = _convert_tool_result(block)
            messages.append(result)
            parts += media
        elif block["type"] == "tool_use":
            fields.setdefault("tool_calls", []).append(to_tool_call(block))
        elif block["type"] not in ("thinking", "redacted_thinking"):
            parts += _convert_blocks([block])
        elif block.get("signature") == OUR_SIGNATURE:  # Other thinking is Anthropic's, and of use only there.
            fields["reasoning_content"] = block["thinking"]
    if parts or "tool_calls" in fields:
        messages.append({"role": message["role"], "content": chat_content(parts)} | fields)
    return messages


def _drop_hidden(messages: list[Json]) -> list[Json]:
    """Return the messages without those that ask to be hidden once the user has spoken again."""
    shown: list[Json] = []
    has_user_spoken = False
    for message in reversed(messages):
        if not (has_user_spoken and message.get("clear_at") == "next_user_message"):
            shown.append(message)
        has_user_spoken |= message["role"] == "user"
    return shown[::-1]


def _convert_tool(tool: Json) -> Json:
    kind = tool.get("type") or "custom"
    if kind != "custom":
        raise cannot_send(f'a tool of type "{kind}"')
    refuse_others(tool, (*_TOOL_FIELDS, "input_examples"), "a tool's ")
    function = pick_fields(tool, "name", "description", "strict") | {"parameters": tool["input_schema"]}
    if tool.get("input_examples"):
        examples = json.dumps(tool["input_examples"], ensure_ascii=False)
        function["description"] = f"{function.get('description', '')}\nExamples of its input: {examples}".strip()
    return {"type": "function", "function": function}


def _convert_tools(body: Json) -> Json:
    if not body.get("tools"):
        return {}
    converted: Json = {"tools": [_convert_tool(tool) for tool in body["tools"]]}
    choice = body.get("tool_choice") or {}
    if choice.get("type") == "tool":
        converted["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
    elif choice:
        converted["tool_choice"] = _CHOICES[choice["type"]]
    if choice.get("disable_parallel_tool_use"):
        converted["parallel_tool_calls"] = False
    return converted


def _choose_effort(thinking: Json, output: Json) -> str | None:
    kind = thinking.get("type")
    if kind not in (None, "enabled", "adaptive", "disabled"):
        raise cannot_send(f'thinking of type "{kind}"')
    if kind == "disabled":
        return "none"
    if output.get("effort"):
        return str(output["effort"])
    if kind == "enabled":
        return next((effort for most, effort in _EFFORT_BELOW.items() if thinking["budget_tokens"] < most), "high")
    return "medium" if kind == "adaptive" else None


def _convert_output(body: Json) -> Json:
    output = body.get("output_config") or {}
    for message in body["messages"]:  # A system message may change the effort.
        output = output | pick_fields(message.get("output_config") or {}, "effort")
    refuse_others(output, ("effort", "format"), "output_config.")
    converted: Json = {}
    if effort := _choose_effort(body.get("thinking") or {}, output):
        converted["reasoning_effort"] = effort
    if wanted := output.get("format"):
        schema = {"name": "answer", "schema": wanted["schema"], "strict": True}
        converted["response_format"] = {"type": "json_schema", "json_schema": schema}
    return converted


def request_to_openai(body: Json) -> Json:
    """Return a Messages request as a chat completion's. Raise Untranslatable for whatever has no counterpart."""
    refuse_others(body, (*_SAME, *_TRANSLATED, *_HARMLESS))
    for edit in (body.get("context_management") or {}).get("edits") or ():
        if not edit["type"].startswith("clear_thinking"):  # Chat templates clear old thinking by themselves.
            raise cannot_send(f'context_management of type "{edit["type"]}"')
    messages: list[Json] = []
    if body.get("system"):
        messages.append({"role": "system", "content": join_text(body["system"])})
    for message in _drop_hidden(body["messages"]):
        messages += _convert_message(message)
    converted = pick_fields(body, *_SAME) | {"messages": messages} | _convert_tools(body) | _convert_output(body)
    if body.get("stop_sequences"):
        converted["stop"] = body["stop_sequences"]
    return converted
