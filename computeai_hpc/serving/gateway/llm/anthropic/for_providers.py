"""A chat completion's request, for a provider that speaks Messages."""

from computeai_hpc.serving.gateway.llm.anthropic.blocks import OUR_SIGNATURE, to_tool_use
from computeai_hpc.serving.gateway.llm.protocol import (
    OPENAI_LABELS,
    Json,
    as_parts,
    cannot_send,
    join_text,
    pick_fields,
    refuse_others,
)

_DEFAULT_MAX_TOKENS = 4096  # Anthropic requires a number.
_TRANSLATED = (
    *("model", "messages", "stream", "max_tokens", "max_completion_tokens", "stop", "temperature", "top_p", "top_k"),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort", "cache_control"),
)
_HARMLESS = (*OPENAI_LABELS, "store", "prediction")
# With these values, a field asks for nothing.
_NEUTRAL = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "top_logprobs": 0,
    "modalities": ["text"],
    "verbosity": "medium",
}
_CHOICES = {"auto": "auto", "required": "any", "none": "none"}


def _convert_url(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "base64", "media_type": media_type, "data": data}


def _convert_part(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text} | {"type": "refusal", "refusal": text}:
            block = {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": url}}:
            block = {"type": "image", "source": _convert_url(url)}
        case {"type": "file", "file": {"file_data": str(url)}} if url.startswith("data:application/pdf"):
            block = {"type": "document", "source": _convert_url(url)}
        case _:
            raise cannot_send(f'a part of type "{part["type"]}"')
    return block | pick_fields(part, "cache_control")


def _convert_content(message: Json) -> list[Json]:
    refuse_others(pick_fields(message, "audio", "function_call"), (), "a message's ")
    blocks = [_convert_part(part) for part in as_parts(message.get("content") or message.get("refusal"))]
    blocks = [block for block in blocks if block.get("text") != ""]  # Anthropic refuses empty text.
    for call in message.get("tool_calls") or ():
        use = to_tool_use(call)
        if use is None:
            raise cannot_send("an earlier tool call whose arguments are not a JSON object")
        blocks.append(use)
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": blocks}]
    return blocks


def _convert_system(blocks: list[Json]) -> Json:
    if any("cache_control" in block for block in blocks):
        return {"system": blocks}
    return {"system": join_text(blocks)} if blocks else {}


def _convert_conversation(given: list[Json]) -> Json:
    """Return the system prompt and the turns. Messages that follow one another in one role become one turn."""
    system: list[Json] = []
    turns: list[Json] = []
    for message in given:
        role = "user" if message["role"] == "tool" else message["role"]
        if role not in ("system", "developer", "user", "assistant"):
            raise cannot_send(f'a message with the role "{role}"')
        blocks = _convert_content(message)
        if role in ("system", "developer"):
            system += blocks
        elif role == "assistant" and not blocks:  # Anthropic refuses an empty turn.
            continue
        elif turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    return {"messages": turns} | _convert_system(system)


def _convert_sampling(body: Json) -> Json:
    """Return the fields for sampling. Anthropic refuses temperature with top_p, and its temperature ends at 1."""
    converted = pick_fields(body, "top_k")
    if body.get("temperature") is not None and body["temperature"] < 1:
        converted["temperature"] = body["temperature"]
    elif body.get("top_p") not in (None, 1):
        converted["top_p"] = body["top_p"]
    return converted


def _convert_tool(tool: Json) -> Json:
    if "function" not in tool:
        raise cannot_send(f'a tool of type "{tool["type"]}"')
    function = tool["function"]
    converted = pick_fields(function, "name", "description") | pick_fields(tool, "cache_control")
    converted["input_schema"] = function.get("parameters") or {"type": "object"}
    if function.get("strict"):
        converted["strict"] = True
    return converted


def _convert_tools(body: Json) -> Json:
    if not body.get("tools"):
        return {}
    choice: Json
    match body.get("tool_choice") or "auto":
        case {"function": {"name": name}}:
            choice = {"type": "tool", "name": name}
        case str(word) if word in _CHOICES:
            choice = {"type": _CHOICES[word]}
        case _:
            raise cannot_send("this tool_choice")
    if body.get("parallel_tool_calls") is False and choice["type"] != "none":
        choice["disable_parallel_tool_use"] = True
    return {"tools": [_convert_tool(tool) for tool in body["tools"]], "tool_choice": choice}


def _convert_output(body: Json) -> Json:
    converted: Json = {}
    output: Json = {}
    match body.get("response_format") or {"type": "text"}:
        case {"type": "json_schema", "json_schema": {"schema": schema} as wanted}:
            output["format"] = {"type": "json_schema", "schema": pick_fields(wanted, "description") | schema}
        case other if other["type"] != "text":
            raise cannot_send("a response_format that has no schema")
    match body.get("reasoning_effort"):
        case "none":
            converted["thinking"] = {"type": "disabled"}
        case "minimal":
            raise cannot_send('the reasoning_effort "minimal"')
        case str(effort):
            output["effort"] = effort
    if output:
        converted["output_config"] = output
    return converted


def request_from_openai(body: Json) -> Json:
    """Return a chat completion's request in Messages. Raise Untranslatable for whatever has no counterpart."""
    neutral = [name for name, value in _NEUTRAL.items() if body.get(name) == value]
    refuse_others(body, (*_TRANSLATED, *_HARMLESS, *neutral))
    converted = pick_fields(body, "stream", "cache_control") | _convert_conversation(body["messages"])
    converted |= _convert_sampling(body) | _convert_tools(body) | _convert_output(body)
    converted["max_tokens"] = body.get("max_completion_tokens") or body.get("max_tokens") or _DEFAULT_MAX_TOKENS
    if stop := body.get("stop"):
        converted["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    return converted


def without_our_thinking(body: Json) -> Json:
    """Return a Messages request less the thinking of other upstreams, which may have answered its earlier turns."""
    messages = []
    for message in body["messages"]:
        if isinstance(message["content"], str):
            messages.append(message)
        elif blocks := [block for block in message["content"] if block.get("signature") != OUR_SIGNATURE]:
            messages.append(message | {"content": blocks})
    return body | {"messages": messages}
