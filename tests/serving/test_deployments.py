"""A deployment's life, as local processes."""

import json
import os
import signal
import ssl
import subprocess

import numpy
import pytest
import torch

from computeai_hpc.serving.gateway.triton.start_command import wheel_server
from tests.models import WEIGHTS, linear_onnx
from tests.serving.support import (
    TENSORS,
    X,
    add_linear,
    call,
    connected,
    infer,
    new_key,
    predict,
    printed_curl,
    serve,
    show,
    steady_load,
    stock,
)
from tests.support import CHECKOUT, until

FIRST = float((X @ WEIGHTS)[0, 0])


def test_updates_and_rollbacks_lose_no_request(owner):
    add_linear(owner)
    serve(owner, "net", "--replicas", 2)
    key = new_key(owner)
    until(lambda: (now := show(owner))["ready"] == 2 and all(call(s["url"], key)[0] == 200 for s in now["servers"]))
    with connected(owner) as url, steady_load(url, key) as answers:

        def all_give(value):
            until(lambda: all(own[-9:] == [value] * 9 for own in answers.values()))

        all_give(FIRST)
        add_linear(owner, 2)
        assert owner.json("deployments", "update", "vision", "--wait")["model"] == "net@2"
        all_give(2 * FIRST)
        assert "in use by serve-vision" in owner("models", "rm", "net@2", "-y", status=2).stderr
        broken = linear_onnx()
        broken.graph.node[0].op_type = "NoSuchOp"
        owner.write("broken.onnx", broken.SerializeToString())
        now = owner.json("deployments", "update", "vision", "broken.onnx", "--wait", status=1)
        assert (now["state"], now["model"]) == ("READY", "net@2") and "NoSuchOp" in now["problem"]
        assert owner.json("deployments", "rollback", "vision", "--wait")["model"] == "net@1"
        all_give(FIRST)
    assert {value for own in answers.values() for value in own} == {FIRST, 2 * FIRST}
    records = list(owner.home.parent.rglob("servers/*.json"))
    assert len(records) == 2 and all(json.loads(path.read_text())["tally"]["requests"] > 20 for path in records)


def test_a_model_that_cannot_load_fails_once_with_the_reason(owner):
    owner.write("net.py", "def load(path):\n    raise KeyError('no such layer')")
    torch.save({"w": torch.zeros(1)}, owner.project / "w.pt")
    assert "--loader" in owner("serve", "w.pt", *TENSORS, status=2).stderr
    now = serve(owner, "w", *TENSORS, "--loader", "net:load", status=1)
    assert now["state"] == "FAILED" and "no such layer" in now["problem"]
    assert len(owner.wait(now["job"], "FAILED")["attempts"]) == 1
    owner.write("net.py", "def load(path):\n    return lambda x: x")
    assert (
        "said to have shape [-1, 3], but the model gives [1, 4]"
        in serve(owner, "w", *TENSORS, "--loader", "net:load", status=1)["problem"]
    )


def test_503_while_starting_and_a_restart_after_a_crash(owner):
    gate, pid = owner.project / "gate", owner.project / "pid"
    owner.write(
        "net.py",
        f"""
        import os, time
        def load(path):
            open("{pid}", "w").write(str(os.getpgid(0)))
            while not os.path.exists("{gate}"):
                time.sleep(0.05)
            return lambda x: x[:, :3]
        """,
    )
    owner("serve", owner.write("w.bin", "w"), "--name", "vision", *TENSORS, "--loader", "net:load")
    key = new_key(owner)
    url = until(lambda: show(owner)["servers"])[0]["url"]
    status, _, headers = until(lambda: (answer := call(url, key))[0] != 401 and answer)
    assert (status, headers["Retry-After"], show(owner)["state"]) == (503, "2", "STARTING")
    gate.touch()
    until(lambda: call(url, key)[0] == 200)
    first = pid.read_text()
    os.kill(int(first), signal.SIGKILL)
    until(lambda: pid.read_text() not in ("", first) and call(url, key)[0] == 200)


