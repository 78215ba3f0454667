"""A stream through the gateway and straight from the engine's socket, in turns."""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

from tests.heavy import tools
from tests.serving.support import call, new_key
from tests.support import User, until

BODY = {"model": "smol", "messages": [{"role": "user", "content": "Tell a story."}], "stream": True}
BODY |= {"temperature": 0, "ignore_eos": True}
PACED = f"""
[engines.paced]
command = ["{sys.executable}", "{Path(__file__).with_name("paced.py")}", "{{socket}}", "{{model}}"]
formats = ["gguf"]
"""


def timed(connection, headers, tokens):
    """Seconds to the first token, and tokens a second from then on."""
    began, moments = time.perf_counter(), []
    connection.request("POST", "/v1/chat/completions", json.dumps(BODY | {"max_tokens": tokens}), headers)
    for line in connection.getresponse():
        if line.startswith(b"data: {") and any(c["delta"].get("content") for c in json.loads(line[5:])["choices"]):
            moments.append(time.perf_counter())
    connection.close()
    return moments[0] - began, (len(moments) - 1) / (moments[-1] - moments[0])


def measure(engine, tokens, *arguments):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        user = User(Path(root))
        user.configure(tools.profile(tools.CHECKOUT) + PACED)
        model = tools.FOLDER / "smol.gguf"
        url = user.json("serve", model, "--name", "smol", "--engine", engine, "--wait", "--", *arguments)["url"]
        try:
            headers = {"Authorization": f"Bearer {(key := new_key(user, name='smol'))}"}
            until(lambda: call(url, key, route="/health", method="GET")[0] == 200)
            listed = subprocess.run(["pgrep", "-af", f"{root}.*smol.gguf"], capture_output=True, text=True).stdout
            path = next(word for word in listed.split() if word.endswith(".sock"))

            def direct():
                connection = HTTPConnection("engine")
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.connect(path)
                return connection

            def pair(tokens):
                return timed(direct(), {}, tokens), timed(HTTPConnection(url.removeprefix("http://")), headers, tokens)

            long, short = [pair(tokens) for _ in range(15)], [pair(2) for _ in range(100)]
        finally:
            user("deployments", "stop", "smol")
    rate, first = statistics.median(d[1] for d, _ in long), statistics.median(d[0] for d, _ in short)
    kept, added = statistics.median(g[1] / d[1] for d, g in long), statistics.median(g[0] - d[0] for d, g in short)
    print(f"| {engine} | {kept:.2f} of {rate:.0f} | {1000 * added:.1f} ms to {1000 * first:.0f} |", flush=True)


if __name__ == "__main__":
    print("| Engine | Tokens a second kept | Added to the first token |\n|---|---|---|")
    measure("paced", 250)
    # One thread, so that on two cores the engine does not spin against the gateway and the caller.
    measure("llama.cpp", 24, "--threads", 1)
