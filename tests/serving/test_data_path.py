"""Large inputs and files on their way to the model: in shared memory, and while another batch runs."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from tritonclient.utils import InferenceServerException

from tests.serving.support import LIBRARIES, call, new_key, serve, stock
from tests.support import until

WIDTH = 50_000
SUMS = """
import numpy

def load(path):
    return lambda a, b: numpy.stack([a.sum(1), b.sum(1), a[:, -1], b[:, 0]], 1)
"""
# The file "hold" keeps the model busy until the file "release" has been prepared.
STAGED = """
import threading, numpy
from pathlib import Path
from computeai_stages import BadInputError, Stages

released = threading.Event()

def prepare(given):
    files = list(given["file"])
    if b"bad" in files:
        raise BadInputError("that is no picture")
    if b"release" in files:
        released.set()
    return files

def finish(files):
    if b"hold" in files:
        Path({holding!r}).touch()
        assert released.wait(60)
    return numpy.array([sum(file) for file in files])

def load(path):
    return Stages(prepare, finish)
"""


def send_file(url, key, file, protocol="http"):
    tensor = LIBRARIES[protocol].InferInput("file", [1, 1], "BYTES").set_data_from_numpy(numpy.array([[file]], object))
    try:
        answer = stock(url, protocol).infer("vision", [tensor], headers={"authorization": f"Bearer {key}"})
    except InferenceServerException as error:
        return f"{error.status()}: {error.message()}"
    return answer.as_numpy("sum").item()


def test_large_inputs_of_many_callers_stay_apart(owner):
    owner.write("sums.py", SUMS)
    tensors = (f"--input-tensor=a:int32:-1,{WIDTH}", "--input-tensor=b:int64:-1,3", "--output-tensor=y:int64:-1,4")
    url = serve(owner, owner.write("w.bin", "w"), *tensors, "--loader", "sums:load")["url"]
    key = new_key(owner)

    def ask(seed):
        random = numpy.random.default_rng(seed)
        rows = seed % 5 + 1
        a = random.integers(0, 1000, (rows, WIDTH), "int32")
        b = random.integers(0, 1000, (rows, 3))
        given = [
            LIBRARIES["http"].InferInput("b", b.shape, "INT64").set_data_from_numpy(b, binary_data=seed % 7 > 0),
            LIBRARIES["http"].InferInput("a", a.shape, "INT32").set_data_from_numpy(a),
        ]
        answer = stock(url).infer("vision", given, request_id=str(seed), headers={"authorization": f"Bearer {key}"})
        assert answer.get_response()["id"] == str(seed)
        assert answer.as_numpy("y").tolist() == numpy.stack([a.sum(1), b.sum(1), a[:, -1], b[:, 0]], 1).tolist()

    with ThreadPoolExecutor(16) as callers:
        list(callers.map(ask, range(300)))
    assert "shared memory" not in owner("logs", "vision").stdout


@pytest.fixture
def staged(owner):
    owner.write("staged.py", STAGED.format(holding=str(owner.project / "holding")))
    tensors = ("--input-tensor=file:bytes:-1", "--output-tensor=sum:int64:-1")
    now = serve(owner, owner.write("w.bin", "w"), *tensors, "--loader", "staged:load", "--queue-delay", "20ms")
    assert now["max_batch_size"] == 32
    return now["url"], new_key(owner)


def test_files_are_prepared_while_the_model_runs_and_a_bad_one_fails_alone(owner, staged):
    with ThreadPoolExecutor(16) as callers:
        held = callers.submit(send_file, *staged, b"hold")
        until((owner.project / "holding").exists)
        assert send_file(*staged, b"release") == sum(b"release")
        assert held.result() == sum(b"hold")
        files = [b"bad" if number % 5 == 0 else bytes([number]) * 3000 * number for number in range(64)]
        answers = list(callers.map(lambda file: send_file(*staged, file), files))
    assert answers == ["400: that is no picture" if file == b"bad" else sum(file) for file in files]
    assert send_file(*staged, b"bad", "grpc") == "StatusCode.INVALID_ARGUMENT: that is no picture"

    # The length of this string reaches past the request's end, where other callers' files have lain.
    data = (2**18).to_bytes(4, "little") + bytes(2**17)
    tensor = {"name": "file", "shape": [1, 1], "datatype": "BYTES", "parameters": {"binary_data_size": len(data)}}
    head = json.dumps({"inputs": [tensor]}).encode()
    assert call(*staged, head + data, headers={"Inference-Header-Content-Length": len(head)})[0] == 400
