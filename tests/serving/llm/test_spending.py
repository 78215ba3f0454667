"""Prices, limits on spend, and the files that they are kept in."""

import json

import msgspec
import openai
import pytest

from computeai_hpc.client import Client
from computeai_hpc.errors import InputError
from computeai_hpc.serving.gateway.llm import anthropic, meter, pricing
from computeai_hpc.serving.gateway.llm.protocol import Tokens
from computeai_hpc.serving.gateway.llm.reading import AnswerReader
from computeai_hpc.serving.gateway.llm.upstreams import Upstream
from computeai_hpc.storage.deployments.ledger import LedgerEntry
from computeai_hpc.storage.deployments.routing import Provider, Route
from computeai_hpc.storage.versions.records import Price, Repricing
from tests.serving.llm.conftest import ENGINE, HI, PROTOCOLS, TEXT, clients, line_for, saying, serve_scripted, tokens
from tests.serving.support import call, new_key, show
from tests.support import until


def ask(router, model, key=None):
    """Return the status and the answer."""
    body = {"model": model, "messages": HI}
    return call(router.url, key or router.openai.api_key, body, "/v1/chat/completions")[:2]


def times_asked(outside, model):
    return sum(one.get("body", {}).get("model") == model for one in outside.seen())


def stored(router, name):
    (path,) = router.user.home.parent.rglob(name)
    return path


def test_spend_needs_a_price_when_the_key_is_made_and_when_it_is_used(router, outside):
    user = router.user
    key = new_key(user, "--spend", "100", name="router")
    user("providers", "add", "new", "--url", f"{outside.url}/v1", "--price-out", 5, typed=outside.secret)
    router.route("unpriced", "new/dark")
    said = user("keys", "create", "router", "--spend", "1", status=2).stderr
    assert "computeai providers price new 'dark' --price-in AMOUNT" in said
    status, answer = ask(router, "unpriced", key)
    assert (status, times_asked(outside, "dark")) == (403, 0)
    assert "--price-in" in answer["error"]["message"]
    assert ask(router, "unpriced")[0] == 200
    user("providers", "price", "new", "dark", "--price-in", 0)
    until(lambda: ask(router, "unpriced", key)[0] == 200)
    user("keys", "create", "router", "--spend", "1")


