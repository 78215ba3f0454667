"""Real PyTorch, across nodes."""

import re

import torch

from tests.support import CHECKOUT, causes, resumed_at


def example(user, name):
    user.write(name, (CHECKOUT / "examples" / name).read_bytes())
    return name


def final_weights(user, name):
    return torch.load(user.json("checkpoints", name)[-1]["path"])["model"]


def test_ddp_is_preempted_resumes_and_ends_with_the_same_weights(alice, lab):
    command = ["--nodes", 2, "--gpus-per-node", "a100:2", "--python", lab.python, "--env", "OMP_NUM_THREADS=1"]
    command += [example(alice, "ddp.py"), "--epochs", 40]
    alice.run(*command, name="alone")
    assert alice.wait("alone")["warnings"] == []
    alice.run(*command)
    alice.until_logged("epoch 3 ")
    lab.preempt("n2")
    job = alice.wait()
    assert causes(job) == ["preempted", "completed"] and 2 <= resumed_at(job)[1] < 39
    torch.testing.assert_close(final_weights(alice, "job"), final_weights(alice, "alone"), rtol=0, atol=0)
    assert alice.json("metrics", "job") == [row | {"job": "job"} for row in alice.json("metrics", "alone")]
    assert {row["host"] for row in alice.json("metrics", "job", "--usage")} == {"node1", "node2"}


def test_torchrun_starts_its_own_ranks(alice, lab):
    alice.write(
        "sum.py", "import torch.distributed as d; d.init_process_group('gloo'); print(f'of {d.get_world_size()}')"
    )
    alice.run(
        "--nodes", 2, "--gpus-per-node", 2, "--python", lab.python, "python", "-m", "torch.distributed.run", "sum.py"
    )
    assert alice.wait()["attempts"][0]["ranks"] == 2
    assert alice.log("--rank", 1).count("of 4") == 2


def test_an_unchanged_script_resumes_by_its_own_flag(alice, lab):
    options = ["--python", lab.python, "--env", "OMP_NUM_THREADS=1"]
    alice.run(*options, example(alice, "plain_torch.py"), "--epochs", 30)
    alice.until_logged("Epoch 4/")
    alice("requeue", "job")
    job = alice.wait()
    before, after = (re.findall(r"Epoch (\d+)/", alice.log("--attempt", attempt)) for attempt in (1, 2))
    assert int(before[-1]) <= int(after[0]) <= int(before[-1]) + 1
    assert [row["epoch"] for row in alice.json("metrics", "job")] == list(range(1, 31))
    assert job["warnings"] == [] and job["attempts"][1]["added"][0] == "--resume"
