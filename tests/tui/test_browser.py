import http.client
import re
import shutil
import signal
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

from tests.support import until

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "a" * 22 + "==",
}


@pytest.fixture
def address(user):
    server = user.start("computeai", "web", env={"XDG_RUNTIME_DIR": str(user.scratch)})
    said = "".join(server.stdout.readline() for _ in range(5))
    url = urlsplit(re.search(r"http://\S+", said)[0])
    assert f"ssh -N -L {url.port}:127.0.0.1:{url.port} " in said and url.hostname == "127.0.0.1"
    yield url
    server.send_signal(signal.SIGINT)
    server.communicate(timeout=30)
    assert server.returncode == 0


def get(address, path, **headers):
    connection = http.client.HTTPConnection(address.hostname, address.port, timeout=30)
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    answer = response.status, response.read() if response.status == 403 else None
    connection.close()
    return answer


def test_without_the_token_or_from_another_origin_there_is_nothing(address):
    own, token = f"http://{address.netloc}", address.path
    for path in ("/", "/ws", "/static/js/textual.js", token[:-2] + "/", f"/?{token}", f"/x/..{token}", "/%ff/"):
        assert get(address, path, Origin=own, **UPGRADE) == (403, b"")
    assert get(address, token)[0] == 200
    assert get(address, token, Host="example.org") == (403, b"")
    for origin in ({}, {"Origin": "http://example.org"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}):
        assert get(address, f"{token}ws", **origin, **UPGRADE) == (403, b"")
    assert get(address, f"{token}ws", Origin=own, **UPGRADE)[0] == 101


def test_in_chromium(user, address):
    chromium = shutil.which("chromium") or pytest.skip("needs chromium")
    user.run("--wait", "train.py", name="resnet")
    asked, frames = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("websocket", lambda socket: socket.on("framereceived", frames.append))

        def sees(text):
            until(lambda: page.wait_for_timeout(100) or any(isinstance(f, bytes) and text in f for f in frames))

        page.goto(address.geturl())
        sees(b"resnet")
        page.locator(".xterm-helper-textarea").press("Enter")
        sees(b"Epoch 3/4 loss")
    assert len(asked) > 2 and all(url.startswith((address.geturl(), "data:")) for url in asked)
