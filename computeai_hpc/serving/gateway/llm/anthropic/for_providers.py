"""A chat completion's request, for a provider that speaks Messages."""

from computeai_hpc.serving.gateway.llm.anthropic.blocks import OUR_SIGNATURE, use_of
from computeai_hpc.serving.gateway.llm.protocol import (
    OPENAI_LABELS,
    Json,
    cannot_send,
    kept,
    parts_of,
    refuse_others,
    text_of,
)

_DEFAULT_MOST = 4096  # Anthropic requires a number.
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


def _source(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "base64", "media_type": media_type, "data": data}


def _block(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text} | {"type": "refusal", "refusal": text}:
            block = {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": url}}:
            block = {"type": "image", "source": _source(url)}
        case {"type": "file", "file": {"file_data": str(url)}} if url.startswith("data:application/pdf"):
            block = {"type": "document", "source": _source(url)}
        case _:
            raise cannot_send(f'a part of type "{part["type"]}"')
    return block | kept(part, "cache_control")


def _blocks(message: Json) -> list[Json]:
    refuse_others(kept(message, "audio", "function_call"), (), "a message's ")
    blocks = [_block(part) for part in parts_of(message.get("content") or message.get("refusal"))]
    blocks = [block for block in blocks if block.get("text") != ""]  # Anthropic refuses empty text.
    for call in message.get("tool_calls") or ():
        if (use := use_of(call)) is None:
            raise cannot_send("an earlier tool call whose arguments are not a JSON object")
        blocks.append(use)
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": blocks}]
    return blocks


def _conversation(given: list[Json]) -> Json:
    system: list[Json] = []
    messages: list[Json] = []
    for message in given:
        role = "user" if message["role"] == "tool" else message["role"]
        if role in ("system", "developer"):
            system += _blocks(message)
        elif role not in ("user", "assistant"):
            raise cannot_send(f'a message with the role "{role}"')
        elif role == "assistant" and not _blocks(message):  # It refuses an empty turn too.
            continue
        elif messages and messages[-1]["role"] == role:
            messages[-1]["content"] += _blocks(message)
        else:
            messages.append({"role": role, "content": _blocks(message)})
    made: Json = {"messages": messages}
    if any("cache_control" in block for block in system):
        made["system"] = system
    elif system:
        made["system"] = text_of(system)
    return made


def _sampling(body: Json) -> Json:
    """Anthropic's temperature ends at 1, which is its default. Its models take that or top_p, and refuse both."""
    made = kept(body, "top_k")
    if body.get("temperature") is not None and body["temperature"] < 1:
        made["temperature"] = body["temperature"]
    elif body.get("top_p") not in (None, 1):
        made["top_p"] = body["top_p"]
    return made


def _tool(tool: Json) -> Json:
    if "function" not in tool:
        raise cannot_send(f'a tool of type "{tool["type"]}"')
    function = tool["function"]
    made = kept(function, "name", "description") | kept(tool, "cache_control")
    made["input_schema"] = function.get("parameters") or {"type": "object"}
    if function.get("strict"):
        made["strict"] = True
    return made


def _tools(body: Json) -> Json:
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
    return {"tools": [_tool(tool) for tool in body["tools"]], "tool_choice": choice}


def _output(body: Json) -> Json:
    made: Json = {}
    output: Json = {}
    match body.get("response_format") or {"type": "text"}:
        case {"type": "json_schema", "json_schema": {"schema": schema} as wanted}:
            output["format"] = {"type": "json_schema", "schema": kept(wanted, "description") | schema}
        case other if other["type"] != "text":
            raise cannot_send("a response_format that has no schema")
    match body.get("reasoning_effort"):
        case "none":
            made["thinking"] = {"type": "disabled"}
        case "minimal":
            raise cannot_send('the reasoning_effort "minimal"')
        case str(effort):
            output["effort"] = effort
    if output:
        made["output_config"] = output
    return made


def request_from_openai(body: Json) -> Json:
    """Raise Untranslatable for whatever has no counterpart."""
    neutral = [name for name, value in _NEUTRAL.items() if body.get(name) == value]
    refuse_others(body, (*_TRANSLATED, *_HARMLESS, *neutral))
    made = kept(body, "stream", "cache_control") | _conversation(body["messages"])
    made |= _sampling(body) | _tools(body) | _output(body)
    made["max_tokens"] = body.get("max_completion_tokens") or body.get("max_tokens") or _DEFAULT_MOST
    if stop := body.get("stop"):
        made["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    return made


def without_our_thinking(body: Json) -> Json:
    """Return a Messages request less the thinking of other upstreams, which may have answered its earlier turns."""
    messages = []
    for message in body["messages"]:
        if isinstance(message["content"], str):
            messages.append(message)
        elif blocks := [block for block in message["content"] if block.get("signature") != OUR_SIGNATURE]:
            messages.append(message | {"content": blocks})
    return body | {"messages": messages}
