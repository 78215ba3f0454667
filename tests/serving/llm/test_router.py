"""The stock clients, through a router, to providers of each protocol and to a deployment."""

import json
import os
import re
import signal
import socket
import subprocess
from collections import Counter
from pathlib import Path

import anthropic
import openai
import pytest

from computeai_hpc.serving.gateway.llm import anthropic as translation
from tests.scripts.provider import SECRET
from tests.serving.llm.conftest import (
    ENGINE,
    HI,
    PROTOCOLS,
    SCHEMA,
    TEXT,
    clients,
    free_port,
    line_for,
    serve_scripted,
    tokens,
)
from tests.serving.support import call, connected, new_key, show
from tests.support import until
from tests.tui.driver import opened, run_async


def streamed(client, model, messages=HI):
    chunks = client.chat.completions.create(model=model, messages=messages, stream=True)
    return (chunk.choices[0].delta.content or "" for chunk in chunks)


@PROTOCOLS
def test_openais_client(router, protocol):
    model, asked = f"{protocol}-a", [{"role": "system", "content": "Be brief"}, *HI]
    answer = router.openai.chat.completions.create(model=model, messages=asked, temperature=1.5)
    assert (answer.choices[0].message.content, answer.model, answer.usage.total_tokens) == (TEXT, model, 14)
    assert "".join(streamed(router.openai, model)) == TEXT
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    with router.openai.chat.completions.stream(
        model=model, messages=HI, tools=tools, stream_options={"include_usage": True}
    ) as stream:
        final = stream.get_final_completion()
    (called,) = final.choices[0].message.tool_calls
    assert (json.loads(called.function.arguments), final.usage.prompt_tokens) == ({"city": "Oslo"}, 11)
    back = [*HI, final.choices[0].message, {"role": "tool", "tool_call_id": called.id, "content": "rain"}]
    assert (
        router.openai.chat.completions.create(model=model, messages=back, tools=tools).choices[0].message.content
        == TEXT
    )
    line = line_for(router.user, model, 4)
    assert (line["tokens_in"], line["tokens_out"], line["estimated"]) == (44, 12, 0)
    each = 0.0134 if protocol == "anthropic" else 0.017  # It reads 4 of the 11 tokens from its cache.
    assert line["owed"] == line["cost"] == pytest.approx(4 * each)


