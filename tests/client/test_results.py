"""`diff`, `get` and `tensorboard` on the cluster, and from a laptop."""

import subprocess

import pytest

from tests.cluster.fixtures import log_in
from tests.jobs.results.test_tensorboard import tensorboard
from tests.support import until

LOSS = "data/plugin/scalars/scalars?run=job&tag=loss&format=csv"


def read_places(user, address):
    lines = user.shell("curl", "-s", address.geturl() + LOSS).stdout.splitlines()
    return [int(line.split(",")[1]) for line in lines[1:]]


def test_from_a_laptop(laptop):
    laptop.run("--wait", "train.py", "--epochs", 2)
    laptop.write("extra.py", "width = 2\n")
    laptop("rerun", "job", "--name", "other", "--", "--lr", 2)
    found = laptop.json("diff", "job", "other")
    assert found["arguments"] == [{"name": "--lr", "a": None, "b": "2"}]
    assert [change["path"] for change in found["code"]] == ["extra.py"]

    assert laptop.json("get", "job")["copied"] == ["job-checkpoints/epoch_0.pt", "job-checkpoints/epoch_1.pt"]
    original = laptop.far.folder("checkpoints") / "epoch_1.pt"
    assert (laptop.project / "job/job-checkpoints/epoch_1.pt").read_bytes() == original.read_bytes()
    with tensorboard(laptop, "job") as (address, _):
        assert read_places(laptop, address) == [0, 1]


def test_another_user_of_the_login_node_cannot_open_tensorboard(alice, lab):
    bob = log_in(lab, "bob")
    alice.run("--wait", "train.py")
    with tensorboard(alice, "job") as (address, _):
        assert read_places(alice, address) == [0, 1, 2, 3]
        for path in ("", "data/runs", LOSS, f"{'0' * 48}/{LOSS}"):
            assert bob.shell("curl", "-s", "-w", "%{http_code}", f"http://{address.netloc}/{path}").stdout == "403"
        assert address.path.strip("/") not in bob.shell("ps", "-eww", "-o", "args").stdout
        sockets = bob.shell("ss", "-Hltne").stdout.splitlines()
        assert [line.split()[3] for line in sockets if f"uid:{alice.uid} " in line] == [address.netloc]


@pytest.mark.heavy
def test_a_cut_connection_does_not_end_a_copy(laptop, world):
    laptop.run("--wait", "sh", "-c", "head -c 400M /dev/urandom > big.bin")
    with laptop.start("computeai", "get", "job") as process:
        until(lambda: any(path.stat().st_size > 2**23 for path in laptop.project.rglob("*.part")))
        assert world.cut()
        assert process.wait() == 0 and "connecting again" in process.stderr.read()
    subprocess.run(["cmp", laptop.far.folder("work") / "big.bin", laptop.project / "job/big.bin"], check=True)
    assert not list(laptop.project.rglob("*.part"))
