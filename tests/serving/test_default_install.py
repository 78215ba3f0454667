"""Serving without the extra `serve`, and so without grpcio and uvloop."""

import ssl
import subprocess
import sys
import sysconfig
import urllib.request
from pathlib import Path

import pytest
from websockets.sync.client import connect

from tests.models import WEIGHTS
from tests.serving.llm.test_services import served
from tests.serving.support import X, add_linear, call, connected, new_key, predict, printed_curl, with_triton
from tests.support import until

LEFT_OUT = ("grpc", "uvloop")


@pytest.fixture(scope="module")
def default_install(tmp_path_factory):
    """Return the bin folder of an environment that lacks the two packages. Jobs find their libraries there too."""
    root = tmp_path_factory.mktemp("default-install")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root], check=True)
    (packages,) = root.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(LEFT_OUT):
            (packages / entry.name).symlink_to(entry)
    script = root / "bin/computeai"
    script.write_text(f"#!{root}/bin/python\nfrom computeai_hpc.cli.main import main\nmain()\n")
    script.chmod(0o755)
    for module in LEFT_OUT:
        assert subprocess.run([root / "bin/python", "-c", f"import {module}"], capture_output=True).returncode
    return root / "bin"


@pytest.fixture
def plain_user(user, default_install):
    user.environ["PATH"] = f"{default_install}:/usr/bin:/bin"
    return user


def test_triton_answers_over_http_and_the_extra_for_grpc_is_named(plain_user):
    user = with_triton(plain_user)
    add_linear(user)
    started = user("serve", "net", "--name", "vision", "--tls", "--wait")
    assert "computeai-hpc[serve]" in started.stderr
    assert predict(user) == {"y": (X @ WEIGHTS).tolist()}
    assert printed_curl(user)["outputs"]
    key = new_key(user)
    with connected(user) as url:
        assert call(url, key)[0] == 200
    user("deployments", "stop", "vision")
    assert "Traceback" not in user.log(name="vision")


def test_a_service_keeps_tls_websockets_and_restarts(plain_user):
    status = served(plain_user, "--tls")
    key = new_key(plain_user, name="demo")
    context = ssl.create_default_context(cafile=status["ca_certificate"])
    assert call(status["url"], key, route="/echo", method="GET", context=context)[0] == 200
    with connected(plain_user, name="demo") as url:
        with connect(f"ws{url[4:]}/talk", additional_headers={"Authorization": f"Bearer {key}"}, proxy=None) as talk:
            talk.send("x" * 500_000)
            assert talk.recv() == "X" * 500_000
        assert call(url, key, route="/die", method="GET")[0] == 502
        until(lambda: call(url, key, route="/echo", method="GET")[0] == 200)
    assert "Traceback" not in plain_user.log(name="demo")


def test_a_router_answers(plain_user):
    url = plain_user.json("routes", "serve", "--wait")["url"]
    status, listing, _ = call(url, new_key(plain_user, name="router"), route="/v1/models", method="GET")
    assert (status, listing["data"]) == (200, [])


def test_a_shell_and_a_notebook_open(plain_user):
    assert "hello" in plain_user("shell", "--", "echo", "hello").stdout
    with plain_user.start("computeai", "notebook") as notebook:
        try:
            address, _, query = notebook.stdout.readline().strip().partition("/lab?")
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert opener.open(f"{address}/api/status?{query}", timeout=60).status == 200
        finally:
            notebook.terminate()
