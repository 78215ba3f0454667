"""Any HTTP service behind the gateway, and tools that are set up on first use."""

import json
import socket
import sys
from contextlib import ExitStack

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.registry.tools import running, tools
from tests.serving.support import call, connected, new_key, printed_curl, show, without
from tests.support import CHECKOUT, until

APP = """
import os
from aiohttp import web

async def echo(request):
    own = {"port": int(os.environ["PORT"]), "pid": os.getpid(), "query": request.query_string}
    return web.json_response(own | dict(request.headers), status=int(request.query.get("status", 200)))

async def talk(request):
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    async for message in socket:
        await socket.send_str(message.data.upper())
    return socket

async def die(request):
    os._exit(1)

app = web.Application()
app.add_routes([web.get("/talk", talk), web.get("/die", die), web.route("*", "/echo", echo)])
web.run_app(app, host="127.0.0.1", port=int(os.environ["PORT"]))
"""


def served(user, *options, command=("app.py",), **more):
    user.write("app.py", APP)
    return user.json("serve", "--name", "demo", "--health", "/echo", "--wait", *options, "--", *command, **more)


def test_a_service_with_websockets(user):
    now, key = served(user), new_key(user, "--holder", "bob", name="demo")
    until(lambda: call(now["url"], key, route="/echo", method="GET")[0] == 200)
    with connected(user, name="demo") as local:
        for url in (now["url"], local):
            status, seen, _ = call(
                url, key, b"text", "/echo?status=503", "PUT" if url == local else "POST", {"X-Computeai-Holder": "eve"}
            )
            assert (status, seen["query"], seen["x-computeai-holder"]) == (503, "status=503", "bob")
            assert key not in str(seen)
            assert call(url, None, route="/echo", method="GET")[0] == 401
            address, headers = url.replace("http", "ws"), {"Authorization": f"Bearer {key}"}
            with connect(f"{address}/talk", additional_headers=headers, proxy=None) as talk:
                for text in ("hello", "x" * 500_000):
                    talk.send(text)
                    assert talk.recv() == text.upper()
            for path, given in (("/talk", {}), ("/echo", headers)):
                with pytest.raises(InvalidStatus):
                    connect(address + path, additional_headers=given, proxy=None)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", seen["port"]))
        assert call(local, key, route="/die", method="GET")[0] == 502
        until(lambda: call(local, key, route="/echo", method="GET")[1].get("pid", seen["pid"]) != seen["pid"])


def test_a_websocket_ends_with_its_key(user):
    url = served(user)["url"]
    keys = {name: new_key(user, "--name", name, name="demo") for name in ("kept", "revoked")}
    with connected(user, name="demo") as local, ExitStack() as held:

        def opened(url, key):
            until(lambda: call(url, key, route="/echo", method="GET")[0] == 200)
            headers = {"Authorization": f"Bearer {key}"}
            return held.enter_context(connect(f"ws{url[4:]}/talk", additional_headers=headers, proxy=None))

        kept = opened(url, keys["kept"])
        doomed = [opened(url, keys["revoked"]), opened(local, keys["revoked"])]
        user("keys", "revoke", "demo", "revoked")
        doomed.append(opened(url, new_key(user, "--expires", "6s", name="demo")))
        for talk in doomed:
            with pytest.raises(ConnectionClosed):
                talk.recv(timeout=20)
        kept.send("still")
        assert kept.recv() == "STILL"
    assert printed_curl(user, "demo")["x-computeai-holder"]


def test_a_sites_own_interface_is_not_looked_for_in_the_services_network(user):
    script = "import os; raise SystemExit(os.environ['NCCL_SOCKET_IFNAME'] + os.environ['GLOO_SOCKET_IFNAME'])"
    options = ("--env", "NCCL_SOCKET_IFNAME=hsn", "--env", "GLOO_SOCKET_IFNAME=hsn0")
    assert served(user, *options, command=("python", "-c", script), status=1)["problem"].endswith(": lolo")


def test_without_slurm_or_namespaces_only_the_user_can_open_a_port_to_the_machine(user):
    user.write("app.py", APP)
    words = (*without("net"), "computeai", "serve", "--name", "demo", "--health", "/echo", "--wait", "--json")
    assert "--host-network" in user.shell(*words, "--", "app.py", status=2).stderr
    assert user.json("deployments") == []
    now = json.loads(user.shell(*words, "--host-network", "--", "app.py").stdout)
    assert "open to everybody on this machine" in now["warnings"][0]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (("python", "-c", "raise SystemExit('no database')"), "no database"),
        (("no-such-program",), "No such file"),
        (("python", "-m", "http.server", "{port}"), "/echo answers 404"),
    ],
)
def test_a_service_that_does_not_come_up_says_why(user, command, reason):
    assert reason in served(user, command=command, status=1)["problem"]
    assert show(user, "demo")["state"] == "FAILED"
    assert reason in user("why", "demo").stdout.splitlines()[0]


def test_a_tool_is_set_up_once_and_a_failure_leaves_nothing(user):
    user.configure('[engines]\nsmall = { requirements = ["numpy<2"] }\nnone = { requirements = ["no-such-tool"] }')
    site = Site(user.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(CHECKOUT / ".venv/wheels")})
    with pytest.raises(ComputeAIError, match="none could not be set up"):
        tools.prepare(site, "none", ProgressMeter(None))
    assert list(site.workspace.root.glob("tools/none*")) == []
    place = tools.prepare(site, "small", ProgressMeter(None))
    assert running.run([f"{place.programs}/python", "-c", "import numpy; print(numpy.__version__[0])"], {}) == (
        0,
        "1\n",
    )
    assert tools.find(site, "small") == place
    assert sys.prefix not in place.programs
