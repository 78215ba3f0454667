"""Check rows of Alpaca, ShareGPT and OpenAI's messages, and convert them to LLaMA-Factory's form of ShareGPT.

LLaMA-Factory itself would pass over a bad row with a warning, hours later and in a log.
"""

import json
import re
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.errors import InputError
from computeai_hpc.recipes import rows
from computeai_hpc.recipes.scripts.computeai_messages import SEPARATOR, make_messages, read_tools
from computeai_hpc.storage.versions.records import Version

Row = dict[str, Any]
MEDIA = ("images", "videos", "audios")
_ROLES = {"user": "human", "assistant": "gpt", "model": "gpt", "tool": "observation", "developer": "system"}
_ASKING = ("human", "observation")
_ANSWERING = ("gpt", "function_call")
_PAIRED_STAGES = ("dpo", "rm")
_MOST_BAD_ROWS_NAMED = 5
_SHAPES = (
    'A row has "instruction" and "output" (Alpaca), "conversations" (ShareGPT) or "messages" (OpenAI).\n'
    'For dpo and rm it has "chosen" and "rejected" in place of the answer; for kto, a "label"; for pt, "text".'
)


class _BadRowError(Exception):
    """A row cannot be used. The text says why."""


def _is_list_of_text_parts(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value)


def _convert_to_text(value: Any, what: str) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if type(value) in (int, float):  # isinstance would take a bool too.
        return str(value)
    if _is_list_of_text_parts(value):
        return "".join(part["text"] for part in value)
    raise _BadRowError(f"{what} is not text")


def _read_text(value: Any, what: str, may_be_empty: bool = False) -> str:
    """Return a value as valid text. `what` names the value in errors."""
    text = _convert_to_text(value, what)
    if not may_be_empty and not text.strip():
        raise _BadRowError(f"{what} is missing or empty")
    if not text.isascii() and text.encode(errors="replace").decode() != text:
        raise _BadRowError(f"{what} has half of a character")
    return text


def _check_json(text: str, what: str) -> None:
    """Refuse text that is not JSON, apart from a thought at its start."""
    try:
        json.loads(re.sub(r"(?s)^\s*<think>.*?</think>", "", text))
    except (ValueError, RecursionError):
        raise _BadRowError(f"{what} is not JSON") from None


def _refuse_tool_call(what: str) -> _BadRowError:
    return _BadRowError(f"{what} has a tool call without a name, or without arguments in JSON")


def _read_openai_calls(message: Row, what: str) -> Row:
    """Return the turn for a message that has OpenAI's "tool_calls"."""
    calls = []
    try:
        for call in message["tool_calls"]:
            arguments = call["function"]["arguments"]
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            calls.append({"name": call["function"]["name"], "arguments": arguments})
    except (KeyError, TypeError, ValueError):
        raise _refuse_tool_call(what) from None
    value = json.dumps(calls, ensure_ascii=False)
    remark = _read_text(message.get("content"), what, may_be_empty=True)
    if remark:
        value = remark + SEPARATOR + value
    return {"from": "function_call", "value": value}


def _read_turn(message: Any, what: str) -> Row:
    if not isinstance(message, dict):
        raise _BadRowError(f"{what} is not an object")
    role = str(message.get("from") or message.get("role")).lower()
    role = _ROLES.get(role, role)
    if role not in ("system", *_ASKING, *_ANSWERING):
        raise _BadRowError(f'{what} has the unknown role "{role[:30]}"')
    if message.get("tool_calls"):
        return _read_openai_calls(message, what)
    value = _read_text(message.get("value", message.get("content")), what, may_be_empty=role == "system")
    turn = {"from": role, "value": value}
    if role == "function_call":
        _check_json(value, what)
        try:
            make_messages([turn], None)
        except (AttributeError, KeyError, ValueError):
            raise _refuse_tool_call(what) from None
    return turn


def _read_tools(given: Any) -> str:
    """Return a row's tools as the text of a JSON list."""
    if not given:
        return ""
    if isinstance(given, str):
        _check_json(given, '"tools"')
        text = given
    else:
        text = json.dumps(given)
    try:
        are_objects = all(isinstance(tool["function"], dict) for tool in read_tools(text) or [])
    except (TypeError, ValueError):
        are_objects = False
    if not are_objects:
        raise _BadRowError('"tools" is not a list of functions')
    return text


def _read_turns(messages: Any, key: str) -> list[Row]:
    """Convert a list of messages. The results of several calls become one turn."""
    if not isinstance(messages, list):
        raise _BadRowError(f'"{key}" is not a list')
    turns: list[Row] = []
    for number, message in enumerate(messages, 1):
        turn = _read_turn(message, f"message {number}")
        if turns and turn["from"] == turns[-1]["from"] == "observation":
            turns[-1]["value"] += SEPARATOR + turn["value"]
        else:
            turns.append(turn)
    return turns


def _get_history(row: Row) -> list[Any]:
    """Return the earlier questions and answers of an Alpaca row, in one list."""
    history = row.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise _BadRowError('"history" is not a list of pairs')
    return [value for pair in history for value in pair]


def _read_alpaca_turns(row: Row) -> list[Row]:
    history = _get_history(row)
    instruction = _read_text(row.get("instruction") or row.get("prompt"), '"instruction"')
    extra_input = _read_text(row.get("input"), '"input"', may_be_empty=True)
    texts = [_read_text(value, '"history"') for value in history]
    texts.append(f"{instruction}\n{extra_input}" if extra_input else instruction)
    for key in ("output", "response", "completion"):
        if key in row:
            texts.append(_read_text(row[key], f'"{key}"'))
            break
    return [{"from": role, "value": text} for role, text in zip(cycle(("human", "gpt")), texts)]


