"""`computeai infer` through Slurm's interruptions."""

import pytest

from tests.cluster.test_sites import on_the_nodes
from tests.recipes.inference.support import add_texts, add_words, expect, read_results
from tests.support import causes, until

TEXTS = [f"row {number}" for number in range(400)]


def submit(user, texts, *options):
    add_texts(user, texts)
    add_words(user)
    variables = [f"--env={name}={user.home}/{name}" for name in ("GATE", "CALLS")]
    python = f"{user.lab.tool}/bin/python" if user.lab else "python"
    user("infer", "words", "--data", "texts", "--name", "out", "--python", python, *variables, *options)


def test_shards_through_a_preemption(alice):
    texts = [*TEXTS[:360], "wait", *TEXTS[360:]]
    submit(alice, texts, "--shards", "2", "--partition", "spot", "-c", "1", "--mem", "500M")
    until(lambda: alice.status("out")["progress"]["done"] > 200 and alice.status("out/0")["state"] == "COMPLETED")
    until(lambda: "|row 359" in (alice.home / "CALLS").read_text())
    assert " left" in alice("status", "out").stdout
    assert "out" not in alice("data", "list").stdout
    waiting = alice.status("out/1")
    alice.lab.preempt(waiting["attempts"][0]["nodes"])
    until(lambda: causes(alice.status("out/1"))[0])
    (alice.home / "GATE").touch()
    job = alice.wait("out")
    assert causes(job["tasks"][1]) == ["preempted", "completed"]
    assert (job["warnings"], job["progress"]["dataset"]) == ([], "out@1")
    assert read_results(alice) == expect(texts)
    calls = (alice.home / "CALLS").read_text().replace("\n", "|").split("|")
    assert {calls.count(text) for text in texts[16:]} == {1}


@pytest.mark.heavy
def test_slices_go_on_while_rows_are_answered(user):
    submit(user, TEXTS, "--batch-size", "1", "--env", "PAUSE=0.04", "--time", "8s", "--total-time", "200s")
    assert "time-limit" in causes(user.wait("out"))
    assert read_results(user) == expect(TEXTS)


@pytest.mark.heavy
def test_a_dead_node_and_a_read_only_home_over_nfs(own_cluster):
    alice = own_cluster(accounting=False, nfs=True)
    texts = [*TEXTS[:360], "wait", *TEXTS[360:]]
    add_texts(alice, texts)
    add_words(alice)
    on_the_nodes(alice.lab, "mount", "--bind", "-o", "ro", alice.home, alice.home)
    variables = [f"--env={name}={alice.scratch}/{name}" for name in ("GATE", "CALLS")]
    options = ("--python", f"{alice.lab.tool}/bin/python", "--shards", "3", "-c", "1", "--mem", "500M")
    alice("infer", "words", "--data", "texts", "--name", "out", *options, *variables)
    until(lambda: "row 330" in (alice.scratch / "CALLS").read_text())
    alice.lab.fail_node(alice.status("out/2")["attempts"][0]["nodes"])
    (alice.scratch / "GATE").touch()
    assert causes(alice.wait("out")["tasks"][2]) == ["node-failure", "completed"]
    until(lambda: alice.status("out")["progress"]["dataset"])
    assert alice.status("out")["warnings"] == []
    assert read_results(alice) == expect(texts)
