"""ResNet-50 behind a deployment, beside the same model in one process. `make test-gpu` runs this."""

import statistics
import subprocess
from functools import partial

import uvloop

from benchmarks.serving import dial_port, throughput
from tests.serving.support import call, new_key, serve, with_triton
from tests.support import CHECKOUT, until

PYTHON = CHECKOUT / ".venv-heavy/bin/python"
CALLERS = 64
# Alone, it gets full batches, which it also copies to the device and back.
RESNET = """
import sys, time, torch, torchvision

def load(path):
    return torchvision.models.resnet50()

if __name__ == "__main__":
    device, batches = sys.argv[1], int(sys.argv[2])
    model = load(None).to(device).eval()
    pictures = torch.zeros(32, 3, 224, 224)
    with torch.no_grad():
        for count in (2, batches):
            began = time.perf_counter()
            for _ in range(count):
                model(pictures.to(device)).cpu()
    print(batches * len(pictures) / (time.perf_counter() - began))
"""


def measure(user, gpus, requests):
    """Return the pictures a second that are served, and those of one process. Each is the median of three rounds."""
    script = user.write("resnet.py", RESNET)
    tensors = ("--input-tensor=x:float32:-1,3,224,224", "--output-tensor=y:float32:-1,1000")
    options = ("--loader", "resnet:load", "--python", PYTHON, "--gpus", gpus)
    url = serve(with_triton(user), user.write("random.bin", "no weights"), *tensors, *options)["url"]
    key = new_key(user)
    until(lambda: call(url, key, route="/v2", method="GET")[0] == 200)
    in_one_process = [PYTHON, user.project / script, "cuda" if gpus else "cpu", str(requests // 32)]
    served = []
    alone = []
    for _ in range(3):
        served.append(uvloop.run(throughput(partial(dial_port, url, None), key, (3, 224, 224), requests, CALLERS)))
        alone.append(float(subprocess.check_output(in_one_process)))
    user("deployments", "stop", "vision")
    return statistics.median(served), statistics.median(alone)