def _find_key_of_turns(row: Row) -> str | None:
    for key in ("conversations", "messages"):
        if key in row:
            return key
    return "prompt" if isinstance(row.get("prompt"), list) else None


def _read_all_turns(row: Row, stage: str) -> list[Row]:
    chosen = row.get("chosen")
    if stage in _PAIRED_STAGES and isinstance(chosen, list) and len(chosen) > 1:
        return _read_turns(chosen, "chosen")  # This list repeats the prompt, and may go on for more turns.
    key = _find_key_of_turns(row)
    if key is None:
        if not row.keys() & {"instruction", "prompt"}:
            raise _BadRowError(f"it has only {', '.join(map(str, row))[:100] or 'empty values'}")
        return _read_alpaca_turns(row)
    turns = _read_turns(row[key], key)
    if key == "prompt" and isinstance(row.get("completion"), list):
        turns += _read_turns(row["completion"], "completion")
    return turns


def _read_conversation(row: Row, stage: str) -> tuple[str, list[Row]]:
    """Return the system prompt, and the turns, in which the user and the assistant alternate."""
    turns = _read_all_turns(row, stage)
    if turns and turns[0]["from"] == "system":
        system = turns.pop(0)["value"]
    else:
        system = _read_text(row.get("system"), '"system"', may_be_empty=True)
    for number, turn in enumerate(turns, 1):
        expected = _ASKING if number % 2 else _ANSWERING
        if turn["from"] not in expected:
            raise _BadRowError(f"turn {number} is {turn['from']}'s, where the user and the assistant must take turns")
    return system, turns


def _read_side(row: Row, side: str) -> Row:
    """Return the chosen or the rejected answer."""
    value = row.get(side)
    if isinstance(value, list) and value:
        value = value[-1]
    if isinstance(value, dict):
        return _read_turn(value, f'"{side}"')
    return {"from": "gpt", "value": _read_text(value, f'"{side}"')}


def _read_label(row: Row) -> bool:
    label = str(row.get("label", row.get("kto_tag"))).lower()
    if label not in ("true", "false", "1", "0"):
        raise _BadRowError('"label" is not true or false')
    return label in ("true", "1")


def _read_media(row: Row) -> Row:
    media = {}
    for kind in MEDIA:
        if not row.get(kind):
            continue
        names = row[kind] if isinstance(row[kind], list) else [row[kind]]
        if not all(isinstance(name, str) and "://" not in name for name in names):
            raise _BadRowError(f'"{kind}" must be the paths of files in the dataset')
        media[kind] = names
    return media


def _end_turns_for_stage(turns: list[Row], stage: str) -> list[Row]:
    """Return the turns so that they end in a question for a stage with pairs of answers, and else in an answer."""
    ends_in_question = len(turns) % 2 == 1
    if stage in _PAIRED_STAGES:
        return turns if ends_in_question else turns[:-1]
    if not ends_in_question:
        return turns
    if stage not in ("ppo", "eval"):
        raise _BadRowError("it has no answer to learn from")
    return [*turns, {"from": "gpt", "value": ""}]


def normalised(given: Any, stage: str) -> Row:
    """Check a row of any known form for a stage of training, or for "eval", and return it in the one form."""
    if not isinstance(given, dict):
        raise _BadRowError("it is not an object")
    row = {key: value for key, value in given.items() if value is not None}
    if stage == "pt":
        return {"text": _read_text(row.get("text"), '"text"')}
    system, turns = _read_conversation(row, stage)
    tools = _read_tools(row.get("tools"))
    turns = _end_turns_for_stage(turns, stage)
    converted: Row = {"conversations": turns, "system": system, "tools": tools}
    if stage in _PAIRED_STAGES:
        converted |= {"chosen": _read_side(row, "chosen"), "rejected": _read_side(row, "rejected")}
    if not turns:
        raise _BadRowError("it has no messages")
    if stage == "kto":
        converted["label"] = _read_label(row)
    return converted | _read_media(row)


def find(site: Site, typed: str) -> tuple[Version, str]:
    """Return the dataset's version and the path within it that NAME[@VERSION][/PATH] stands for."""
    reference, _, inner = typed.strip().partition("/")
    is_file_name = not inner and reference.endswith((".json", ".jsonl", ".csv"))
    if is_file_name or reference in ("", ".", "..", "~"):
        raise InputError(f'--data takes a dataset\'s name, and "{typed}" is a file', fix=f"computeai data add {typed}")
    return StoreResolver(site, "datasets").find(reference), inner


def _read_files(root: Path, paths: list[Path], encoding: str | None) -> Iterator[tuple[str, Any]]:
    for path in paths:
        yield from rows.read_rows(path, str(path.relative_to(root)), encoding)


def read_checked_rows(
    site: Site, version: Version, inner: str, stage: str, encoding: str | None, to_train: bool
) -> Iterator[tuple[str, Row]]:
    """Yield each row after its place. Raise InputError at the end, or after a few bad rows, and name those rows."""
    root = StoreResolver(site, "datasets").for_project(version.project).root(version)
    paths = rows.choose_files(root, str(version), inner, to_train)
    problems = []
    has_good_row = False
    for where, row in _read_files(root, paths, encoding):
        try:
            yield where, normalised(row, stage)
            has_good_row = True
        except _BadRowError as problem:
            problems.append(f"{where}: {problem}")
            if len(problems) >= _MOST_BAD_ROWS_NAMED:
                break
    if not has_good_row:
        problems = [*(problems or ["It has no rows."]), _SHAPES]
    if problems:
        fix = f"computeai data edit {version} FILE"
        raise InputError(f"{version} cannot be used for {stage}", "\n".join(problems), fix)
