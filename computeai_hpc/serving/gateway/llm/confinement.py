"""What callers may send to an engine of our own, which runs as the user, with the user's files and network.

Engines open whatever path or URL they are given, and each has fields of its own. So only text that is known to be
harmless gets through. Numbers and booleans can name nothing.
"""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any

from computeai_hpc.serving.gateway.llm.protocol import OPENAI_LABELS, Json, Untranslatable, pick_fields

_PLAIN_TEXT = OPENAI_LABELS | {
    *("model", "stop", "suffix", "modalities", "prediction", "reasoning_effort", "reasoning_format", "verbosity"),
    *("tool_choice", "function_call", "logit_bias", "bad_words", "samplers", "dry_sequence_breakers", "stop_regex"),
    *("encoding_format", "cache_salt", "request_id", "documents", "thinking", "reasoning", "cache_control"),
    *("grammar", "regex", "ebnf", "guided_regex", "guided_choice", "guided_grammar", "guided_whitespace_pattern"),
}
_SCHEMAS = ("tools", "functions", "response_format", "json_schema", "guided_json", "structured_outputs")
_PROMPTS = ("prompt", "input")
_TEMPLATE_TEXT = ("reasoning_effort", "thinking_mode", "model_identity", "custom_instructions", "date_string")
_MESSAGE_FIELDS = (
    *("role", "name", "tool_calls", "tool_call_id", "function_call"),
    *("reasoning", "reasoning_content", "refusal", "prefix"),
)
_BASE64 = r"[A-Za-z0-9+/=\r\n]+"
_DATA_URL = re.compile(rf"data:\w+/\w[\w.+-]*(?:;[\w-]+=[\w.-]+)*;base64,({_BASE64})")
_LONGEST_PATH = 4096
# A decoder of audio or video follows the paths and URLs in such a list.
_PLAYLIST = re.compile(rb"#EXTM3U|ffconcat version|<MPD|\Av=0\s")


def _make_refusal(what: str) -> Untranslatable:
    return Untranslatable(f"{what} is refused, since it could make the engine read a file or fetch a URL")


def _walk(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every plain value, with the name of the field that holds it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _walk(inner, key)
    elif isinstance(value, list):
        for inner in value:
            yield from _walk(inner, name)
    else:
        yield name, value


def _check_settings(field: str, settings: Any, may_be_text: tuple[str, ...] = ()) -> None:
    for name, value in _walk(settings, field):
        if name == "trust_remote_code" or (isinstance(value, str) and name not in may_be_text):
            raise _make_refusal(field if name == field else f"{name} in {field}")


def _check_schemas(field: str, schemas: Any) -> None:
    for name, value in _walk(schemas, field):
        if not isinstance(value, str):
            continue
        if name in ("$ref", "$dynamicRef", "$recursiveRef") and not value.startswith("#"):
            raise _make_refusal(f"a {name} to another document in {field}")
        # Engines also take a schema as JSON in a string.
        if name in (field, "json", "schema", "structural_tag") and value.lstrip().startswith("{"):
            _check_schemas(field, json.loads(value))


def _check_prompt(field: str, prompt: Any) -> None:
    """Refuse a prompt that is not text or tokens. Some engines take an object there, with the paths of images."""
    if isinstance(prompt, dict):
        raise _make_refusal(f"an object in {field}")
    if isinstance(prompt, list):
        for inner in prompt:
            _check_prompt(field, inner)


def _check_media(kind: str, data: str) -> None:
    """Refuse base64 data that begins as a playlist does."""
    start = re.sub(r"[\r\n=]", "", data[:_LONGEST_PATH])
    if _PLAYLIST.search(base64.b64decode(start[: len(start) // 4 * 4])):
        raise _make_refusal(f"a playlist in {kind}")


def _check_data_url(kind: str, url: Any) -> str:
    found = _DATA_URL.fullmatch(url) if isinstance(url, str) else None
    if found is None:
        raise Untranslatable(f"{_make_refusal(f'this {kind}')}. Send its bytes, as data:TYPE/SUBTYPE;base64,...")
    _check_media(kind, found[1])
    return found[0]


def _confine_audio(audio: Any) -> Json:
    """Return audio that cannot be taken for a path.

    A path such as /etc/passwd is valid base64. An MP3 may begin with a slash too, but it is longer than any path.
    """
    match audio:
        case {"data": str(data), "format": str(kind)} if kind.isalnum() and re.fullmatch(_BASE64, data):
            if not data.startswith("/") or len(data) > _LONGEST_PATH:
                _check_media("input_audio", data)
                return {"data": data, "format": kind}
    raise Untranslatable(f"{_make_refusal('this input_audio')}. Send its bytes in base64 as data, with their format")


def _confine_part(part: Any) -> Json:
    """Return a part made anew from its known fields, since some engines go by a part's other fields."""
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "refusal" | "thinking" as kind} if isinstance(part.get(kind), str):
            return pick_fields(part, "type", kind)
        case {"type": "image_url" | "video_url" | "audio_url" as kind}:
            given = part[kind] if isinstance(part[kind], dict) else {"url": part[kind]}
            return {"type": kind, kind: pick_fields(given, "detail") | {"url": _check_data_url(kind, given["url"])}}
        case {"type": "input_audio"}:
            return {"type": "input_audio", "input_audio": _confine_audio(part["input_audio"])}
        case {"type": "file"}:
            return {"type": "file", "file": {"file_data": _check_data_url("file", part["file"].get("file_data"))}}
    raise _make_refusal(f'a part of type "{part.get("type")}"')


def _confine_message(message: Json) -> Json:
    content = message.get("content")
    if isinstance(content, dict):
        content = [content]
    if isinstance(content, list):
        content = [_confine_part(part) for part in content]
    return pick_fields(message, *_MESSAGE_FIELDS) | {"content": content}


def _check_field(field: str, value: Any) -> None:
    if field in _SCHEMAS:
        _check_schemas(field, value)
    elif field in _PROMPTS:
        _check_prompt(field, value)
    elif field == "chat_template_kwargs":
        _check_settings(field, value, _TEMPLATE_TEXT)
    elif field == "generation_config" and isinstance(value, str):  # transformers takes it as JSON in a string.
        _check_settings(field, json.loads(value))
    elif field != "messages" and field not in _PLAIN_TEXT:
        _check_settings(field, value)


def confine(body: Json) -> Json:
    """Return the request as an engine may have it, or raise Untranslatable."""
    for field, value in body.items():
        _check_field(field, value)
    if "messages" in body:
        return body | {"messages": [_confine_message(message) for message in body["messages"]]}
    return body
