"""The caller's own tools. Chat has only functions, so a namespace and a custom tool are put in those terms."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from computeai_hpc.serving.gateway.llm.protocol import Json, cannot_send, pick_fields, refuse_others

_LONGEST_NAME = 64
_FUNCTION_FIELDS = ("description", "parameters", "strict")
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class CallerTool(NamedTuple):
    names: Json  # its name and any namespace, as a call of it gives them
    is_custom: bool  # It takes text, where a function takes JSON.
    function: Json


def chat_name(named: Json) -> str:
    """Return the name of the function that stands for a tool, or for a call of it."""
    if not named.get("namespace"):
        return str(named["name"])
    name = f"{named['namespace']}__{named['name']}"
    if len(name) <= _LONGEST_NAME:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    return digest + name[len(digest) - _LONGEST_NAME :]


def _convert_custom_tool(tool: Json) -> Json:
    refuse_others(tool, ("type", "name", "description", "format"), "a tool's ")
    lines = [tool.get("description") or "", 'Give its text as the string "input".']
    if grammar := (tool.get("format") or {}).get("definition"):
        lines.append(f"The text must follow this {tool['format']['syntax']} grammar:\n{grammar}")
    return {"description": "\n".join(lines).strip(), "parameters": _TEXT_INPUT}


def _convert_tool(tool: Json, namespace: Json) -> CallerTool:
    if tool["type"] == "custom":
        function = _convert_custom_tool(tool)
    elif tool["type"] == "function":
        refuse_others(tool, ("type", "name", *_FUNCTION_FIELDS), "a tool's ")
        function = pick_fields(tool, *_FUNCTION_FIELDS)
    else:
        raise cannot_send(f'a tool of type "{tool["type"]}"')
    names = {"name": tool["name"]}
    if namespace:
        names["namespace"] = namespace["name"]
    if namespace.get("description"):
        function["description"] = f"{namespace['description']}\n{function.get('description', '')}".strip()
    return CallerTool(names, tool["type"] == "custom", {"name": chat_name(names)} | function)


def _list_tools(request: Json) -> Iterator[CallerTool]:
    for tool in request.get("tools") or ():
        if tool["type"] == "namespace":
            yield from (_convert_tool(inner, tool) for inner in tool["tools"])
        else:
            yield _convert_tool(tool, {})


def by_chat_name(request: Json) -> dict[str, CallerTool]:
    """Return a request's tools by their names in chat. Raise Untranslatable for one that OpenAI itself would run."""
    found: dict[str, CallerTool] = {}
    for tool in _list_tools(request):
        name = tool.function["name"]
        if name in found and found[name].names != tool.names:
            raise cannot_send(f'a second tool whose full name is "{name}"')
        found[name] = tool
    return found
