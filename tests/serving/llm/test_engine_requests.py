"""What an engine of our own is sent."""

import base64
import json

import pytest

from computeai_hpc.serving.gateway.llm.confinement import confine
from computeai_hpc.serving.gateway.llm.dialects import for_engine
from computeai_hpc.serving.gateway.llm.protocol import Untranslatable
from tests.serving.llm.conftest import HI, SCHEMA, saying

PIXELS = "data:image/png;base64,iVBORw0KGgo="
PLAYLIST = "data:video/mp4;base64," + base64.b64encode(b"#EXTM3U\nprivate.ts\n").decode()
ELSEWHERE = {"properties": {"a": {"$ref": "file:///private.json"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "time")]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "/private.png"}},
        {"type": "image_url", "image_url": "file:///private.png"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,/../../private.png"}},
        {"type": "input_image", "image_url": "/private.png"},
        {"type": "image", "path": "/private.png"},
        {"image_url": "/private.png"},
        {"type": "video_url", "video_url": {"url": "private.mp4"}},
        {"type": "video_url", "video_url": {"url": PLAYLIST}},
        {"type": "audio_url", "audio_url": {"url": "private.wav"}},
        {"type": "input_audio", "input_audio": "private.wav"},
        {"type": "input_audio", "input_audio": {"data": "private"}},
        {"type": "input_audio", "input_audio": {"data": "/home/private", "format": "wav"}},
        {"type": "file", "file": {"file_data": "/private.pdf"}},
    ],
)
def test_a_part_that_names_a_file_is_refused(part):
    for content in ([part], part):
        with pytest.raises(Untranslatable, match="read a file"):
            confine({"messages": [{"role": "tool", "content": content}]})


@pytest.mark.parametrize(
    "fields",
    [
        {"image_data": ["/private.png"]},
        {"chat_template": "{% include 'private' %}"},
        {"chat_template_kwargs": {"chat_template": "private"}},
        {"chat_template_kwargs": {"trust_remote_code": True}},
        {"generation_config": json.dumps({"custom_generate": "/private"})},
        {"kv_transfer_params": {"remote_host": "localhost"}},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": ELSEWHERE}}]},
        {"structured_outputs": {"json": json.dumps(ELSEWHERE)}},
    ],
)
def test_an_engines_own_field_that_could_name_a_file_is_refused(fields):
    with pytest.raises(Untranslatable, match=next(iter(fields))):
        confine({"messages": HI} | fields)


def test_a_path_beside_harmless_fields_is_left_out():
    part = {"type": "text", "text": "Hi", "uuid": "a", "image_url": "/private.png"}
    body = confine({"messages": [{"role": "user", "content": [part], "images": ["/private.png"]}]})
    assert body == {"messages": saying([{"type": "text", "text": "Hi"}])}


def test_bytes_and_settings_get_through():
    sound = base64.b64encode(b"\xff\xfb" + bytes(5000)).decode()
    parts = [
        {"type": "text", "text": "What is in /private.png?"},
        {"type": "image_url", "image_url": {"url": PIXELS, "detail": "low"}},
        {"type": "input_audio", "input_audio": {"data": sound, "format": "mp3"}},
    ]
    body = {
        "messages": saying(parts),
        "min_p": 0.1,
        "stop_token_ids": [2],
        "chat_template_kwargs": {"enable_thinking": False},
        "generation_config": '{"top_k": 5}',
        "guided_json": {"$ref": "#/$defs/place", "$defs": {"place": SCHEMA}},
    }
    assert confine(body) == body


@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"tool_choice": "required"}, {"logprobs": True}, {"n": 2}]
)
def test_what_transformers_would_ignore_is_refused(fields):
    body = {"messages": HI, "tools": TOOLS} | fields
    with pytest.raises(Untranslatable, match=rf"\b{next(iter(fields))}\b"):
        for_engine(body, "transformers")
    assert for_engine(body, "vllm") == body


def test_what_an_engine_would_ignore_is_put_in_its_own_terms():
    named = {"type": "function", "function": {"name": "time"}}
    body = for_engine({"messages": HI, "tools": TOOLS, "tool_choice": named, "reasoning_effort": "none"}, "llama.cpp")
    assert (body["tools"], body["tool_choice"]) == (TOOLS[1:], "required")
    assert body["chat_template_kwargs"] == {"enable_thinking": False}
    assert "tools" not in for_engine({"messages": HI, "tools": TOOLS, "tool_choice": "none"}, "transformers")
