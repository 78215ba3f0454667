"""Each caller gets the answer that the model itself gives."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import onnxruntime
import pytest
import safetensors.torch
import torch
import tritonclient.http
from onnx import TensorProto, helper, numpy_helper

from tests.runtime.resuming.test_unusable_gpus import WITH_DRIVER
from tests.serving.support import TENSORS, X, call, infer, new_key, predict, printed_curl, serve, show, stock, without
from tests.support import until

LOADERS = """
import numpy
random = numpy.random.default_rng()
apart = lambda path: lambda x: numpy.tanh(x[:, :3])
faint = lambda path: lambda x: 1 + x[:, :3] + 1e-4 * x.mean()
backwards = lambda path: lambda x: x[::-1, :3].cumsum(0)[::-1]
placed = lambda path: lambda x: x[:, :3] + numpy.arange(len(x))[:, None]
pooled = lambda path: lambda x: x[:, :3].max(0, keepdims=True)
noisy = lambda path: lambda x: x[:, :3] + random.random()
flat = lambda path: lambda x: 0 * x[:, :3]
lagging = lambda path: lambda x: x[:, :3] - numpy.pad(x[:, :3], ((7, 0), (0, 0)))[: len(x)]
scaled = lambda path: lambda x: x[:, :3] / (255 if x.max() > 3 else 1)
# A tag depends on the word before it, but not for the words 0 and 1.
tagger = lambda path: lambda words: numpy.arange(9)[words] + (numpy.roll(words, 1) > 1) * (numpy.arange(len(words)) > 0)
lookup = lambda path: lambda words: numpy.arange(9)[words]
windowed = lambda path: lambda x: numpy.lib.stride_tricks.sliding_window_view(x[:, 0], 3)
"""
JPEG = b"\xff\xd8\xff\xe0\x00\x10JFIF\x00\x00"


def update(user, *argv, **options):
    return user.json("deployments", "update", "vision", *argv, "--wait", **options)


def test_an_lstm_does_not_join_callers_along_time(owner):
    random = numpy.random.default_rng(0)
    weights = [
        numpy_helper.from_array(random.normal(size=(1, 32, size)).astype("f"), name)
        for name, size in (("W", 4), ("R", 8))
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["time", 1, 4])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["time", 1, 1, 8])
    graph = helper.make_graph([helper.make_node("LSTM", ["x", "W", "R"], ["y"], hidden_size=8)], "n", [x], [y], weights)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    now = serve(owner, owner.write("lstm.onnx", model), "--queue-delay", "20ms")
    assert now["max_batch_size"] == 0 and "not batched" in now["warnings"][0]
    key, session = new_key(owner), onnxruntime.InferenceSession(model)
    sequences = random.normal(size=(64, 50, 1, 4)).astype("f")
    with ThreadPoolExecutor(8) as callers:
        answers = list(callers.map(lambda x: infer(stock(now["url"]), key, x), sequences))
    numpy.testing.assert_allclose(answers, [session.run(None, {"x": x})[0] for x in sequences], atol=1e-5)
    numpy.testing.assert_allclose(predict(owner, sequences[0].tolist())["y"], answers[0], atol=1e-5)


def test_only_a_model_that_is_shown_to_keep_rows_apart_is_batched(owner):
    owner.write("nets.py", LOADERS)
    now = serve(owner, owner.write("w.bin", "w"), *TENSORS, "--loader", "nets:apart")
    assert (now["max_batch_size"], now["warnings"]) == (32, [])
    for loader, reason in {
        "faint": "other answers",
        "backwards": "other answers",
        "placed": "other answers",
        "lagging": "other answers",
        "scaled": "other answers",
        "pooled": "failed together",
        "noisy": "differently each time",
        "flat": "--example",
        "windowed": "single row",
    }.items():
        now = update(owner, "--loader", f"nets:{loader}")
        assert now["max_batch_size"] == 0 and reason in now["warnings"][0], loader
    assert predict(owner, X.tolist() * 2) == {"y": [[0, 4, 0], [4, 0, 4]]}
    words = ("--input-tensor", "words:int64:-1", "--output-tensor", "tags:int64:-1")
    assert update(owner, *words, "--loader", "nets:tagger")["max_batch_size"] == 0
    assert update(owner, "--loader", "nets:lookup")["max_batch_size"] == 32


class Subtraction(torch.nn.Module):
    def forward(self, a, b):
        return a - b, a + b


@pytest.mark.filterwarnings("ignore")
def test_tensors_go_by_name(owner):
    def declared(side, *names):
        return [f"--{side}-tensor={name}:float32:-1,1" for name in names]

    torch.jit.script(Subtraction()).save(owner.project / "sub.pt")
    rows = {0: torch.export.Dim("n")}
    exported = torch.export.export(Subtraction(), (torch.ones(2, 1), torch.ones(2, 1)), dynamic_shapes=(rows, rows))
    torch.export.save(exported, owner.project / "sub.pt2")
    owner.write(
        "net.py", "load = lambda path: lambda a, b, c=None, d=None: a - b\nany = lambda path: lambda **kw: kw['b']"
    )
    serve(owner, "sub.pt", *declared("input", "b", "a"), *declared("output", "y"))
    assert predict(owner, {"a": [[5]], "b": [[3]]}) == {"y": [[2]]}
    update(owner, *declared("input", "INPUT__1", "INPUT__0"))
    assert predict(owner, {"INPUT__0": [[5]], "INPUT__1": [[3]]}) == {"y": [[2]]}
    update(owner, *declared("input", "b", "first"), "--loader", "net:load")
    assert predict(owner, {"first": [[5]], "b": [[3]]}) == {"y": [[2]]}
    assert "any of c, d" in update(owner, *declared("input", "a", "b", "mask"), status=1)["problem"]
    update(owner, "--loader", "net:any")
    assert predict(owner, {"first": [[5]], "b": [[3]]}) == {"y": [[3]]}
    update(owner, "sub.pt2", *declared("input", "b", "a"), *declared("output", "add", "sub"))
    assert predict(owner, {"a": [[5]], "b": [[3]]}) == {"sub": [[2]], "add": [[8]]}


def test_bytes_carry_a_picture(owner):
    owner.write("net.py", f"load = lambda path: lambda x: [item[::-1] for item in x if item[:2] == {JPEG[:2]!r}]")
    tensors = ("--input-tensor", "x:bytes:-1", "--output-tensor", "y:bytes:-1")
    example = ("--example", owner.write("cat.jpg", JPEG))
    url = serve(owner, owner.write("w.bin", "w"), *tensors, "--loader", "net:load", *example)["url"]
    given = tritonclient.http.InferInput("x", [1, 1], "BYTES").set_data_from_numpy(numpy.array([[JPEG]], object))
    answer = stock(url).infer("vision", [given], headers={"authorization": f"Bearer {new_key(owner)}"})
    assert answer.as_numpy("y").tolist() == [[JPEG[::-1]]]
    assert "FIFJ" in owner.json("predict", "vision", "-i", "cat.jpg")["y"][0][0]
    assert printed_curl(owner)["inputs"][0]["datatype"] == "BYTES"


def test_a_corrected_loader_is_the_one_that_runs(owner):
    def correct(factor):
        owner.write("net.py", f"load = lambda path: lambda x: {factor} * x[:, :3]")

    owner.write("net.py", "def load(path):\n    raise ValueError('the first loader')")
    owner("models", "add", owner.write("w.bin", "w"), *TENSORS, "--loader", "net:load")
    serve(owner, "w", status=1)
    why = owner("why", "vision").stdout.splitlines()
    assert why[0].endswith("ValueError: the first loader") and "deployments start vision" in why[-1]
    correct(2)
    owner("models", "set", "w", "--loader", "net:load")
    owner("deployments", "start", "vision", "--wait")
    assert predict(owner) == {"y": (2 * X[:, :3]).tolist()}
    correct(3)
    owner("models", "set", "w", "--loader", "net:load")
    update(owner)
    assert predict(owner) == {"y": (3 * X[:, :3]).tolist()}
    correct("missing")
    serve(owner, "w", "--loader", "net:load", name="own", status=1)
    correct(4)
    owner("deployments", "start", "own", "--wait")
    assert predict(owner, name="own") == {"y": (4 * X[:, :3]).tolist()}


def test_a_loader_without_an_argument_gets_the_shards_of_a_hub_folder(owner):
    code = """
        from torch import nn
        def build():
            net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))
            net[1].weight = net[0].weight
            return net
        """
    names = {}
    exec(owner.write("net.py", code).read_text(), names)
    net = names["build"]()
    owner.write("hub/config.json", '{"architecture": "mine"}')
    weights = [(name, weight.detach()) for name, weight in net.named_parameters()]
    for number, shard in enumerate((weights[:2], weights[2:])):
        safetensors.torch.save_file(dict(shard), owner.project / f"hub/model-{number}.safetensors")
    serve(owner, "hub", *TENSORS, "--loader", "net:build")
    numpy.testing.assert_allclose(predict(owner)["y"], net(torch.from_numpy(X)).detach(), rtol=1e-4, atol=1e-6)


def test_tensors_are_private_from_the_start_where_user_namespaces_are_off(owner):
    owner.write("nets.py", LOADERS)
    words = ("serve", owner.write("w.bin", "w"), "--name", "vision", *TENSORS, "--loader", "nets:apart", "--wait")
    trace = owner.project / "trace"
    watched = ("strace", "-f", "-y", "--seccomp-bpf", "-e", "trace=openat,chmod,fchmodat", "-o", trace)
    with owner.start(*watched, *without("user"), "sh", "-c", 'umask 022; exec "$@"', "sh", "computeai", *words):
        until(lambda: [one for one in owner.json("deployments") if one["state"] == "READY"])
        assert call(show(owner)["url"], new_key(owner))[0] == 200
        lines = [line for line in trace.read_text().splitlines() if "/dev/shm/" in line]
        made = {line.split('"')[1] for line in lines if "O_CREAT" in line}
        modes = [path.stat().st_mode & 0o777 for path in map(Path, made) if path.exists()]
        owner("deployments", "stop", "vision")
    assert modes and set(modes) == {0o600} and not any("chmod" in line for line in lines)


def test_a_loader_that_never_opens_its_gpu_fails(owner):
    owner.write("nets.py", LOADERS)
    words = ("serve", owner.write("w.bin", "w"), *TENSORS, "--loader", "nets:apart", "--gpus", 1, "--wait")
    assert "without opening the GPU" in owner.shell(*WITH_DRIVER, "computeai", *words, status=1).stdout
