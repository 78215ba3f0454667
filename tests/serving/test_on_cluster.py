import json
from contextlib import contextmanager

import numpy
import pytest

from tests.models import WEIGHTS
from tests.serving.support import TENSORS, X, add_linear, connected, new_key, printed_curl, serve, show, with_triton
from tests.support import SCRIPTS, causes, until

TRAIN = """
import os, torch
net = torch.nn.Linear(4, 3)
x, optimizer = torch.arange(8.0).reshape(2, 4), torch.optim.SGD(net.parameters(), 0.01)
for epoch in range(5):
    net.zero_grad(), net(x).square().mean().backward(), optimizer.step()
torch.jit.trace(net, x).save(os.environ["JOB_OUTPUT_DIR"] + "/net.pt")
print(net(x).tolist())
"""


@contextmanager
def caller(user, url, key):
    script = user.write("caller.py", (SCRIPTS / "caller.py").read_text())
    with user.start(user.lab.python, script, url, key) as process:
        try:
            yield process
        finally:
            process.kill()  # one that hangs must fail the test, and not hold it


def test_train_serve_and_come_back_from_a_preemption(alice, bob, lab):
    # No Triton is configured, so NVIDIA's wheel is set up.
    alice.environ |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{lab.checkout}/.venv/wheels"}
    alice.write("fit.py", TRAIN)
    alice.run("--wait", "--python", lab.python, "fit.py", name="fit")
    expected = json.loads(alice.log(name="fit").splitlines()[-1])
    now = serve(alice, "fit", "--gpus", 1, *TENSORS, status=1)
    assert "torch cannot use the GPU" in alice("why", "vision").stdout.splitlines()[0]
    assert len(alice.wait(now["job"], "FAILED")["attempts"]) == 1
    assert list(alice.scratch.glob("*/*/tools/triton*")) and not list(alice.home.rglob("pytriton"))
    next(alice.scratch.glob("*/*/tools/triton*-any/lib/*/*/pytriton/*/bin/tritonserver")).unlink()  # A purge takes it.
    now = alice.json("deployments", "start", "vision", "--gpus", 0, "--wait")
    assert now["url"].startswith("https://") and printed_curl(alice)["outputs"]
    node = alice.status("vision")["attempts"][0]["nodes"]
    key = new_key(alice)
    with connected(alice) as url, caller(alice, url, key) as calls:

        def answer():
            return json.loads(next(line for line in calls.stdout if not line.startswith("error")))

        numpy.testing.assert_allclose(answer(), expected, rtol=1e-5)
        stranger = ["setpriv", f"--reuid={bob.uid}", f"--regid={bob.uid}", "--clear-groups"]
        host, port = f"node{node[1]}", now["url"].rpartition(":")[2]
        look = "find /dev/shm /tmp/computeai-* -user alice -readable; true"
        assert lab.admin(*stranger, "sh", "-c", look, host=host) == ""
        listening = [
            line.split()[3]
            for line in lab.admin("ss", "-Hltnp", host=host).splitlines()
            if "slurm" not in line and "srun" not in line
        ]
        assert listening == [f"0.0.0.0:{port}"]
        assert bob.shell("curl", "-s", now["url"].replace("https", "http"), status=None).returncode
        assert bob.shell("curl", "-sk", "-w", "%{http_code}", f"{now['url']}/v2/models/vision").stdout.endswith("401")
        lab.preempt(node)
        assert calls.stdout.readline().startswith("error")
        numpy.testing.assert_allclose(answer(), expected, rtol=1e-5)
    assert causes(alice.status("vision")) == ["preempted", None]
    alice("deployments", "stop", "vision")
    until(lambda: not lab.admin("squeue", "-h"))


def test_a_handover_loses_no_request(alice, lab):
    add_linear(with_triton(alice))
    serve(alice, "net", "--time", 1, "--replicas", 2, "--no-tls")
    key = new_key(alice)
    until(
        lambda: (
            alice.shell(
                "curl", "-sf", "-H", f"Authorization: Bearer {key}", show(alice)["url"] + "/v2", status=None
            ).stdout
        )
    )
    with connected(alice) as url, caller(alice, url, key) as calls:
        until(lambda: all(causes(task)[:1] == ["handed-over"] for task in alice.status("serve-vision")["tasks"]))
        now = show(alice)
        assert calls.communicate("")[0].splitlines() == [str((X @ WEIGHTS).tolist())]
    assert (now["state"], now["ready"], now["errors"]) == ("READY", 2, 0)
    alice("deployments", "stop", "vision")
    until(lambda: not lab.admin("squeue", "-h"), timeout=30)


def test_a_lost_node(alice, lab):
    add_linear(with_triton(alice))
    assert "--mem=4G" in alice("serve", "net", "--dry-run").stdout and alice.json("deployments") == []
    serve(alice, "net")
    lab.fail_node(alice.status("serve-vision")["attempts"][0]["nodes"])
    until(lambda: len(alice.status("serve-vision")["attempts"]) == 2 and show(alice)["state"] == "READY")
    assert alice.json("predict", "vision", "-i", alice.write("x.json", str(X.tolist()))) == {
        "y": (X @ WEIGHTS).tolist()
    }


@pytest.mark.heavy
def test_a_successor_that_fails_or_is_cancelled_is_replaced(alice, lab):
    code = f"""
        import os
        def load(path):
            assert os.environ["COMPUTEAI_ATTEMPT"] != "2" and not os.path.exists("{alice.home}/broken")
            return lambda x: x[:, :3]
        """
    alice.write("picky.py", code)
    add_linear(with_triton(alice))
    first = serve(alice, "net", "--time", 2, "--loader", "picky:load", "--python", lab.python)["slurm_ids"]
    until(lambda: causes(alice.status("serve-vision"))[1:] == ["crashed"])
    assert show(alice)["state"] == "READY"
    lab.admin("scontrol", "update", "PartitionName=gpu", "State=DOWN")
    try:
        lab.admin("scancel", until(lambda: lab.admin("squeue", "-h", "-t", "PENDING", "-o", "%A")))
        until(lambda: not lab.admin("squeue", "-h", "-t", "PENDING") or show(alice)["state"] != "READY")
        assert (
            show(alice)["state"] == "READY" and lab.admin("squeue", "-h", "-t", "RUNNING", "-o", "%A").split() == first
        )
    finally:
        lab.admin("scontrol", "update", "PartitionName=gpu", "State=UP")
    until(lambda: [*map(bool, causes(alice.status("serve-vision")))] == [True, True, False] and show(alice)["ready"])
    assert len(show(alice)["slurm_ids"]) == 3


@pytest.mark.heavy
def test_the_idle_clock_goes_on_from_job_to_job(alice):
    add_linear(with_triton(alice))
    serve(alice, "net", "--time", "25s", "--idle-timeout", "25s", "--sbatch=--nodelist=n3", "--sbatch=--exclusive")
    assert "idle" in until(lambda: (now := show(alice))["state"] == "STOPPED" and now)["summary"]
    assert causes(alice.status("serve-vision"))[0] == "time-limit"
    until(lambda: not alice.lab.admin("squeue", "-h"), timeout=30)
