"""Large inputs through a deployment, beside a bare Triton Python model. Prints docs/benchmarks.md's table."""

import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import uvloop

from benchmarks.serving import dial_port, throughput
from computeai_hpc.serving.gateway.triton import start_command
from computeai_hpc.storage.deployments.records import TritonInstall
from tests.serving.support import call, new_key, serve, show, with_triton
from tests.support import CHECKOUT, User, until

SHAPE = (3, 224, 224)
REQUESTS = 800
ROUNDS = 20
MODEL = """
import time

def model(x):
    time.sleep({seconds})
    return x[:, 0, 0, :10].copy()

def load(path):
    return model
"""
BARE = """
import numpy
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        rows = [triton.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        answers = model(numpy.concatenate(rows))
        ends = numpy.cumsum([len(own) for own in rows])
        return [triton.InferenceResponse([triton.Tensor("y", own)]) for own in numpy.split(answers, ends[:-1])]
"""
BARE_CONFIG = """
backend: "python"
max_batch_size: 32
input { name: "x" data_type: TYPE_FP32 dims: [3, 224, 224] }
output { name: "y" data_type: TYPE_FP32 dims: [10] }
dynamic_batching {}
"""


def is_ready(url, key=None, context=None):
    try:
        return call(url, key, route="/v2/models/vision", method="GET", context=context)[0] == 200
    except OSError:
        return False


@contextmanager
def bare_triton(folder, model):
    """The same Triton with the model in its own Python backend, on a TCP port with no keys."""
    (folder / "vision/1").mkdir(parents=True)
    (folder / "vision/1/model.py").write_text(model + BARE)
    (folder / "vision/config.pbtxt").write_text(BARE_CONFIG)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = start_command.make_command(TritonInstall(kind="wheel", path=f"{CHECKOUT}/.venv/triton"), 0, folder, [])
    flags = [f"--model-repository={folder}", "--http-address=127.0.0.1", f"--http-port={port}"]
    closed = ["--allow-grpc=false", "--allow-metrics=false", "--exit-timeout-secs=1"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command.argv, *flags, *closed], env=command.environ, **quiet) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            until(lambda: is_ready(url))
            yield url
        finally:
            server.terminate()


@contextmanager
def deployment(user, model, tls):
    user.write("light.py", model)
    user.write("light.bin", "no weights")
    tensors = ("--input-tensor=x:float32:-1,3,224,224", "--output-tensor=y:float32:-1,10")
    loader = ("--loader", "light:load", "--python", sys.executable)
    now = serve(user, user.project / "light.bin", *tensors, *loader, tls)
    try:
        yield now, new_key(user)
    finally:
        user("deployments", "stop", "vision")
        user("deployments", "rm", "vision", "--yes")


def compare(seconds, tls):
    """Return our rate, the bare model's, the median ratio of the two, and our mean batch."""
    model = MODEL.format(seconds=seconds)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        user = with_triton(User(Path(root)))
        with bare_triton(Path(root, "bare"), model) as bare_url, deployment(user, model, tls) as (now, key):
            context = now["ca_certificate"] and ssl.create_default_context(cafile=now["ca_certificate"])
            until(lambda: is_ready(now["url"], key, context))
            ours = partial(dial_port, now["url"], context)
            bare = partial(dial_port, bare_url, None)
            rounds = []
            for number in range(ROUNDS + 1):
                order = (ours, bare) if number % 2 else (bare, ours)
                rounds.append({way: uvloop.run(throughput(way, key, SHAPE, REQUESTS)) for way in order})
            batch = show(user)["mean_batch_size"]
    del rounds[0]  # It has warmed both up.
    rates = [statistics.median(one[way] for one in rounds) for way in (ours, bare)]
    return *rates, statistics.median(one[ours] / one[bare] for one in rounds), batch


def main():
    print("| The model | Ours | Bare Triton | Ratio | Our mean batch |\n|---|---|---|---|---|")
    for title, seconds, tls in (
        ("Does almost nothing", 0, "--no-tls"),
        ("Waits 5 ms a batch", 0.005, "--no-tls"),
        ("Does almost nothing, with TLS on our side", 0, "--tls"),
        ("Waits 5 ms a batch, with TLS on our side", 0.005, "--tls"),
    ):
        ours, bare, ratio, batch = compare(seconds, tls)
        print(f"| {title} | {ours:,.0f} a second | {bare:,.0f} | {ratio:.2f} | {batch:.1f} |", flush=True)


if __name__ == "__main__":
    main()
