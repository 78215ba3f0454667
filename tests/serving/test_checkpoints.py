"""A deployment moves between a job's checkpoints, and gives the answers of the one that was named."""

import json

import numpy
import pytest

from tests.serving.support import TENSORS, X, predict, serve
from tests.support import until

SCRIPT = """
    import os, torch
    for epoch in range(4):
        torch.save({"weight": torch.full((3, 4), float(epoch))}, f"{os.environ['CHECKPOINT_DIR']}/epoch_{epoch}.pt")
"""
LOADERS = """
    import torch
    def plain():
        return torch.nn.Linear(4, 3, bias=False)
    def negated(path):
        return lambda x: -x @ torch.load(path)["weight"].numpy().T
"""


def served_epoch(owner):
    return numpy.ravel(predict(owner)["y"])[0] / X[0].sum()


@pytest.mark.heavy
def test_updates_between_checkpoints_keep_the_deployments_own_loader(owner):
    owner.write("save.py", SCRIPT)
    owner.write("ld.py", LOADERS)
    owner.run("--wait", "save.py", name="net")
    until(lambda: owner.status("net")["model"])
    owner("models", "set", "net", "--loader", "ld:plain", *TENSORS)
    assert (serve(owner, "net@2")["model"], served_epoch(owner)) == ("net.epoch2@1", 2)

    notes = owner("deployments", "update", "vision", "net@1", "--loader", "ld:negated", "--wait").stderr
    assert "give net@epoch=1" in notes and served_epoch(owner) == -3
    notes = owner("deployments", "update", "vision", "net@epoch=1", "--wait").stderr
    assert "is the checkpoint epoch_1.pt" in notes and served_epoch(owner) == -1
    owner("deployments", "rollback", "vision", "--wait")
    assert served_epoch(owner) == -3


TRAINING = """
    import json, os, time, torch
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for epoch in range(4):
        for _ in range(3):
            optimizer.zero_grad()
            (net(torch.randn(5, 4)) - 1).square().mean().backward()
            optimizer.step()
        torch.save(net.state_dict(), f"{os.environ['CHECKPOINT_DIR']}/epoch_{epoch}.pt")
        with open(f"{os.environ['HOME']}/{epoch}.json", "w") as file:
            json.dump(net(torch.arange(8.0).reshape(2, 4)).tolist(), file)
    print("trained", flush=True)
    while not os.path.exists(os.environ["HOME"] + "/finish"):
        time.sleep(0.05)
"""


@pytest.mark.heavy
def test_a_checkpoint_that_was_added_too_early_gets_the_export(owner):
    del owner.environ["COMPUTEAI_EXPORT_SECONDS"]
    owner.write("fit.py", TRAINING)
    owner.run("fit.py", name="net")
    owner.until_logged("trained", name="net")
    assert not owner.json("models", "add", "net@2")["ready"]
    assert owner.json("models", "add", "net@2")["was_there"]
    (owner.home / "finish").touch()
    owner.wait("net")
    assert serve(owner, "net@2")["model"] == "net.epoch2@2"
    (answer,) = predict(owner).values()
    numpy.testing.assert_allclose(answer, json.loads((owner.home / "2.json").read_text()), atol=1e-5)
    assert owner.json("models", "add", "net@2")["was_there"]
