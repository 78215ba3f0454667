"""OpenAI's Responses, made from each upstream's chat."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.serving.llm.conftest import FUNCTION, HI, MODELS, TEXT, Place, saying, sent

pytestmark = pytest.mark.usefixtures("own")
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@MODELS
def test_responses(router, model):
    create = router.openai.responses.create
    response = Response.model_validate(create(model=model, input="think", instructions="Be brief").to_dict())
    assert (response.output_text, response.status, response.usage.total_tokens) == (TEXT, "completed", 14)
    assert response.output[0].content[0].text == "Hmm"
    events = [EVENT.validate_python(event.to_dict()) for event in create(model=model, input="think", stream=True)]
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == TEXT
    assert [event.sequence_number for event in events] == list(range(len(events)))
    with router.openai.responses.stream(model=model, input="Hi", tools=[FUNCTION]) as stream:
        (called,) = stream.get_final_response().output
    assert (called.name, json.loads(called.arguments)) == ("weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": called.call_id, "output": "rain"}
    assert create(model=model, input=[*HI, called, result], tools=[FUNCTION]).output_text == TEXT


@pytest.mark.parametrize("model", ["openai-a", "anthropic-a", "own"])
def test_responses_with_structured_output(router, model):
    asked = {"model": model, "input": "Hi", "text_format": Place}
    assert router.openai.responses.parse(**asked).output_parsed == Place(city="Oslo")
    with router.openai.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Oslo")


def test_the_items_of_one_turn_become_one_message(own):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    calls = [{"type": "function_call", "call_id": name, "name": "weather", "arguments": "{}"} for name in "ab"]
    results = [{"type": "function_call_output", "call_id": name, "output": [image]} for name in "ab"]
    items = [{"role": "developer", "content": "B"}, {"role": "assistant", "content": "C"}, *calls, *results]
    response = own.openai.responses.create(
        model="own", instructions="A", input=[*items, *saying("echo")], max_output_tokens=9, reasoning={"effort": "low"}
    )
    body = json.loads(response.output_text)
    system, assistant, *others = body["messages"]
    assert (system["content"], assistant["content"], len(assistant["tool_calls"])) == ("A\nB", "C", 2)
    assert [message["role"] for message in others] == ["tool", "tool", "user", "user"]
    assert (len(others[2]["content"]), body["max_tokens"], body["reasoning_effort"]) == (2, 9, "low")


def test_a_response_that_breaks_off_is_an_error_and_none_can_be_fetched(router):
    router.route("breaking", "openai/broken")
    with pytest.raises(openai.APIError, match="broke off"):
        list(router.openai.responses.create(model="breaking", input="Hi", stream=True))
    with pytest.raises(openai.NotFoundError, match="not stored"):
        router.openai.responses.retrieve(router.openai.responses.create(model="openai-a", input="Hi").id)


@pytest.mark.parametrize(
    ("model", "text"), [("own", "half a call, end with length"), ("anthropic-a", "bare call, end with max_tokens")]
)
def test_a_response_holds_no_call_that_was_cut_off(router, model, text):
    asked = {"model": model, "input": text, "tools": [FUNCTION]}
    *_, last = router.openai.responses.create(**asked, stream=True)
    for response in (last.response, router.openai.responses.create(**asked)):
        assert (response.status, response.output) == ("incomplete", [])


@pytest.mark.parametrize("namespace", ["maps", "m" * 64])
def test_a_tool_in_a_namespace_is_called_by_both_its_names(router, outside, namespace):
    tools = [{"type": "namespace", "name": namespace, "description": "Places", "tools": [FUNCTION]}, FUNCTION]
    with router.openai.responses.stream(model="openai-a", input="first tool", tools=tools) as stream:
        (called,) = stream.get_final_response().output
    assert (called.namespace, called.name) == (namespace, "weather")
    result = {"type": "function_call_output", "call_id": called.call_id, "output": "rain"}
    router.openai.responses.create(model="openai-a", input=[*HI, called, result], tools=tools)
    body = sent(outside)
    name = body["messages"][1]["tool_calls"][0]["function"]["name"]
    assert [tool["function"]["name"] for tool in body["tools"]] == [name, "weather"]
    assert len(name) <= 64


def test_a_custom_tool_takes_text(router, outside):
    tools = [{"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "O.+"}}]
    events = router.openai.responses.create(model="openai-a", input="first tool", tools=tools, stream=True)
    *_, last = (EVENT.validate_python(event.to_dict()) for event in events)
    (called,) = last.response.output
    assert (called.type, called.name, called.input) == ("custom_tool_call", "patch", "Oslo")
    result = {"type": "custom_tool_call_output", "call_id": called.call_id, "output": "done"}
    router.openai.responses.create(model="openai-a", input=[*HI, called, result], tools=tools)
    body = sent(outside)
    assert "O.+" in body["tools"][0]["function"]["description"]
    assert body["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"input": "Oslo"}'
    assert body["messages"][2]["content"] == "done"
