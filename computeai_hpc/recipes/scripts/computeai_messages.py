"""Convert a checked row to the messages and tools that a caller would send to the served model."""

import json
import re
from typing import Any

Json = dict[str, Any]

# A turn is one text, so this separates what it holds: a remark and the calls after it, or the results of several calls.
SEPARATOR = "\x1e"
_THOUGHT = re.compile(r"(?s)\s*<think>(.*?)</think>\s*")


def split_thought(text: str) -> tuple[str, str]:
    """Return the thought that an answer begins with, and the rest."""
    if found := _THOUGHT.match(text):
        return found[1].strip(), text[found.end() :]
    return "", text


def read_tools(text: str | None) -> list[Json] | None:
    """Return tools in OpenAI's form. ShareGPT lists bare functions."""
    given = json.loads(text or "[]") or []
    if not isinstance(given, list):
        given = [given]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in given] or None


def _convert_calls(text: str, place: int) -> Json:
    remark, _, listed = text.rpartition(SEPARATOR)
    if thought := _THOUGHT.match(listed):
        remark = thought[0]
        listed = listed[thought.end() :]
    calls = json.loads(listed)
    if not isinstance(calls, list):
        calls = [calls]
    made = []
    for number, call in enumerate(calls):
        arguments = call.get("arguments", {})
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        function = {"name": call["name"], "arguments": arguments}
        # Mistral's templates refuse an id that does not have nine characters.
        made.append({"id": f"c{place:05}{number:03}", "type": "function", "function": function})
    return {"role": "assistant", "content": remark, "tool_calls": made}


def _convert_results(text: str, calls: list[Json]) -> list[Json]:
    made = [{"role": "tool", "content": result} for result in text.split(SEPARATOR)]
    for message, call in zip(made, calls, strict=False):
        message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
    return made


def make_messages(turns: list[Json], system: str | None) -> list[Json]:
    """Convert ShareGPT's turns to OpenAI's messages."""
    made: list[Json] = [{"role": "system", "content": system}] if system else []
    for place, turn in enumerate(turns):
        if turn["from"] == "function_call":
            made.append(_convert_calls(turn["value"], place))
        elif turn["from"] == "observation":
            calls = made[-1].get("tool_calls", []) if made else []
            made += _convert_results(turn["value"], calls)
        else:
            role = "user" if turn["from"] == "human" else "assistant"
            made.append({"role": role, "content": turn["value"]})
    return made
