"""A member with a key calls another member's deployment."""

import json
import subprocess

import pytest

from tests.client.world import World
from tests.cluster.fixtures import log_in
from tests.cluster.lab import obstacle
from tests.cluster.teams.support import PROFILE, configured
from tests.serving.llm.conftest import TEXT, serve_scripted
from tests.serving.support import X, add_linear, body_of, connected, new_key, serve, show, with_triton
from tests.support import SCRIPTS, all_bytes, until

CLIENT = """
    import sys, numpy, computeai_hpc, tritonclient.grpc, tritonclient.http
    for protocol in ("http", "grpc"):
        client = computeai_hpc.triton_client(sys.argv[1], protocol=protocol)
        x = getattr(tritonclient, protocol).InferInput("x", [2, 4], "FP32")
        x.set_data_from_numpy(numpy.arange(8, dtype="float32").reshape(2, 4))
        print(client.infer(sys.argv[2], [x]).as_numpy("y").tolist())
    print(computeai_hpc.connect().deployment(sys.argv[1]).predict(numpy.arange(8).reshape(2, 4))["y"].tolist())
"""


def deploy(owner, name, *argv):
    add_linear(with_triton(owner, PROFILE.format(root=owner.lab.root)))
    serve(owner, "net", "--project", "vision", *argv, name=name)
    return new_key(owner, "--name", "alice", name=name)


def ask(user, url, key, name):
    """Return the status of one request, and the outputs if there are any."""
    words = ["-s", "-w", "\n%{http_code}", "-H", "@-", "-d", json.dumps(body_of()), f"{url}/v2/models/{name}/infer"]
    answer = user.shell("curl", *words, typed=f"Authorization: Bearer {key}" if key else "", status=None).stdout
    body, _, status = answer.rpartition("\n")
    return int(status), json.loads(body)["outputs"][0]["data"] if status == "200" else body


def predict(user, name, key, status=0):
    user.write("x.json", json.dumps(X.tolist()))
    return user("predict", name, "-i", "x.json", "--json", env={"COMPUTEAI_API_KEY": key}, status=status)


def test_a_member_calls_a_deployment_until_the_key_is_revoked(team):
    alice, bob, carol = team.alice, team.bob, team.carol
    key = deploy(bob, "wren")
    expected = predict(bob, "vision:wren", "").stdout
    assert predict(alice, "wren", key).stdout == expected
    assert "keys create wren" in predict(alice, "vision:wren", "", status=2).stderr
    assert "Unix group vision" in predict(carol, "vision:wren", key, status=2).stderr
    assert 'no deployment "wren"' in carol("connect", "wren", status=2).stderr
    settings = next(bob.home.rglob("deployment.json"))
    assert alice.shell("cat", settings, status=None).returncode
    shared = all_bytes(team.lab.root / "projects/vision/computeai/deployments").decode()
    private = [json.loads(settings.read_text())["secret"], key, next(settings.parent.glob("keys/*")).stem, "PRIVATE"]
    assert not [text for text in private if text in shared]

    with connected(alice, name="vision:wren@bob") as url:
        assert ask(alice, url, key, "wren")[0] == 200
        assert [ask(carol, url, other, "wren")[0] for other in ("", "cai-wrong")] == [401, 401]
        bob("keys", "revoke", "wren", "alice")
        until(lambda: ask(alice, url, key, "wren")[0] == 401, timeout=10)
    assert "answers 401" in predict(alice, "wren", key, status=2).stderr


@pytest.mark.heavy
def test_a_member_follows_a_requeued_job_to_another_node(team):
    alice, bob = team.alice, team.bob
    key = deploy(bob, "tern")
    with connected(alice, name="vision:tern") as url:
        first = ask(alice, url, key, "tern")
        assert first[0] == 200
        before = show(bob, "tern")
        node = bob.status("tern")["attempts"][0]["nodes"]
        team.lab.admin("scontrol", "update", f"NodeName={node}", "State=DRAIN", "Reason=test")
        team.lab.admin("scontrol", "requeue", before["slurm_ids"][0])
        until(lambda: ask(alice, url, key, "tern")[0] == 503)
        until(lambda: ask(alice, url, key, "tern") == first)
        assert show(bob, "tern")["url"] != before["url"]