@PROTOCOLS
def test_anthropics_client(router, protocol):
    asked = {"model": f"{protocol}-b", "max_tokens": 50, "system": "Be brief"}
    answer = router.anthropic.messages.create(**asked, messages=HI)
    assert (answer.content[0].text, answer.stop_reason, answer.usage.output_tokens) == (TEXT, "end_turn", 3)
    with router.anthropic.messages.stream(**asked, messages=HI) as stream:
        assert "".join(stream.text_stream) == TEXT
    asked["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
    with router.anthropic.messages.stream(**asked, messages=HI) as stream:
        final = stream.get_final_message()
    assert (final.content[0].input, final.stop_reason, final.model) == ({"city": "Oslo"}, "tool_use", asked["model"])
    use = {"type": "tool_use", "id": final.content[0].id, "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": use["id"], "content": "rain"}
    back = [*HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert router.anthropic.messages.create(**asked, messages=back).content[0].text == TEXT
    line = line_for(router.user, asked["model"], 4)
    assert (line["tokens_in"], line["tokens_out"]) == (44, 12)


@pytest.mark.parametrize(
    "first",
    ["openai/429", "anthropic/500", "openai/401", "openai/silent", "openai/stillborn", "anthropic/stillborn", "gone/x"],
)
def test_a_failing_upstream_is_replaced(router, first):
    router.user("providers", "add", "gone", "--url", f"http://127.0.0.1:{free_port()}", "--price-requests", 1)
    router.route(model := f"after-{first}", first, "zhipu/spare=0", more=["--timeout", "1s"])
    assert "".join(streamed(router.openai, model)) == TEXT
    assert f"{first.partition('/')[0]} failed" in router.user.log(name="serve-router")


@pytest.mark.parametrize("protocol", ["openai", "anthropic"])
def test_a_stream_that_has_begun_is_never_replaced(router, outside, protocol):
    router.route(model := f"cut-{protocol}", f"{protocol}/broken", "zhipu/never=0")
    heard = []
    with pytest.raises(openai.APIError, match="broke off"):
        heard.extend(streamed(router.openai, model))
    assert "".join(heard) == "Hello wide"
    assert "never" not in [one.get("body", {}).get("model") for one in outside.seen()]
    # The ledger may first show the request as it was before any output.
    until(lambda: tokens(router.user).get(model, {}).get("tokens_out"))
    line = tokens(router.user)[model]
    assert (line["unfinished"], line["estimated"], line["tokens_out"]) == (1, 1, 2)


def test_no_secret_and_no_text_is_shown_or_stored(router):
    user = router.user
    for status, error in (
        (400, openai.BadRequestError),
        (401, openai.InternalServerError),
        (429, openai.RateLimitError),
    ):
        router.route(f"only-{status}", f"openai/{status}")
        with pytest.raises(error) as caught:
            router.openai.chat.completions.create(model=f"only-{status}", messages=HI)
        assert SECRET[:8] not in caught.value.response.text
    assert caught.value.response.headers["retry-after"] == "7"
    until(lambda: "only-429" in tokens(user))
    assert SECRET not in user("providers").stdout + user("providers", "--json").stdout
    holders = subprocess.run(["grep", "-rlE", f"{SECRET}|Hi there", user.home.parent], capture_output=True, text=True)
    assert {(Path(p).parent.name, os.stat(p).st_mode & 0o77) for p in holders.stdout.split()} == {("providers", 0)}


def test_weights_patterns_and_paths(router, outside):
    router.route("mix", "openai/heavy=3", "openai/light")
    router.route("mi*", "openai/other")
    router.route("miss", "openai/for-text", more=["--path", "/v1/completions"])
    for _ in range(120):
        router.openai.chat.completions.create(model="mix", messages=HI)
    router.openai.chat.completions.create(model="miss", messages=HI)
    call(router.url, router.openai.api_key, {"model": "miss", "prompt": "Hi"}, "/v1/completions")
    counts = Counter(one.get("body", {}).get("model") for one in outside.seen())
    assert 65 < counts["heavy"] == 120 - counts["light"] < 112
    assert (counts["other"], counts["for-text"]) == (1, 1)
    with pytest.raises(anthropic.NotFoundError, match="mix"):
        router.anthropic.messages.create(model="unheard-of", max_tokens=1, messages=HI)


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b'{"model": 3}', b'{"model": "anthropic-x"}', b'{"model": "anthropic-x", "messages": [3]}']
)
def test_a_malformed_request_is_the_callers_fault(router, body):
    key = router.openai.api_key
    assert call(router.url, key, body, "/v1/chat/completions")[0] == 400
    assert call(router.url, None, body, "/v1/chat/completions")[0] == 401