def test_a_key_with_a_limit_on_spend_buys_nothing_that_has_no_price(router):
    key = new_key(router.user, "--spend", "100", name="router")
    until(lambda: ask(router, "openai-a", key)[0] == 200)
    for model, path, fields, named in (
        ("anthropic-a", "messages", {"fallbacks": [{"model": "dearer"}]}, "fallbacks"),
        ("anthropic-a", "messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ("openai-a", "chat/completions", {"service_tier": "priority"}, "service_tier"),
        ("openai-a", "chat/completions", {"web_search_options": {}}, "web_search_options"),
    ):
        body = {"model": model, "messages": HI, "max_tokens": 5} | fields
        status, answer, _ = call(router.url, key, body, f"/v1/{path}")
        assert status == 403
        assert named in answer["error"]["message"]
        assert call(router.url, router.openai.api_key, body, f"/v1/{path}")[0] == 200


def test_spend_needs_a_deployments_price(user):
    user.configure(ENGINE)
    serve_scripted(user)
    said = user("keys", "create", "own", "--spend", "1", status=2).stderr
    assert "computeai deployments update own --price-in AMOUNT --price-out AMOUNT" in said
    assert user.json("keys", "list", "own") == []
    user("deployments", "update", "own", "--price-in", 0, "--price-out", 0, "--wait")
    key = new_key(user, "--spend", "1", name="own")
    assert clients(show(user, "own")["url"], key).openai.responses.create(model="own", input="Hi").output_text == TEXT


def test_the_upstream_fills_in_half_a_price(router):
    router.route("half", "openai/a", more=["--price-out", 5000])
    assert ask(router, "half")[1]["usage"]["cost"] == pytest.approx(0.011 + 0.015)


def test_a_routes_own_price_keeps_the_upstreams_discount():
    upstream = Repricing(input=10, output=20, cache_read=2).over()
    for typed, expected in ((Repricing(output=1), 2), (Repricing(input=5), 1), (Repricing(input=0), 0)):
        route = Route(name="a", model="a", targets=[], price=typed.over(), fills_price=True)
        price = pricing.find_route_price(route, upstream)
        assert pricing.amount(price, Tokens(input=10**6, cache_read=10**6), "openai") == expected


def test_prices_that_an_earlier_release_stored_keep_their_zeros():
    half = {"input": 0, "output": 5, "requests": 0}
    route = msgspec.convert({"name": "a", "model": "a", "targets": [], "price": half}, Route)
    assert pricing.find_route_price(route, Repricing(input=3, output=15).over()).amounts() == {"input": 0, "output": 5}
    free = {"name": "a", "protocol": "openai", "url": "", "secret": "", "costs": {"*": half | {"output": 0}}}
    assert pricing.missing_options(msgspec.convert(free, Provider).find_cost("any"), "*", True) == []


def test_embeddings_and_flat_prices_need_no_more():
    assert pricing.missing_options(Repricing(input=1).over(), "/v1/embeddings", True) == []
    assert pricing.missing_options(Repricing(requests=1).over(), "*", True) == []


@PROTOCOLS
def test_cached_tokens_are_recorded_priced_and_reported(router, protocol):
    model = f"{protocol}-cached"
    chat = router.openai.chat.completions.create(model=model, messages=saying("cached")).usage
    response = router.openai.responses.create(model=model, input="cached").usage
    for details in (chat.prompt_tokens_details, response.input_tokens_details):
        assert (details.cached_tokens, details.cache_write_tokens) == (100_000, 2000)
    with router.anthropic.messages.stream(model=model, messages=saying("cached"), max_tokens=5) as stream:
        usage = stream.get_final_message().usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (10, 100_000, 2000)
    line = line_for(router.user, model, 3)
    assert (line["tokens_in"], line["cache_read"], line["cache_write"]) == (306_030, 300_000, 6000)
    for_the_cache = {"anthropic": 10 + 1.875 + 1, "openai": 50 + 2.5, "zhipu": 50 + 2}[protocol]
    assert line["owed"] == line["cost"] == pytest.approx(3 * (for_the_cache + 0.016))


def test_cached_tokens_at_a_price_that_was_given(router):
    router.user("providers", "price", "openai", "warm", "--price-cache-read", 10, "--price-cache-write", 0)
    router.route("warm", "openai/warm")
    usage = router.openai.chat.completions.create(model="warm", messages=saying("cached")).usage
    assert usage.cost == pytest.approx(1.016)


@pytest.mark.parametrize(
    "targets", [("openai/slow", "zhipu/spare=0"), ("anthropic/slow", "zhipu/spare=0"), ("openai/pondering",)]
)
def test_a_slow_unstreamed_answer_arrives_and_is_asked_for_once(router, outside, targets):
    router.route(model := f"for-{targets[0]}", *targets, more=["--timeout", "1s"])
    before = len(outside.seen())
    answer = router.openai.with_options(max_retries=2).chat.completions.create(model=model, messages=HI)
    assert (answer.choices[0].message.content, answer.usage.total_tokens) == (TEXT, 14)
    assert len(outside.seen()) == before + 1


def test_a_try_that_is_lost_is_counted_and_not_repeated(router, outside):
    router.route("lost", "openai/silent", "zhipu/broken=0", more=["--timeout", "1s"])
    with pytest.raises(openai.InternalServerError, match="silent for 1 s"):
        router.openai.with_options(max_retries=2).chat.completions.create(model="lost", messages=HI)
    assert times_asked(outside, "silent") == times_asked(outside, "broken") == 1
    until(lambda: tokens(router.user).get("lost", {}).get("tokens_out") == 2)
    line = tokens(router.user)["lost"]
    assert (line["requests"], line["unfinished"], line["estimated"], line["tokens_in"]) == (2, 2, 2, 4)
    costs = {one["provider"]: one["cost"] for one in router.user.json("usage", "--providers")}
    assert (costs["openai/silent"], costs["zhipu/broken"]) == pytest.approx((0.002, 0.006))


def test_a_secret_goes_only_where_its_name_or_its_url_says(user):
    providers = Client(user.environ).providers
    for name, protocol in (("deepseek", "openai"), ("openai", "anthropic"), ("deepseek", None)):
        with pytest.raises(InputError, match="needs an address"):
            providers.set(name, protocol, None, "secret", Repricing())
    assert providers.all() == []
    providers.set("deepseek", None, "http://127.0.0.1:9/v1", "secret", Repricing())
    assert providers.set("deepseek", "openai", None, "another", Repricing()).url == "http://127.0.0.1:9/v1"
    with pytest.raises(InputError, match="needs an address"):
        providers.set("deepseek", "anthropic", None, "secret", Repricing())
    assert providers.set("Anthropic", None, None, "secret", Repricing()).url == "https://api.anthropic.com"


def test_a_damaged_route_is_named_and_no_other_takes_its_requests(router):
    user = router.user
    router.route("openai-private", "zhipu/a")
    path = stored(router, "openai-private.json")
    path.write_text("{")
    until(lambda: ask(router, "openai-private")[0] == 503)
    assert "routes/openai-private.json" in ask(router, "openai-private")[1]["error"]["message"]
    assert ask(router, "openai-a")[0] == 200
    assert str(path) in user("routes", status=1).stderr
    until(lambda: str(path) in json.dumps(show(user, "router")["warnings"]))
    path.rename(path.with_name("unseen.json"))  # Nobody knows which models this one is for.
    until(lambda: ask(router, "openai-a")[0] == 503)
    user("routes", "rm", "unseen")
    until(lambda: ask(router, "openai-a")[0] == 200)


def test_a_damaged_provider_is_named_and_can_be_replaced(router, outside):
    adding = ("providers", "add", "frail", "--url", f"{outside.url}/v1", "--price-requests", 1)
    router.user(*adding, typed=outside.secret)
    router.route("brittle", "frail")
    path = stored(router, "frail.json")
    path.write_text("")
    until(lambda: "providers/frail.json" in json.dumps(ask(router, "brittle")))
    assert str(path) in router.user("providers", status=1).stderr
    router.user(*adding, typed=outside.secret)
    until(lambda: ask(router, "brittle")[0] == 200)


LONG = "word " * 800


@pytest.mark.parametrize(
    "body",
    [
        {"messages": saying(f"data: {LONG}")},
        {"prompt": [7] * 1000},
        {"messages": saying([{"type": "document", "source": {"type": "text", "data": LONG}}])},
        {"messages": saying([{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**5}}])},
        {"messages": HI, "response_format": {"json_schema": {"description": LONG}}},
    ],
)
def test_no_kind_of_prompt_is_free_when_its_answer_is_abandoned(body):
    assert 1000 <= meter.guess_input(body) < 1100


