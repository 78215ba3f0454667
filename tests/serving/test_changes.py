"""A deployment's resources change, as local processes."""

import json
import os
import shutil
import signal

import pytest

from tests.models import WEIGHTS
from tests.serving.llm.conftest import ENGINE, serve_scripted
from tests.serving.support import (
    TENSORS,
    X,
    add_linear,
    call,
    connected,
    new_key,
    predict,
    printed_curl,
    serve,
    show,
    steady_load,
)
from tests.support import causes, until

# Only one of them fits at a time.
LARGE = """
import fcntl
def load(path):
    load.held = open("{folder}/memory", "w")
    try:
        fcntl.flock(load.held, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        raise MemoryError from None
    return lambda x: {factor} * x[:, :3]
"""


def active_jobs(user):
    return [job["name"] for job in user.json("jobs", "--active")]


def test_replicas_change_with_no_request_lost(owner):
    add_linear(owner)
    serve(owner, "net")
    key = new_key(owner)
    add_linear(owner, 2)
    with connected(owner) as url, steady_load(url, key) as answers:
        now = owner.json("deployments", "update", "vision", "--replicas", 2, "--wait")
        assert (now["replicas"], now["model"], now["job"]) == (2, "net@1", "serve-vision-2")
        until(lambda: show(owner)["ready"] == 2 and active_jobs(owner) == ["serve-vision-2"])
        assert "is ready" in owner.log(name="vision/1")
        assert "in use by serve-vision-2" in owner("models", "rm", "net@1", "-y", status=2).stderr
        assert owner.json("deployments", "rollback", "vision", "--wait")["replicas"] == 1
        until(lambda: active_jobs(owner) == ["serve-vision-3"])
    assert {value for own in answers.values() for value in own} == {float((X @ WEIGHTS)[0, 0])}
    owner("deployments", "stop", "vision")
    owner("deployments", "update", "vision", "--replicas", 2, "--idle-timeout", "1h")
    assert active_jobs(owner) == []
    now = owner.json("deployments", "start", "vision", "--wait")
    assert (now["replicas"], now["idle_timeout"]) == (2, 3600) and call(now["url"], key)[0] == 200
    owner("deployments", "stop", "vision")
    owner("deployments", "rm", "vision", "-y")
    assert owner.json("jobs") == []


def test_it_starts_again_with_its_keys_after_scratch_is_purged(owner):
    add_linear(owner)
    serve(owner, "net", "--replicas", 2)
    key = new_key(owner)
    owner("deployments", "stop", "vision")
    until(lambda: all(causes(task)[-1] for task in owner.status("vision")["tasks"] if task["attempts"]))
    until(lambda: shutil.rmtree(owner.scratch / "computeai", ignore_errors=True) or not any(owner.scratch.iterdir()))
    now = owner.json("deployments", "start", "vision", "--wait")
    assert now["replicas"] == 2 and call(now["url"], key)[0] == 200


def test_with_no_queue_a_model_that_does_not_fit_beside_the_old_takes_its_place(owner):
    owner.write("net.py", LARGE.format(folder=owner.home, factor=1))
    serve(owner, owner.write("w.bin", "w"), *TENSORS, "--loader", "net:load")
    for factor, status in ((2, 0), ("missing", 1)):
        owner.write("net.py", LARGE.format(folder=owner.home, factor=factor))
        owner("deployments", "update", "vision", "--loader", "net:load", "--wait", status=status)
        assert predict(owner) == {"y": (2 * X[:, :3]).tolist()}


def test_a_name_that_is_a_job_and_a_deployment(owner):
    owner.run("--wait", "echo", "trained", name="vision")
    add_linear(owner)
    serve(owner, "net")
    for command in ("logs", "why"):
        told = owner(command, "vision")
        assert "both a job and a deployment" in told.stderr and "serve-vision" not in told.stdout
        assert owner(*told.stderr.partition("computeai ")[2].split()).stderr == ""
    assert owner.log(name="vision") == "trained\n"