def test_idle_timeout_start_and_a_new_deployment_under_the_name(owner):
    add_linear(owner)
    serve(owner, "net", "--idle-timeout", "8s")
    key = new_key(owner)
    assert "deployments update" in owner("serve", "net", "--name", "vision", status=2).stderr
    assert "idle" in until(lambda: (now := show(owner))["state"] == "STOPPED" and now)["summary"]
    assert call(owner.json("deployments", "start", "vision", "--wait")["url"], key)[0] == 200
    assert owner.json("deployments", "stop", "vision")["state"] == "STOPPED"
    owner("deployments", "rm", "vision", "--yes")
    assert call(serve(owner, "net", "--total-time", "20s")["url"], key)[0] == 401
    assert "total time" in until(lambda: (now := show(owner))["state"] == "STOPPED" and now)["summary"]
    owner("deployments", "rm", "vision", "-y")
    assert owner.json("deployments") == []


@pytest.mark.filterwarnings("ignore")
def test_torch_formats(owner):
    net, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout()).eval(), torch.from_numpy(X)
    torch.jit.trace(net, x).save(owner.project / "traced.pt")
    torch.export.save(
        torch.export.export(net, (x,), dynamic_shapes=({0: torch.export.Dim("n")},)), owner.project / "a.pt2"
    )
    torch.save(
        {"model": {f"module.{name}": value for name, value in net.state_dict().items()}}, owner.project / "w.pth"
    )
    owner.write(
        "model.py", "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(4, 3), nn.Dropout())"
    )
    assert "needs torch" in owner("serve", "a.pt2", "--python", "/usr/bin/python3", status=2).stderr
    serve(owner, "traced.pt", *TENSORS)
    for argv in (None, ["a"], ["w.pth", *TENSORS, "--loader", "model:build"]):
        if argv:
            owner("deployments", "update", "vision", *argv, "--wait")
        numpy.testing.assert_allclose(*predict(owner).values(), net(x).detach(), rtol=1e-5)


def test_strings_scalars_and_a_fixed_batch(owner):
    owner.write(
        "net.py",
        "load = lambda path: lambda ts: {'n': [*map(len, ts)], 'up': [*map(str.upper, ts)]}",
    )
    tensors = ("--input-tensor", "text:string:-1", "--output-tensor", "up:string:-1", "--output-tensor", "n:int64:-1")
    serve(owner, owner.write("w.bin", "w"), *tensors, "--loader", "net:load")
    assert predict(owner, ["é", 'ab"c']) == {"up": [["É"], ['AB"C']], "n": [[1], [4]]}
    assert printed_curl(owner)["outputs"] and show(owner)["max_batch_size"] == 32
    url, key = show(owner)["url"], new_key(owner)
    assert call(url, key, {"text": "abc"}, "/v2/models/vision/generate")[1]["up"] == "ABC"
    with connected(owner) as local:
        curl = ("curl", "-sf", "-H", f"Authorization: Bearer {key}", "-d", '{"text": "abc"}')
        events = owner.shell(*curl, f"{local}/v2/models/vision/generate_stream").stdout
    assert json.loads(events.removeprefix("data: "))["up"] == "ABC"
    owner.write("one.onnx", linear_onnx(batch=1).SerializeToString())
    assert owner.json("deployments", "update", "vision", "one.onnx", "--wait")["max_batch_size"] == 0
    assert predict(owner) == {"y": (X @ WEIGHTS).tolist()}


def test_a_repository_is_taken_as_it_is(owner):
    tensors = "".join(
        f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: [-1, 4] }}\n'
        for side, name in (("input", "x"), ("output", "y"))
    )
    owner.write("repo/double/config.pbtxt", f'backend: "python"\n{tensors}')
    owner.write(
        "repo/double/1/model.py",
        """
        import triton_python_backend_utils as u
        class TritonPythonModel:
            def execute(self, requests):
                doubled = (2 * u.get_input_tensor_by_name(r, "x").as_numpy() for r in requests)
                return [u.InferenceResponse([u.Tensor("y", y)]) for y in doubled]
        """,
    )
    assert "config.pbtxt" in owner("serve", "repo", "--instances", 2, status=2).stderr
    url, key = serve(owner, "repo")["url"], new_key(owner)
    until(lambda: call(url, key)[0] == 200)
    for protocol, model in (("http", "double"), ("grpc", "vision")):
        assert (infer(stock(url, protocol), key, model=model) == 2 * X).all()