@pytest.mark.heavy
def test_a_member_loses_no_request_to_successors_and_updates(team):
    alice, bob = team.alice, team.bob
    key = deploy(bob, "lark", "--time", 1)
    add_linear(bob, scale=2)
    with connected(alice, name="vision:lark") as url:
        answers = []

        def ask_until(condition):
            until(lambda: answers.append(ask(alice, url, key, "lark")) or condition())

        first = show(bob, "lark")["url"]
        ask_until(lambda: [server["url"] for server in show(bob, "lark")["servers"]].count(first) == 0)
        bob("deployments", "update", "lark", "net@2", "--mem", "2G", "--time", 10)
        ask_until(lambda: {server["model"] for server in show(bob, "lark")["servers"]} == {"net@2"})
        ask_until(lambda: True)
        assert {status for status, _ in answers} == {200} and answers[0] != answers[-1]

        bob("deployments", "stop", "lark")
        until(lambda: "no server that is ready" in ask(alice, url, key, "lark")[1])
        assert "bob can see which" in predict(alice, "lark", key, status=1).stderr
        bob("deployments", "start", "lark", "--no-tls", "--wait")
        assert ask(alice, url, key, "lark")[0] == 503
        assert "update lark --tls" in alice("connect", "lark", status=2).stderr
        bob("deployments", "update", "lark", "--tls", "--wait")
        until(lambda: ask(alice, url, key, "lark") == answers[-1])


@pytest.mark.heavy
def test_a_member_chats(team):
    alice, bob = team.alice, team.bob
    provider = bob.write("provider.py", (SCRIPTS / "provider.py").read_text())
    engine = f'[engines.scripted]\ncommand = ["{team.lab.python}", "{provider}", "{{port}}"]\nformats = ["gguf"]'
    bob.configure(PROFILE.format(root=team.lab.root) + engine)
    serve_scripted(bob, "--project", "vision", name="owl")
    made = bob("keys", "create", "owl", "--name", "alice")
    assert "computeai connect vision:owl@bob" in made.stderr
    with_key = {"COMPUTEAI_API_KEY": made.stdout}
    assert alice("chat", "vision:owl", "Hi", env=with_key).stdout.strip() == TEXT
    assert "computeai chat vision:owl" in predict(alice, "vision:owl", made.stdout, status=2).stderr
    assert "needs a key" in alice("chat", "owl", "Hi", status=2).stderr
    bob("keys", "revoke", "owl", "alice")
    until(lambda: "not one of this deployment's" in alice("chat", "owl", "Hi", env=with_key, status=None).stderr)


@pytest.mark.heavy
@pytest.mark.cluster
def test_a_member_calls_from_a_laptop():
    if reason := obstacle():
        pytest.skip(reason)
    with World() as world:
        world.admin("sacctmgr", "-i", "add", "account", "vision")
        world.admin("sacctmgr", "-i", "add", "user", "bob", "account=vision")
        subprocess.run(["install", "-d", "-m", "2770", "-g", "61100", world.root / "projects/vision"], check=True)
        laptop = world.newcomer()
        configured(laptop.far)
        laptop.add()
        bob = log_in(world, "bob")
        key = deploy(bob, "kite")
        expected = predict(bob, "kite", "").stdout
        assert predict(laptop, "vision:kite", key).stdout == expected
        laptop.write("call.py", CLIENT)
        called = laptop.shell(
            world.tool / "bin/python", "call.py", "vision:kite", "kite", env={"COMPUTEAI_API_KEY": key}
        )
        assert list(map(json.loads, called.stdout.splitlines())) == [json.loads(expected)["y"]] * 3
        with connected(laptop, name="vision:kite") as url:
            first = ask(laptop, url, key, "kite")
            world.preempt(bob.status("kite")["attempts"][0]["nodes"])
            until(lambda: ask(laptop, url, key, "kite")[0] == 503)
            until(lambda: ask(laptop, url, key, "kite") == first)
            assert first[0] == 200
        assert key.encode() not in all_bytes(laptop.far.home.parent)
        world.kill(world.processes("laptop"))