def test_a_new_price_leaves_the_past_and_a_key_has_limits(router):
    user = router.user
    user("providers", "price", "openai", "dear", "--price-in", 10_000)
    router.route("priced", "openai/dear", more=["--price-in", 0, "--price-out", 1_000_000])
    by_tokens = clients(router.url, new_key(user, "--holder", "bob", "--tokens", "20", name="router")).openai
    by_spend = clients(
        router.url, new_key(user, "--holder", "eve", "--project", "Birds", "--spend", "3/month", name="router")
    ).openai
    until(lambda: call(router.url, by_spend.api_key, route="/health", method="GET")[0] == 200)
    for client, allowed in ((by_tokens, 2), (by_spend, 1)):
        for _ in range(allowed):
            client.chat.completions.create(model="priced", messages=HI)
        with pytest.raises(openai.RateLimitError, match="has used its"):
            client.chat.completions.create(model="priced", messages=HI)
    user("routes", "add", "priced", "--to", "openai/dear", "--price-out", 1)
    user("providers", "price", "openai", "dear", "--price-in", 1)
    until(lambda: tokens(user).get("priced", {}).get("owed") == 9)
    assert tokens(user, "user")["bob"]["owed"] == 6
    assert list(tokens(user, "key", "--project", "birds")) == ["router/key-2"]
    (line,) = (one for one in user.json("usage", "--providers") if one["provider"] == "openai/dear")
    assert line["cost"] == pytest.approx(0.348)
    assert "9.00 EUR" in user("usage", "--tokens").stdout


def test_an_abandoned_stream_is_stopped_and_counted(router, outside):
    stream = router.openai.chat.completions.create(
        model="openai-left", messages=[{"role": "user", "content": "endless"}], stream=True
    )
    next(chunk for chunk in stream if chunk.choices[0].delta.content == " wide")
    stream.close()
    until(lambda: {"path": "hung up"} in outside.seen())
    until(lambda: tokens(router.user).get("openai-left", {}).get("tokens_out") == 2)


def test_a_killed_router_keeps_its_records_and_its_limits(user, outside):
    user("providers", "add", "far", "--url", f"{outside.url}/v1", typed=SECRET)
    user("routes", "add", "*", "--to", "far")

    def started():
        process = user.start("computeai", "routes", "serve", "--foreground")
        return process, next(line for line in process.stdout if "is ready at" in line).split()[-1]

    process, url = started()
    with process:
        key = new_key(user, "--tokens", "30", name="router")
        until(lambda: call(url, key, route="/health", method="GET")[0] == 200)
        assert show(user, "router")["state"] == "READY"
        client = clients(url, key).openai
        for _ in range(2):
            client.chat.completions.create(model="a", messages=HI)
        stream = streamed(client, "b", [{"role": "user", "content": "endless"}])
        next(word for word in stream if word == " wide")
        until(lambda: show(user, "router")["requests"] == 3 and tokens(user).get("b", {}).get("tokens_out") == 2)
        process.kill()
    process, url = started()
    with process:
        try:
            client = clients(url, key).openai
            client.chat.completions.create(model="a", messages=HI)
            with pytest.raises(openai.RateLimitError):
                client.chat.completions.create(model="a", messages=HI)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert {model: (line["requests"], line["unfinished"]) for model, line in tokens(user).items()} == {
        "a": (3, 0),
        "b": (1, 1),
    }


def test_an_engine_answers_only_through_its_gateway(user):
    user.configure(ENGINE)
    now, key = serve_scripted(user, "--price-out", 1000), new_key(user, name="own")
    port = re.search(r"listening on (\d+)", user.log(name="serve-own"))[1]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(port)))
    with connected(user, name="own") as url:
        until(lambda: call(now["url"], key, route="/health", method="GET")[0] == 200)
        assert "".join(streamed(clients(url, key).openai, "own")) == TEXT
        assert (
            clients(url, key).anthropic.messages.create(model="own", max_tokens=5, messages=HI).content[0].text == TEXT
        )
        assert call(url, key, route="/seen", method="GET")[0] == 404
    user("routes", "add", "nice", "--to", "own")
    assert "no router is running" in user("chat", "nice", "Hi", status=2).stderr
    user("routes", "serve", "--wait")
    said = user("chat", "own", "--with", "nice", "--system", "Be brief", typed="Hi\n")
    assert said.stdout == f"own:\n{TEXT}\nnice:\n{TEXT}\n"
    assert said.stderr.count("11 tokens in, 3 out") == said.stderr.count("cost 0.0030") == 2
    until(lambda: {model: line["requests"] for model, line in tokens(user).items()} == {"own": 3, "nice": 1})
    user("deployments", "update", "own", "--price-out", 2000, "--wait")
    assert user.json("chat", "own", "Hi")[0]["cost"] == pytest.approx(0.006)


