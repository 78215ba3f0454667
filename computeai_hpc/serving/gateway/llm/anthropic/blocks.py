"""The blocks that both requests and answers hold."""

import json

from computeai_hpc.serving.gateway.llm.protocol import Json

# We sign the thinking that we have translated, since Anthropic would refuse to take it back.
OUR_SIGNATURE = "computeai"


def to_tool_call(use: Json) -> Json:
    """Return the tool call of a chat completion for a tool_use block."""
    function = {"name": use["name"], "arguments": json.dumps(use["input"], ensure_ascii=False)}
    return {"id": use["id"], "type": "function", "function": function}


def to_tool_use(call: Json) -> Json | None:
    """Return the tool_use block for a tool call, or None if its arguments are not a JSON object."""
    try:
        arguments = json.loads(call["function"].get("arguments") or "{}")
    except json.JSONDecodeError:
        return None
    if not isinstance(arguments, dict):
        return None
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}
