"""The blocks that both requests and answers hold."""

import json

from computeai_hpc.serving.gateway.llm.protocol import Json

# We sign the thinking that we have translated, since Anthropic would refuse to take it back.
OUR_SIGNATURE = "computeai"


def call_of(use: Json) -> Json:
    function = {"name": use["name"], "arguments": json.dumps(use["input"], ensure_ascii=False)}
    return {"id": use["id"], "type": "function", "function": function}


def use_of(call: Json) -> Json | None:
    """Return None if the arguments are not a JSON object, which is all that a block can hold."""
    try:
        arguments = json.loads(call["function"].get("arguments") or "{}")
    except json.JSONDecodeError:
        return None
    if not isinstance(arguments, dict):
        return None
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}