def test_an_engine_keeps_its_price_and_takes_new_arguments(user):
    user.configure(ENGINE)
    serve_scripted(user, "--price-out", 1000)
    (listed,) = user.home.rglob("catalogue/models/tiny/1.json")
    user.write(listed, json.dumps(json.loads(listed.read_text()) | {"price": {"output": 1}}))
    user("deployments", "stop", "own")
    user("deployments", "start", "own", "--wait", "--", "--own-flag")
    newest = json.loads(max(user.home.rglob("revisions/*.json")).read_text())
    assert newest["price"]["output"] == 1000 and newest["command"]["words"][-1] == "--own-flag"


PICKY = """
import os, time
good = lambda path: lambda x: x[:, :3]
def late(path):
    if os.environ["COMPUTEAI_TASK"] == "1":
        while not os.path.exists("{folder}/go"):
            time.sleep(0.05)
        raise ValueError("not on this node")
    return lambda x: 2 * x[:, :3]
"""


def test_a_new_job_that_fails_on_one_replica_changes_nothing(owner):
    owner.write("net.py", PICKY.format(folder=owner.home))
    serve(owner, owner.write("w.bin", "w"), *TENSORS, "--loader", "net:good", "--tls")
    owner("deployments", "update", "vision", "--loader", "net:late", "--replicas", 2, "--no-tls")
    until(lambda: [server["state"] for server in show(owner)["servers"]].count("ready") == 2)
    (owner.home / "go").touch()
    until(lambda: active_jobs(owner) == ["serve-vision"])
    assert predict(owner, X.tolist() * 64) == {"y": X[:, :3].tolist() * 64}
    assert "not on this node" in (told := owner("why", "vision").stdout) and "serve-vision-2" in told
    owner("deployments", "stop", "vision")
    now = owner.json("deployments", "start", "vision", "--wait")
    assert (now["url"][:5], now["replicas"], now["warnings"]) == ("https", 1, []) and printed_curl(owner)["outputs"]
    assert owner.json("deployments", "update", "vision", "--no-tls", "--wait")["url"][:5] == "http:"
    assert owner.json("deployments", "rollback", "vision", "--wait")["url"][:5] == "https"


def test_a_start_with_other_resources_that_fails_is_reported_as_that(owner):
    add_linear(owner)
    serve(owner, "net")
    owner("deployments", "stop", "vision")
    assert owner.json("deployments", "start", "vision", "--gpus", 1, "--wait", status=1)["state"] == "FAILED"
    assert "onnxruntime cannot use the GPU" in owner("why", "vision").stdout.splitlines()[0]
    assert owner.json("deployments", "start", "vision", "--gpus", 0, "--wait")["warnings"] == []


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (("start", "--wait"), "READY"),
        (("rm", "-y"), "Removed demo"),
        (("update", "--idle-timeout", "1h"), "takes effect with: computeai deployments start"),
    ],
)
def test_a_failed_deployment_can_be_changed_before_its_job_has_ended(user, command, expected):
    server = 'until [ -e go ]; do sleep 0.1; done; [ -e mended ] && exec python3 -m http.server "$0"'
    user("serve", "--name", "demo", "--health", "/", "--", "sh", "-c", server, "{port}")
    user.until_logged("loading", name="serve-demo")
    requests = user.folder("job", "serve-demo") / "requests"
    supervisor = json.loads((requests / "1.receipt.json").read_text())["processes"][0]["pid"]
    os.kill(supervisor, signal.SIGSTOP)
    try:
        user.write("go")
        until(lambda: show(user, "demo")["state"] == "FAILED")
        assert active_jobs(user) == ["serve-demo"]
        user.write("mended")
        change = user.start("computeai", "deployments", *command, "demo")
        until(lambda: change.poll() is not None or (requests / "2.json").exists())
    finally:
        os.kill(supervisor, signal.SIGCONT)
    said = "".join(change.communicate())
    assert change.returncode == 0 and expected in said, said