def counted(*chunks):
    """Return the ledger's entry for a stream that ends after these."""
    entry = LedgerEntry(format=1, time=0, deployment="a", key="a", holder="a", model="a")
    upstream = Upstream("a", "a", None, 1, Price())
    counter = meter.TokenMeter(entry, upstream)
    reading = AnswerReader(upstream, {}, counter)
    for chunk in chunks:
        reading.chunks(dict(chunk))
    counter.count()
    return entry


def test_a_count_that_is_early_or_all_zeros_does_not_make_the_output_free():
    text = {"choices": [{"delta": {"content": LONG}}]}
    early = {"usage": {"prompt_tokens": 11, "completion_tokens": 0}}
    zeros = {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}
    for entry in (counted(early, text), counted(text, zeros)):
        assert (entry.tokens_out, entry.estimated) == (1000, True)
    assert counted(early, text).tokens_in == 11
    assert counted(text | {"usage": {"prompt_tokens": 11, "completion_tokens": 800}}).tokens_out == 800


def test_tokens_that_a_provider_counts_apart_are_charged():
    usage = {"prompt_tokens": 11, "completion_tokens": 3, "total_tokens": 514}
    assert counted({"usage": usage}).tokens_out == 503
    assert counted({"usage": usage | {"prompt_tokens_details": {"cached_tokens": 500}}}).tokens_out == 3
    own = {"input_tokens": 11, "output_tokens": 3}
    steps = [{"type": "compaction", "input_tokens": 9000, "output_tokens": 500}, own | {"type": "message"}]
    entry = counted(anthropic.answer_to_openai({"id": "a", "content": [], "usage": own | {"iterations": steps}}))
    assert (entry.tokens_in, entry.tokens_out) == (9011, 503)
