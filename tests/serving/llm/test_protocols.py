"""Each stock client, through a router, to providers of each protocol and to an engine that speaks only chat."""

import json

import anthropic
import openai
import pytest

from tests.serving.llm.conftest import (
    CHAT_TOOL,
    FUNCTION,
    HI,
    MODELS,
    PROTOCOLS,
    SCHEMA,
    TEXT,
    TOOL,
    clients,
    line_for,
    saying,
    sent,
)
from tests.serving.support import call, new_key

pytestmark = pytest.mark.usefixtures("own")


def test_a_messages_request_keeps_its_meaning_in_chat(router, outside):
    failed = {"type": "tool_result", "tool_use_id": "a", "content": "no such city", "is_error": True}
    answer = router.anthropic.messages.create(
        model="openai-a",
        max_tokens=50,
        messages=saying([failed]),
        tools=[TOOL | {"strict": True}],
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        output_config={"effort": "high", "format": {"type": "json_schema", "schema": SCHEMA}},
    )
    assert json.loads(answer.content[0].text) == {"city": "Oslo"}
    body = sent(outside)
    assert body["response_format"]["json_schema"] == {"name": "answer", "schema": SCHEMA, "strict": True}
    assert (body["tools"], body["parallel_tool_calls"], body["reasoning_effort"]) == ([CHAT_TOOL], False, "high")
    assert body["messages"][0]["content"] == "Error: no such city"


