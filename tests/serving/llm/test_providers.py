"""What single providers refuse or get wrong, and how their callers are served anyway."""

import asyncio
import json

import openai
import pytest

from computeai_hpc.client import Client
from computeai_hpc.serving.gateway.balancer import Balancer
from computeai_hpc.serving.gateway.llm import judge
from tests.serving.llm.conftest import HI, SCHEMA, TEXT, TOOL, saying, sent


def test_zhipu_is_told_a_schema_that_is_not_strict(router, outside):
    wanted = {"type": "json_schema", "name": "place", "schema": SCHEMA}
    router.openai.responses.create(model="zhipu-a", input="Hi", text={"format": wanted})
    assert sent(outside)["response_format"] == {"type": "json_object"}
    assert json.dumps(SCHEMA) in sent(outside)["messages"][0]["content"]


def test_anthropic_is_never_sent_both_temperature_and_top_p(router, outside):
    router.openai.chat.completions.create(model="anthropic-a", messages=HI, temperature=0.5, top_p=0.9)
    assert sent(outside)["temperature"] == 0.5
    router.openai.chat.completions.create(model="anthropic-a", messages=HI, temperature=1, top_p=0.9)
    assert sent(outside)["top_p"] == 0.9


def test_each_model_gets_the_fields_that_it_knows(router, outside):
    asked = {"max_tokens": 7, "messages": HI, "thinking": {"type": "disabled"}}
    router.anthropic.messages.create(**asked, model="openai-a")
    assert (sent(outside)["max_completion_tokens"], "max_tokens" in sent(outside)) == (7, False)
    router.user("providers", "add", "copy", "--url", f"{outside.url}/v1", typed=outside.secret)
    router.route("*", "copy")
    router.anthropic.messages.create(**asked, model="reasoner")
    assert (sent(outside)["max_completion_tokens"], sent(outside)["reasoning_effort"]) == (7, "none")
    router.anthropic.messages.create(**asked, model="plain")
    assert (sent(outside)["max_tokens"], "reasoning_effort" in sent(outside)) == (7, False)
    assert router.anthropic.messages.create(**asked, model="unverified").content[0].text == TEXT


def test_a_provider_without_credit_is_replaced(router):
    router.route("funded", "anthropic/penniless", "zhipu/spare=0")
    assert router.openai.chat.completions.create(model="funded", messages=HI).choices[0].message.content == TEXT


def test_a_judge_that_thinks_and_takes_no_temperature(router):
    router.route("judge", "openai/thinker")
    client = Client(router.user.environ)

    async def verdict():
        balancer = Balancer(lambda: client.deployments.directory("router"), client.locate)
        return await judge.verdict_on(balancer, {"model": "judge", "messages": saying('{"reference": "0"}')})

    assert asyncio.run(verdict()) == (5, "Good.\n**Score:** 5")
    assert judge.score_in("<think>\nScore: 2\n</think>\nScore: 4") == 4


@pytest.mark.parametrize("target", ["openai/whole", "anthropic/whole", "openai/mislabelled", "openai/dated"])
def test_a_provider_that_streams_badly_serves_every_caller(router, target):
    router.route(model := f"via-{target}", target)
    assert router.openai.chat.completions.create(model=model, messages=HI).usage.total_tokens == 14
    with router.openai.chat.completions.stream(model=model, messages=HI) as stream:
        assert stream.get_final_completion().choices[0].message.content == TEXT
    with router.anthropic.messages.stream(model=model, messages=HI, max_tokens=5, tools=[TOOL]) as stream:
        assert stream.get_final_message().content[0].input == {"city": "Oslo"}
    with router.openai.responses.stream(model=model, input="Hi") as stream:
        assert stream.get_final_response().output_text == TEXT


def test_a_provider_need_not_say_that_it_refuses_the_stream(router):
    router.route("terse", "openai/terse")
    assert router.openai.responses.create(model="terse", input="Hi").output_text == TEXT


def test_a_provider_that_counts_no_stream_is_asked_for_whole_answers(router, outside):
    router.user("providers", "add", "old", "--url", f"{outside.url}/v1", typed=outside.secret)
    router.route("reticent", "old")
    router.openai.responses.create(model="reticent", input="Hi")
    assert router.openai.responses.create(model="reticent", input="Hi").usage.total_tokens == 14


def test_a_request_that_is_refused_inside_a_stream_goes_no_further(router):
    router.route("cramped", "openai/cramped", "zhipu/spare=0")
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="too long"):
            router.openai.chat.completions.create(model="cramped", messages=HI, stream=stream)


def test_a_provider_may_refuse_its_own_reasoning_back(router):
    router.route("forgetful", "openai/forgetful")
    first = router.openai.responses.create(model="forgetful", input="think")
    assert router.openai.responses.create(model="forgetful", input=[*HI, *first.output, *HI]).output_text == TEXT


def test_anthropic_is_sent_no_empty_text_and_no_empty_turn(router, outside):
    empty = [{"role": "assistant", "content": content} for content in ("", [{"type": "text", "text": ""}])]
    router.openai.chat.completions.create(model="anthropic-a", messages=[*HI, *empty, *HI])
    assert sent(outside)["messages"] == saying([{"type": "text", "text": "Hi there"}] * 2)