@pytest.mark.parametrize("whose", ["own", "site"])
def test_tls(owner, whose):
    add_linear(owner)
    if whose == "site":
        make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=node -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            [*make.split(), "-keyout", "a.key", "-out", "a.pem"], cwd=owner.home, check=True, capture_output=True
        )
        owner.configure(f'triton = "{CHECKOUT}/.venv/triton"\ntls_certificate = "~/a.pem"\ntls_key = "~/a.key"')
    now, key = serve(owner, "net", *["--tls"] * (whose == "own")), new_key(owner)
    authority = now["ca_certificate"] or str(owner.home / "a.pem")
    assert now["url"].startswith("https://")
    until(lambda: call(now["url"], key, context=ssl.create_default_context(cafile=authority))[0] == 200)
    assert (infer(stock(now["url"], "grpc", ssl=True, root_certificates=authority), key) == X @ WEIGHTS).all()
    with connected(owner) as url:
        assert all((infer(stock(url, protocol), key) == X @ WEIGHTS).all() for protocol in ("http", "grpc"))
    owner.environ["CURL_CA_BUNDLE"] = str(owner.home / "a.pem")  # A site's certificate is one that its hosts trust.
    assert printed_curl(owner)["outputs"]
    with pytest.raises(OSError):
        call(now["url"].replace("https", "http"), key)


@pytest.mark.parametrize(
    "argv",
    [
        ("--name", "a/b"),
        ("--replicas", 0),
        ("--queue-delay", "5"),
        ("--idle-timeout", "soon"),
        ("--max-request-size", "9G"),
        ("--instances", -1),
    ],
)
def test_bad_options_change_nothing(owner, argv):
    add_linear(owner)
    assert str(argv[1]) in owner("serve", "net", *argv, status=2).stderr
    assert owner.json("deployments") == owner.json("jobs") == []


def test_a_triton_on_the_path(user):
    home = CHECKOUT / ".venv/triton"
    user.environ["PATH"] = f"{home}/bin:{wheel_server(home)}/bin:{user.environ['PATH']}"
    add_linear(user)
    serve(user, "net")
    assert predict(user) == {"y": (X @ WEIGHTS).tolist()} and not list(user.home.rglob("nvidia-pytriton*"))


def test_what_serves_is_never_another_model_unasked(owner):
    owner.write(
        "picky.py",
        f"""
        import os
        def once(path):
            os.mkdir("{owner.home}/taken")
            return lambda x: x[:, :3]
        def strict(path):
            assert not os.path.exists("{owner.home}/broken"), "it is broken"
            return lambda x: {{"other": x, "y": x[:, 1:] if x[0, 3] == 3 else None}}
        """,
    )
    add_linear(owner)
    serve(owner, "net", "--replicas", 2)
    until(lambda: show(owner)["ready"] == 2)
    update = ("deployments", "update", "vision", "--wait")
    owner(*update, "--loader", "picky:once", status=None)
    assert "FileExistsError" in until(lambda: not (now := show(owner))["updating_to"] and now["problem"])
    assert predict(owner, X.tolist() * 64) == {"y": (X @ WEIGHTS).tolist() * 64}
    assert "--example" in owner.json(*update, "--loader", "picky:strict", status=1)["problem"]
    owner(*update, "--loader", "picky:strict", "--example", owner.write("one.json", "[0, 1, 2, 3]"))
    owner(*update, "--max-batch-size", 8)
    assert predict(owner) == {"y": X[:, 1:].tolist()}
    owner("deployments", "stop", "vision")
    (owner.home / "broken").touch()
    assert "it is broken" in owner.json("deployments", "start", "vision", "--wait", status=1)["problem"]
