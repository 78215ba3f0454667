import json
import socket
import subprocess
import sys
import urllib.request
from types import SimpleNamespace

import anthropic
import gguf
import numpy
import openai
import pydantic
import pytest

from tests.scripts.provider import SECRET
from tests.serving.support import call, connected, new_key, serve
from tests.support import SCRIPTS, User, until

HI = [{"role": "user", "content": "Hi there"}]
TEXT = "Hello wide wörld"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
PROTOCOLS = pytest.mark.parametrize("protocol", ["openai", "anthropic", "zhipu"])
MODELS = pytest.mark.parametrize("model", ["openai-a", "anthropic-a", "zhipu-a", "own"])
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}
CHAT_TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}
TOOL = {"name": "weather", "input_schema": SCHEMA}
ENGINE = f"""
currency = "EUR"
[engines.scripted]
command = ["{sys.executable}", "{SCRIPTS / "provider.py"}", "{{port}}"]
formats = ["gguf"]
"""


class Place(pydantic.BaseModel):
    city: str


def saying(content):
    return [{"role": "user", "content": content}]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


def clients(url, key):
    return SimpleNamespace(
        openai=openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0),
        anthropic=anthropic.Anthropic(base_url=url, api_key=key, max_retries=0),
    )


def serve_scripted(user, *argv, name="own"):
    writer = gguf.GGUFWriter(user.project / "tiny.gguf", "llama")
    writer.add_tensor("w", numpy.zeros(4, "float32"))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        step()
    return serve(user, "tiny.gguf", "--engine", "scripted", *argv, name=name)


def line_for(user, model, requests):
    """Wait until the ledger has this many answered requests for the model, and return their sum."""

    def settled():
        line = tokens(user).get(model)
        return line if line and (line["requests"], line["unfinished"]) == (requests, 0) else None

    return until(settled)


def tokens(user, by="model", *argv):
    return {line[by]: line for line in user.json("usage", "--tokens", "--by", by, *argv)}


@pytest.fixture(scope="module")
def outside():
    port = free_port()
    with subprocess.Popen(
        [sys.executable, SCRIPTS / "provider.py", str(port), "--keyed"], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        url, opener = f"http://127.0.0.1:{port}", urllib.request.build_opener(urllib.request.ProxyHandler({}))
        yield SimpleNamespace(url=url, secret=SECRET, seen=lambda: json.load(opener.open(f"{url}/seen")))
        process.terminate()


@pytest.fixture(scope="module")
def router(tmp_path_factory, outside):
    user = User(tmp_path_factory.mktemp("router"))
    user.configure(ENGINE)
    for protocol, path in (("openai", "/v1/"), ("anthropic", ""), ("zhipu", "/api/paas/v4/chat/completions")):
        user(
            "providers",
            "add",
            protocol,
            "--url",
            outside.url + path,
            "--price-in",
            1000,
            "--price-out",
            2000,
            typed=f"{SECRET}\r\n",
        )
        user("routes", "add", f"{protocol}-*", "--to", protocol)
    url = user.json("routes", "serve", "--wait")["url"]
    own = clients(url, new_key(user, "--name", "app", name="router"))

    def route(model, *targets, more=()):
        user("routes", "add", model, *(f"--to={target}" for target in targets), *more)
        until(lambda: model in [one.id for one in own.openai.models.list()])

    yield SimpleNamespace(user=user, url=url, route=route, **vars(own))
    for job in user.json("jobs", "--active"):
        user("cancel", job["name"])


@pytest.fixture(scope="module")
def own(router):
    serve_scripted(router.user)
    router.route("own", "own")
    until(
        lambda: call(router.url, router.openai.api_key, {"model": "own", "prompt": "Hi"}, "/v1/completions")[0] == 200
    )
    with connected(router.user, name="own") as url:
        key = new_key(router.user, name="own")
        until(lambda: call(url, key, route="/health", method="GET")[0] == 200)
        yield clients(url, key)


def sent(outside):
    return outside.seen()[-1]["body"]