def test_a_chat_request_keeps_its_meaning_in_messages(router, outside):
    router.openai.chat.completions.create(
        model="anthropic-a",
        messages=HI,
        tools=[CHAT_TOOL],
        parallel_tool_calls=False,
        reasoning_effort="low",
        response_format={"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}},
    )
    body = sent(outside)
    assert body["output_config"] == {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}
    assert body["tools"] == [TOOL | {"strict": True}]
    assert body["tool_choice"] == {"type": "auto", "disable_parallel_tool_use": True}


@pytest.mark.parametrize(
    ("path", "model", "fields", "named"),
    [
        ("chat/completions", "anthropic-a", {"seed": 0}, "seed"),
        ("chat/completions", "anthropic-a", {"logprobs": True, "frequency_penalty": 1}, "logprobs, frequency_penalty"),
        ("chat/completions", "zhipu-a", {"tools": [CHAT_TOOL], "tool_choice": "required"}, "tool_choice"),
        ("chat/completions", "openai-a", {"messages": saying([{"type": "file", "file": {"file_id": "f"}}])}, "file_id"),
        ("messages", "own", {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ("messages", "own", {"tools": [TOOL | {"defer_loading": True}]}, "defer_loading"),
        ("messages", "own", {"messages": [*HI, {"role": "assistant", "content": "{"}]}, "last message"),
        ("messages", "zhipu-a", {"output_config": {"format": {"schema": SCHEMA}}}, "strict JSON schema"),
        ("messages", "anthropic-a", {"container": "of-another-key"}, "container"),
        ("responses", "openai-a", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", "openai-a", {"conversation": "conv_1"}, "conversation"),
        ("responses", "openai-a", {"store": True}, "store"),
        ("responses", "openai-a", {"input": [{"id": "msg_1"}]}, "item_reference"),
        ("responses", "openai-a", {"tools": [{"type": "file_search"}]}, "file_search"),
        ("responses/input_tokens", "openai-a", {"previous_response_id": "resp_1"}, "previous_response_id"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(router, outside, path, model, fields, named):
    before = len(outside.seen())
    body = {"input": "Hi"} if "responses" in path else {"messages": HI, "max_tokens": 5}
    status, answer, _ = call(router.url, router.openai.api_key, body | fields | {"model": model}, f"/v1/{path}")
    assert status == 400
    assert named in answer["error"]["message"]
    assert len(outside.seen()) == before


@MODELS
def test_what_agents_always_send_is_taken(router, model):
    cached = {"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}
    message = router.anthropic.beta.messages.create(
        model=model,
        max_tokens=50,
        messages=HI,
        system=[cached],
        metadata={"user_id": "bob"},
        thinking={"type": "adaptive"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    labels = {"model": model, "store": False, "user": "bob", "metadata": {"a": "b"}, "prompt_cache_key": "k"}
    completion = router.openai.chat.completions.create(**labels, messages=HI, n=1, presence_penalty=0, logprobs=False)
    response = router.openai.responses.create(
        **labels, input="Hi", include=["reasoning.encrypted_content"], reasoning={"summary": "auto"}, tools=[]
    )
    assert message.content[0].text == completion.choices[0].message.content == response.output_text == TEXT


@pytest.mark.parametrize("reason", ["max_tokens", "model_context_window_exceeded", "pause_turn", "unheard_of"])
def test_an_answer_that_anthropic_cut_is_reported_as_cut(router, reason):
    asked = {"model": "anthropic-a", "messages": saying(f"end with {reason}")}
    assert router.openai.chat.completions.create(**asked).choices[0].finish_reason == "length"
    assert list(router.openai.chat.completions.create(**asked, stream=True))[-1].choices[0].finish_reason == "length"


@pytest.mark.parametrize("reason", ["length", "abort"])
def test_an_answer_that_an_engine_cut_is_reported_as_cut(own, reason):
    asked = {"model": "own", "messages": saying(f"half a call, end with {reason}"), "max_tokens": 5, "tools": [TOOL]}
    with own.anthropic.messages.stream(**asked) as stream:
        for message in (stream.get_final_message(), own.anthropic.messages.create(**asked)):
            assert (message.stop_reason, message.content) == ("max_tokens", [])
    asked = {"model": "own", "input": f"end with {reason}"}
    last = list(own.openai.responses.create(**asked, stream=True))[-1]
    assert last.type == "response.incomplete"
    for response in (last.response, own.openai.responses.create(**asked)):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_tool_is_never_called_without_its_arguments(own):
    asked = {"model": "own", "messages": saying("half a call"), "max_tokens": 5, "tools": [TOOL]}
    with pytest.raises(anthropic.InternalServerError, match="not a JSON object"):
        own.anthropic.messages.create(**asked)
    with pytest.raises(anthropic.APIStatusError, match="not a JSON object"):
        list(own.anthropic.messages.create(**asked, stream=True))


def test_prose_is_no_answer_where_a_call_is_required(own):
    with pytest.raises(openai.InternalServerError, match="called no tool"):
        own.openai.responses.create(model="own", input="no call", tools=[FUNCTION], tool_choice="required")
    assert own.openai.responses.create(model="own", input="Hi", tools=[FUNCTION], tool_choice="required").output


def test_calls_whose_pieces_come_in_turns_stay_apart(router):
    asked = {"model": "own", "messages": saying("two calls"), "max_tokens": 5, "tools": [TOOL]}
    with router.anthropic.messages.stream(**asked) as stream:
        assert [use.input for use in stream.get_final_message().content] == [{"city": "Oslo"}, {"city": "Oslo"}]
    only_one = {"type": "auto", "disable_parallel_tool_use": True}
    assert [use.id for use in router.anthropic.messages.create(**asked, tool_choice=only_one).content] == ["call_1"]


def test_thinking_goes_back_only_where_it_came_from(router, outside):
    asked = {"max_tokens": 3000, "thinking": {"type": "enabled", "budget_tokens": 2000}}
    theirs = router.anthropic.messages.create(**asked, model="anthropic-a", messages=saying("think"))
    assert (theirs.content[0].thinking, theirs.content[0].signature) == ("Hmm", "signed")
    with router.anthropic.messages.stream(**asked, model="openai-a", messages=saying("think")) as stream:
        ours = stream.get_final_message()
    assert (ours.content[0].thinking, sent(outside)["reasoning_effort"]) == ("Hmm", "low")
    asked["messages"] = [*HI, {"role": "assistant", "content": ours.content}, *HI]
    router.anthropic.messages.create(**asked, model="openai-a")
    assert sent(outside)["messages"][1]["reasoning_content"] == "Hmm"
    router.anthropic.messages.create(**asked, model="anthropic-a")
    assert [block["type"] for block in sent(outside)["messages"][1]["content"]] == ["text"]


def counts(client, model):
    by_messages = client.anthropic.messages.count_tokens(model=model, messages=HI, system="Be brief", tools=[TOOL])
    by_responses = client.openai.responses.input_tokens.count(model=model, input="Hi", tools=[FUNCTION])
    return by_messages.input_tokens, by_responses.input_tokens


@PROTOCOLS
def test_a_providers_counter_is_free_and_an_answer_stands_in_for_one(router, outside, protocol):
    assert counts(router, f"{protocol}-counted") == (42, 42)
    assert "weather" in json.dumps(sent(outside)["tools"])
    assert counts(router, f"{protocol}-uncounted") == (11, 11)
    assert 1 in (sent(outside).get("max_tokens"), sent(outside).get("max_completion_tokens"))
    assert line_for(router.user, f"{protocol}-uncounted", 2)["tokens_in"] == 22
    assert line_for(router.user, f"{protocol}-counted", 2)["owed"] == 0


def test_an_engine_counts_through_a_router_and_through_connect(router, own):
    assert counts(router, "own") == counts(own, "own") == (11, 11)


def test_responses_and_counts_use_up_a_key(router):
    limited = clients(router.url, new_key(router.user, "--tokens", "20", name="router"))
    limited.openai.responses.create(model="own", input="Hi")
    limited.anthropic.messages.count_tokens(model="own", messages=HI)
    with pytest.raises(openai.RateLimitError, match="has used its tokens"):
        limited.openai.responses.input_tokens.count(model="own", input="Hi")


@pytest.mark.filterwarnings("ignore:deprecated")  # That is the client's word on /v1/completions.
def test_an_engine_is_given_no_path_or_url_by_any_protocol(router, own, outside):
    url = f"{outside.url}/cat.png"
    image = {"type": "image", "source": {"type": "url", "url": url}}
    in_result = saying([{"type": "tool_result", "tool_use_id": "a", "content": [image]}])
    output = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": url}]}
    in_chat = saying([{"type": "image_url", "image_url": {"url": url}}])
    for client in (own, router):
        for ask, fields in (
            (client.openai.chat.completions.create, {"messages": in_chat}),
            (client.openai.responses.create, {"input": [output]}),
            (client.openai.responses.input_tokens.count, {"input": [output]}),
            (client.openai.embeddings.create, {"input": [{"image": url}]}),
            (client.openai.completions.create, {"prompt": "Hi", "extra_body": {"lora_path": "adapter"}}),
            (client.anthropic.messages.create, {"messages": in_result, "max_tokens": 5}),
            (client.anthropic.messages.count_tokens, {"messages": in_result}),
        ):
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="fetch a URL"):
                ask(model="own", **fields)
    router.route("own-first", "own", "openai/sighted=0")
    router.openai.chat.completions.create(model="own-first", messages=in_chat)
    assert sent(outside)["messages"] == in_chat


def test_an_engine_without_embeddings_says_so(router, own):
    for client in (own, router):
        with pytest.raises(openai.BadRequestError, match="scripted, does not answer /v1/embeddings"):
            client.openai.embeddings.create(model="own", input="Hi")


def test_a_whole_call_may_have_no_arguments(router):
    with router.openai.chat.completions.stream(
        model="anthropic-a", messages=saying("bare call"), tools=[CHAT_TOOL]
    ) as stream:
        assert stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments == "{}"


def test_an_engine_gets_a_late_system_message_as_the_users(router, outside):
    late = [{"role": "system", "content": "Be brief"}, {"role": "assistant", "content": "Yes"}, *saying("echo")]
    by_messages = router.anthropic.messages.create(model="own", max_tokens=5, system="A", messages=HI + late)
    by_responses = router.openai.responses.create(model="own", instructions="A", input=HI + late)
    for text in (by_messages.content[0].text, by_responses.output_text):
        assert [message["content"] for message in json.loads(text)["messages"]] == [
            "A",
            "Hi there\nBe brief",
            "Yes",
            "echo",
        ]
    router.anthropic.messages.create(model="openai-a", max_tokens=5, messages=HI + late)
    assert sent(outside)["messages"] == HI + late


def test_a_system_messages_settings_and_a_tools_examples_are_kept(router, outside):
    passing = {"role": "system", "content": "Only now", "clear_at": "next_user_message"}
    harder = {"role": "system", "content": [], "output_config": {"effort": "high"}}
    messages = [*HI, passing, {"role": "assistant", "content": "Yes"}, *HI, harder, passing]
    tools = [TOOL | {"input_examples": [{"city": "Bergen"}]}]
    router.anthropic.beta.messages.create(model="openai-a", max_tokens=5, messages=messages, tools=tools)
    body = sent(outside)
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "user", "system"]
    assert body["reasoning_effort"] == "high"
    assert "Bergen" in body["tools"][0]["function"]["description"]


def test_adaptive_thinking_needs_no_model_that_can_think(router):
    router.route("unthinking", "openai/plain")
    asked = {"model": "unthinking", "max_tokens": 5, "messages": HI}
    assert router.anthropic.messages.create(**asked, thinking={"type": "adaptive"}).content[0].text == TEXT
    with pytest.raises(anthropic.BadRequestError, match="reasoning_effort"):
        router.anthropic.messages.create(**asked, thinking={"type": "enabled", "budget_tokens": 2000})
