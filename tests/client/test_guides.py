"""The guides' examples, as they are printed, but for the host's name."""

from tests.guides import enter, lines, newest


def test_a_laptop(newcomer, world):
    add, run = lines("laptop")
    enter(newcomer, add.replace("me@login.example.org", f"alice@cluster --host-key {world.fingerprint()}"), run)
    assert newcomer.far.wait(newest(newcomer))["state"] == "COMPLETED"


def test_shells(laptop):
    new, inside, on_a_node, for_ssh = lines("notebooks", 1)
    assert "gpus=0." in enter(laptop, new, typed="echo gpus=$CUDA_VISIBLE_DEVICES.")
    laptop.run("--nodes", 4, "sh", "-c", "echo up; sleep 600", name="resnet")
    laptop.far.until_logged("up", rank=1, name="resnet")
    assert "rank=0." in enter(laptop, inside, typed="echo rank=$RANK.")
    assert enter(laptop, on_a_node.replace("nvidia-smi", "hostname")) == "node2\n"
    enter(laptop, for_ssh)
    assert "ProxyCommand" in (laptop.home / ".ssh/config").read_text()
