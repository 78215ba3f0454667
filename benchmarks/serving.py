"""What the gateway costs, what batching gains, and what a rolling update loses. Prints docs/benchmarks.md's table."""

import asyncio
import json
import math
import ssl
import statistics
import subprocess
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import uvloop
from torch import nn

from computeai_hpc.serving.gateway.http import connections
from tests.serving.support import add_linear, call, connected, new_key, serve, show, steady_load, with_triton
from tests.support import User, until

CLIENTS = 16


class Bottleneck(nn.Module):
    def __init__(self, given, width, stride):
        super().__init__()
        steps = (nn.Conv2d(given, width, 1), nn.Conv2d(width, width, 3, stride, 1), nn.Conv2d(width, 4 * width, 1))
        self.path = nn.Sequential(steps[0], nn.ReLU(), steps[1], nn.ReLU(), steps[2])
        self.skip = nn.Conv2d(given, 4 * width, 1, stride) if given != 4 * width else nn.Identity()

    def forward(self, x):
        return (self.path(x) + self.skip(x)).relu()


def resnet50():
    """With its batch norms folded away, as for inference."""
    layers, given = [nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(count):
            layers.append(Bottleneck(given, width, 2 if block == 0 and width > 64 else 1))
            given = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(given, 1000))


def add_traced(user, name, net, given, answer):
    torch.jit.trace(net.eval(), torch.zeros(1, *given)).save(user.project / f"{name}.pt")
    shape = ",".join(map(str, given))
    user(
        "models", "add", f"{name}.pt", f"--input-tensor=x:float32:-1,{shape}", f"--output-tensor=y:float32:-1,{answer}"
    )


async def throughput(dial, key, shape, requests, clients=CLIENTS):
    size = 4 * math.prod(shape)
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, *shape], "parameters": {"binary_data_size": size}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    headers = f"Authorization: Bearer {key}\r\nInference-Header-Content-Length: {len(head)}\r\n".encode()
    pool, body = connections.ConnectionPool(dial), head + bytes(size)

    async def client():
        for _ in range(requests // clients):
            answer = await pool.send(b"POST", b"/v2/models/vision/infer", headers, body)
            assert answer.status == 200, answer.body

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    took = time.perf_counter() - began
    pool.close()
    return requests / took


async def dial_port(url, context):
    port = int(url.rpartition(":")[2])
    return (await asyncio.get_running_loop().create_connection(asyncio.Protocol, "127.0.0.1", port, ssl=context))[0]


def tritons():
    lines = subprocess.check_output(["ps", "-eww", "-o", "args="], text=True)
    return {word.partition("unix:")[2] for word in lines.split() if word.startswith("--http-address=unix:")}


def compare(user, model, shape, requests, *options):
    others = tritons()
    now = serve(user, model, *options)
    key = new_key(user)
    (socket,) = tritons() - others
    context = now["ca_certificate"] and ssl.create_default_context(cafile=now["ca_certificate"])
    until(lambda: call(now["url"], key, route="/v2", method="GET", context=context)[0] == 200)
    ways = (partial(dial_port, now["url"], context), partial(connections.dial_socket, socket))
    # In turn, and each first as often as second.
    rounds = [
        {way: uvloop.run(throughput(way, key, shape, requests)) for way in ways[:: (-1) ** n]} for n in range(21)
    ][1:]
    batch = show(user)["mean_batch_size"]
    user("deployments", "stop", "vision")
    until(lambda: socket not in tritons())
    user("deployments", "rm", "vision", "--yes")
    ours, direct = (statistics.median(one[way] for one in rounds) for way in ways)
    return ours, direct, statistics.median(one[ways[0]] / one[ways[1]] for one in rounds), batch


def updates(user):
    serve(user, "net")
    key = new_key(user)
    until(
        lambda: (
            not user.shell(
                "curl", "-sf", "-H", f"Authorization: Bearer {key}", show(user)["url"] + "/v2", status=None
            ).returncode
        )
    )
    with connected(user) as url, steady_load(url, key) as answers:
        for version in range(10):
            user("deployments", "update", "vision", f"net@{version % 2 + 1}", "--wait")
    user("deployments", "stop", "vision")
    every = [value for own in answers.values() for value in own]
    lost = sum(isinstance(value, str) for value in every)
    print(f"| Lost through `connect` in 10 rolling updates | {lost} of {len(every):,} |")


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        user = with_triton(User(Path(root)))
        add_linear(user), add_linear(user, 2)
        add_traced(user, "resnet", resnet50(), (3, 224, 224), 1000)
        add_traced(user, "wide", nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))), (2048,), 2048)
        print("| What | Measured |\n|---|---|")
        for title, model, shape, requests, tls in (
            ("ResNet-50 with TLS", "resnet", (3, 224, 224), 64, "--tls"),
            ("A tiny model with TLS", "net", (4,), 6400, "--tls"),
            ("A tiny model without TLS", "net", (4,), 6400, "--no-tls"),
        ):
            ours, direct, ratio, _ = compare(user, model, shape, requests, tls)
            measured = f"{ours:,.1f} / {direct:,.1f} a second: {ratio:.2f} times"
            print(f"| {title}, beside Triton directly | {measured} |")
        (on, _, _, batch), (off, *_) = (
            compare(user, "wide", (2048,), 320, "--max-batch-size", size) for size in (32, 0)
        )
        measured = f"{on:,.0f} / {off:,.0f} a second: {on / off:.1f} times, in batches of {batch:.1f}"
        print(f"| Four wide layers with batching, and without | {measured} |")
        updates(user)


if __name__ == "__main__":
    main()
