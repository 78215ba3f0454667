"""Alpaca, ShareGPT and OpenAI's messages, checked and brought into the one form that LLaMA-Factory calls ShareGPT.

LLaMA-Factory passes over a bad row with a warning, hours later and in a log.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.errors import InputError
from computeai_hpc.recipes import rows
from computeai_hpc.recipes.scripts.computeai_messages import SEPARATOR, messages_of, tools_of
from computeai_hpc.storage.versions.records import Version

Row = dict[str, Any]
MEDIA = ("images", "videos", "audios")
_ROLES = {"user": "human", "assistant": "gpt", "model": "gpt", "tool": "observation", "developer": "system"}
_ASKING, _ANSWERING = ("human", "observation"), ("gpt", "function_call")
_PAIRED = ("dpo", "rm")
_MOST_NAMED = 5
_SHAPES = (
    'A row has "instruction" and "output" (Alpaca), "conversations" (ShareGPT) or "messages" (OpenAI).\n'
    'For dpo and rm it has "chosen" and "rejected" in place of the answer; for kto, a "label"; for pt, "text".'
)


class _Bad(Exception):
    pass


def _text(value: Any, what: str, may_be_empty: bool = False) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        value = "".join(part["text"] for part in value)
    if type(value) in (int, float):
        value = str(value)
    if value is not None and not isinstance(value, str):
        raise _Bad(f"{what} is not text")
    if not may_be_empty and not (value or "").strip():
        raise _Bad(f"{what} is missing or empty")
    if value and not value.isascii() and value.encode(errors="replace").decode() != value:
        raise _Bad(f"{what} has half of a character")
    return value or ""


def _turn(message: Any, what: str) -> Row:
    if not isinstance(message, dict):
        raise _Bad(f"{what} is not an object")
    role = str(message.get("from") or message.get("role")).lower()
    if (role := _ROLES.get(role, role)) not in ("system", *_ASKING, *_ANSWERING):
        raise _Bad(f'{what} has the unknown role "{role[:30]}"')
    if calls := message.get("tool_calls"):
        try:
            asked = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            made = [{"name": name, "arguments": json.loads(a) if isinstance(a, str) else a} for name, a in asked]
        except (KeyError, TypeError, ValueError):
            raise _Bad(f"{what} has a tool call without a name, or without arguments in JSON") from None
        remark = _text(message.get("content"), what, may_be_empty=True)
        listed = json.dumps(made, ensure_ascii=False)
        return {"from": "function_call", "value": remark + SEPARATOR + listed if remark else listed}
    value = _text(message.get("value", message.get("content")), what, role == "system")
    turn = {"from": role, "value": value}
    if role == "function_call":
        _json(value, what)
        try:
            messages_of([turn], None)
        except (AttributeError, KeyError, ValueError):
            raise _Bad(f"{what} has a tool call without a name, or without arguments in JSON") from None
    return turn


def _tools(given: Any) -> str:
    if not given:
        return ""
    text = _json(given, '"tools"') if isinstance(given, str) else json.dumps(given)
    try:
        are_objects = all(isinstance(tool["function"], dict) for tool in tools_of(text) or [])
    except (TypeError, ValueError):
        are_objects = False
    if not are_objects:
        raise _Bad('"tools" is not a list of functions')
    return text


def _json(text: str, what: str) -> str:
    try:
        json.loads(re.sub(r"(?s)^\s*<think>.*?</think>", "", text))
    except (ValueError, RecursionError):
        raise _Bad(f"{what} is not JSON") from None
    return text


def _turns(messages: Any, key: str) -> list[Row]:
    if not isinstance(messages, list):
        raise _Bad(f'"{key}" is not a list')
    turns: list[Row] = []
    for turn in (_turn(message, f"message {number}") for number, message in enumerate(messages, 1)):
        if turns and turn["from"] == turns[-1]["from"] == "observation":
            turns[-1]["value"] += SEPARATOR + turn["value"]
        else:
            turns.append(turn)
    return turns


def _of_alpaca(row: Row) -> list[Row]:
    history = row.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise _Bad('"history" is not a list of pairs')
    prompt = [
        _text(row.get("instruction") or row.get("prompt"), '"instruction"'),
        _text(row.get("input"), '"input"', True),
    ]
    texts = [*(_text(text, '"history"') for pair in history for text in pair), "\n".join(filter(None, prompt))]
    key = next((key for key in ("output", "response", "completion") if key in row), None)
    texts += [_text(row[key], f'"{key}"')] if key else []
    return [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]


def _key_of_turns(row: Row) -> str | None:
    for key in ("conversations", "messages"):
        if key in row:
            return key
    return "prompt" if isinstance(row.get("prompt"), list) else None


def _all_turns(row: Row, stage: str) -> list[Row]:
    chosen = row.get("chosen")
    if stage in _PAIRED and isinstance(chosen, list) and len(chosen) > 1:
        return _turns(chosen, "chosen")  # It repeats the prompt, and may go on for more turns.
    key = _key_of_turns(row)
    if key is None:
        if not row.keys() & {"instruction", "prompt"}:
            raise _Bad(f"it has only {', '.join(map(str, row))[:100] or 'empty values'}")
        return _of_alpaca(row)
    turns = _turns(row[key], key)
    if key == "prompt" and isinstance(row.get("completion"), list):
        turns += _turns(row["completion"], "completion")
    return turns


def _side(row: Row, side: str) -> Row:
    """Return the chosen or the rejected answer."""
    value = row.get(side)
    if isinstance(value, list) and value:
        value = value[-1]
    if isinstance(value, dict):
        return _turn(value, f'"{side}"')
    return {"from": "gpt", "value": _text(value, f'"{side}"')}


def _label(row: Row) -> bool:
    label = str(row.get("label", row.get("kto_tag"))).lower()
    if label not in ("true", "false", "1", "0"):
        raise _Bad('"label" is not true or false')
    return label in ("true", "1")


def _media(row: Row) -> Row:
    media = {kind: row[kind] if isinstance(row[kind], list) else [row[kind]] for kind in MEDIA if row.get(kind)}
    for kind, names in media.items():
        if not all(isinstance(name, str) and "://" not in name for name in names):
            raise _Bad(f'"{kind}" must be the paths of files in the dataset')
    return media


def normalised(given: Any, stage: str) -> Row:
    if not isinstance(given, dict):
        raise _Bad("it is not an object")
    row = {key: value for key, value in given.items() if value is not None}
    if stage == "pt":
        return {"text": _text(row.get("text"), '"text"')}
    turns = _all_turns(row, stage)
    if turns and turns[0]["from"] == "system":
        system = turns.pop(0)["value"]
    else:
        system = _text(row.get("system"), '"system"', True)
    for at, turn in enumerate(turns):
        if turn["from"] not in (_ASKING, _ANSWERING)[at % 2]:
            raise _Bad(f"turn {at + 1} is {turn['from']}'s, where the user and the assistant must take turns")
    made: Row = {"conversations": turns, "system": system, "tools": _tools(row.get("tools"))}
    if stage in _PAIRED:
        del turns[len(turns) - 1 + len(turns) % 2 :]
        made |= {"chosen": _side(row, "chosen"), "rejected": _side(row, "rejected")}
    elif len(turns) % 2:
        if stage not in ("ppo", "eval"):
            raise _Bad("it has no answer to learn from")
        turns.append({"from": "gpt", "value": ""})
    if not turns:
        raise _Bad("it has no messages")
    if stage == "kto":
        made["label"] = _label(row)
    return made | _media(row)


def find(site: Site, typed: str) -> tuple[Version, str]:
    """NAME[@VERSION][/PATH], as the version and the path."""
    reference, _, inner = typed.strip().partition("/")
    if (
        not reference
        or reference in (".", "..", "~")
        or (not inner and reference.endswith((".json", ".jsonl", ".csv")))
    ):
        raise InputError(f'--data takes a dataset\'s name, and "{typed}" is a file', fix=f"computeai data add {typed}")
    return StoreResolver(site, "datasets").find(reference), inner


def located(
    site: Site, version: Version, inner: str, stage: str, encoding: str | None, to_train: bool
) -> Iterator[tuple[str, Row]]:
    """Give each row with where it is. Raise at the end, or after a few bad rows, naming them."""
    root, bad, count = StoreResolver(site, "datasets").of(version.project).root(version), [], 0
    paths = rows.files_of(root, str(version), inner, to_train)
    for where, row in (pair for path in paths for pair in rows.of(path, str(path.relative_to(root)), encoding)):
        try:
            yield where, normalised(row, stage)
            count += 1
        except _Bad as problem:
            bad.append(f"{where}: {problem}")
            if len(bad) >= _MOST_NAMED:
                break
    if bad or not count:
        detail = "\n".join([*(bad or ["It has no rows."]), *[_SHAPES] * (not count)])
        raise InputError(f"{version} cannot be used for {stage}", detail, f"computeai data edit {version} FILE")