@run_async
async def test_the_playground_shows_two_models_side_by_side(router):
    async with opened(router.user, size=(120, 30)) as window:
        await window.press("T")
        await window.sees("Say something")
        await window.press("ctrl+o")
        await window.sees("Beside it")
        await window.press(*"openai-t", "tab", *"anthropic-t", "tab", "tab", *"0.5", "enter")
        await window.sees("openai-t", "anthropic-t")
        await window.sees_no("Beside it")
        await window.press(*"[b]Hi", "enter")
        await window.until(lambda: window.text.count("11 tokens in, 3 out") == 2)
        assert any(line.count(TEXT) == 2 for line in window.text.splitlines())
        assert "> [b]Hi" in window.text


def test_an_error_that_quotes_a_large_request(router):
    router.route("quoting", "openai/422")
    with pytest.raises(openai.UnprocessableEntityError, match="secret"):
        router.openai.chat.completions.create(
            model="quoting", messages=[{"role": "user", "content": "x" * 900_000}], timeout=60
        )


def test_what_only_one_protocol_has_reaches_it(router, outside):
    router.route("mixed", "anthropic/a", "openai/b=0")
    answer = router.openai.chat.completions.create(model="mixed", messages=HI, response_format={"type": "json_object"})
    assert answer.choices[0].message.content == TEXT
    router.anthropic.beta.messages.create(model="anthropic-c", messages=HI, max_tokens=9, betas=["new-thing"])
    assert outside.seen()[-1]["betas"] == "new-thing"


def test_tool_calls_that_are_cut_off_or_have_no_arguments():
    call = {"id": "c", "function": {"name": "f", "arguments": '{"a":'}}
    answer = {"model": "m", "usage": {}, "choices": [{"message": {"tool_calls": [call]}, "finish_reason": "length"}]}
    assert translation.answer_from_openai(answer)["stop_reason"] == "max_tokens"
    reader, use = translation.EventsToChunks(), {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    reader.feed({"type": "content_block_start", "index": 0, "content_block": use})
    reader.feed({"type": "content_block_stop", "index": 0})
    chunk, _ = reader.feed({"type": "message_delta", "delta": {"stop_reason": "tool_use"}})
    assert chunk["choices"][0]["delta"]["tool_calls"][0]["function"]["arguments"] == "{}"


def test_an_image_in_a_tools_result_is_kept_and_anthropics_own_tools_are_refused():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Seen"}, image]}
    body = {"model": "a", "messages": [{"role": "user", "content": [result]}]}
    tool, follows = translation.request_to_openai(body)["messages"]
    assert (tool["content"], follows["content"][0]["image_url"]["url"]) == ("Seen", "data:image/png;base64,AAAA")
    with pytest.raises(translation.Untranslatable):
        translation.request_to_openai(body | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]})


def test_a_change_touches_only_what_it_names(user):
    user("providers", "add", "zhipu", "--price-in", 3, "--price-out", 15)
    assert user.json("providers", "add", "zhipu", "--price-out", 20)["costs"]["*"] == {
        "input": 3,
        "output": 20,
        "requests": 0,
    }
    user("routes", "add", "helper", "--to", "zhipu")
    user("routes", "add", "helper", "--to", "zhipu", "--path", "/v1/embeddings")
    assert user.json("routes", "rm", "helper")["path"] == "*"


def test_chat_reads_what_windows_pipes(router, outside):
    text = "Grüße, 你\u3000好"
    with router.user.write("question.txt", text.encode("utf-16")).open("rb") as piped:
        router.user("chat", "openai-piped", stdin=piped, typed=None)
    assert outside.seen()[-1]["body"]["messages"][-1]["content"] == text
