"""A caller's Messages request, as a chat completion's."""

import json

from computeai_hpc.serving.gateway.llm.anthropic.blocks import OUR_SIGNATURE, call_of
from computeai_hpc.serving.gateway.llm.protocol import (
    Json,
    cannot_send,
    chat_content,
    kept,
    parts_of,
    refuse_others,
    text_of,
)

_SAME = ("max_tokens", "temperature", "top_p", "top_k", "stream")
_TRANSLATED = ("model", "messages", "system", "stop_sequences", "tools", "tool_choice", "thinking", "output_config")
_HARMLESS = ("metadata", "cache_control", "service_tier", "speed", "diagnostics", "context_management")
_OF_A_TOOL = ("type", "name", "description", "input_schema", "strict", "cache_control", "eager_input_streaming")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORT_BELOW = {4096: "low", 16384: "medium"}  # by the budget of tokens


def _data_url(source: Json) -> str:
    return f"data:{source['media_type']};base64,{source['data']}"


def _document_parts(block: Json) -> list[Json]:
    source = block["source"]
    if (block.get("citations") or {}).get("enabled"):
        raise cannot_send("a document's citations")
    heading = parts_of(block.get("title")) + parts_of(block.get("context"))
    if source["type"] == "text":
        return heading + parts_of(source["data"])
    if source["type"] == "content":
        return heading + _parts(parts_of(source["content"]))
    if source["type"] == "base64":
        return [*heading, {"type": "file", "file": {"filename": "document.pdf", "file_data": _data_url(source)}}]
    raise cannot_send(f'a document whose source is of type "{source["type"]}"')


def _image_part(source: Json) -> Json:
    if source["type"] not in ("base64", "url"):
        raise cannot_send(f'an image whose source is of type "{source["type"]}"')
    url = source["url"] if source["type"] == "url" else _data_url(source)
    return {"type": "image_url", "image_url": {"url": url}}


def _parts(blocks: list[Json]) -> list[Json]:
    parts = []
    for block in blocks:
        if block["type"] == "text":
            parts.append({"type": "text", "text": block["text"]})
        elif block["type"] == "image":
            parts.append(_image_part(block["source"]))
        elif block["type"] == "document":
            parts += _document_parts(block)
        else:
            raise cannot_send(f'a block of type "{block["type"]}"')
    return parts


def _messages(message: Json) -> list[Json]:
    """Each result of a tool becomes a message of its own. That holds only text, so its images follow as the user's."""
    made: list[Json] = []
    parts: list[Json] = []
    more: Json = {}
    for block in parts_of(message["content"]):
        if block["type"] == "tool_result":
            result = _parts(parts_of(block.get("content")))
            text = f"Error: {text_of(result)}" if block.get("is_error") else text_of(result)
            made.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": text})
            parts += [part for part in result if part["type"] != "text"]
        elif block["type"] == "tool_use":
            more.setdefault("tool_calls", []).append(call_of(block))
        elif block["type"] not in ("thinking", "redacted_thinking"):
            parts += _parts([block])
        elif block.get("signature") == OUR_SIGNATURE:  # Other thinking is Anthropic's, and of use only there.
            more["reasoning_content"] = block["thinking"]
    if parts or "tool_calls" in more:
        made.append({"role": message["role"], "content": chat_content(parts)} | more)
    return made


def _shown(messages: list[Json]) -> list[Json]:
    """A system message may ask to be hidden once the user has spoken again."""
    shown: list[Json] = []
    has_user_spoken = False
    for message in reversed(messages):
        if not (has_user_spoken and message.get("clear_at") == "next_user_message"):
            shown.append(message)
        has_user_spoken |= message["role"] == "user"
    return shown[::-1]


def _function(tool: Json) -> Json:
    if (kind := tool.get("type") or "custom") != "custom":
        raise cannot_send(f'a tool of type "{kind}"')
    refuse_others(tool, (*_OF_A_TOOL, "input_examples"), "a tool's ")
    function = kept(tool, "name", "description", "strict") | {"parameters": tool["input_schema"]}
    if tool.get("input_examples"):
        examples = json.dumps(tool["input_examples"], ensure_ascii=False)
        function["description"] = f"{function.get('description', '')}\nExamples of its input: {examples}".strip()
    return {"type": "function", "function": function}


def _tools(body: Json) -> Json:
    if not body.get("tools"):
        return {}
    made: Json = {"tools": [_function(tool) for tool in body["tools"]]}
    choice = body.get("tool_choice") or {}
    if choice.get("type") == "tool":
        made["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
    elif choice:
        made["tool_choice"] = _CHOICES[choice["type"]]
    if choice.get("disable_parallel_tool_use"):
        made["parallel_tool_calls"] = False
    return made


def _effort(thinking: Json, output: Json) -> str | None:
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


def _output(body: Json) -> Json:
    output = body.get("output_config") or {}
    for message in body["messages"]:  # A system message may change the effort.
        output = output | kept(message.get("output_config") or {}, "effort")
    refuse_others(output, ("effort", "format"), "output_config.")
    made: Json = {}
    if effort := _effort(body.get("thinking") or {}, output):
        made["reasoning_effort"] = effort
    if wanted := output.get("format"):
        schema = {"name": "answer", "schema": wanted["schema"], "strict": True}
        made["response_format"] = {"type": "json_schema", "json_schema": schema}
    return made


def request_to_openai(body: Json) -> Json:
    """Raise Untranslatable for whatever has no counterpart."""
    refuse_others(body, (*_SAME, *_TRANSLATED, *_HARMLESS))
    for edit in (body.get("context_management") or {}).get("edits") or ():
        if not edit["type"].startswith("clear_thinking"):  # Chat templates clear old thinking by themselves.
            raise cannot_send(f'context_management of type "{edit["type"]}"')
    messages: list[Json] = []
    if body.get("system"):
        messages.append({"role": "system", "content": text_of(body["system"])})
    for message in _shown(body["messages"]):
        messages += _messages(message)
    made = kept(body, *_SAME) | {"messages": messages} | _tools(body) | _output(body)
    if body.get("stop_sequences"):
        made["stop"] = body["stop_sequences"]
    return made
