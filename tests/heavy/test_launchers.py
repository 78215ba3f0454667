"""Each stack trains across two nodes, is preempted, and goes on."""

import pytest

from tests.support import CHECKOUT, causes

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]
# The first attempt waits at the end of its third epoch, so that the preemption meets it there.
HOLD = """
import builtins, os, time
def print(*words):
    builtins.print(*words)
    if str(words[0]).startswith("epoch 2") and os.environ["COMPUTEAI_ATTEMPT"] == "1" and "HOLD" in os.environ:
        time.sleep(600)
"""


def copy(user, name):
    text = (CHECKOUT / "examples" / name).read_text()
    user.write(name, HOLD * name.endswith(".py") + text.replace('.py 20"', '.py 6"'))


def interrupted(user, *argv):
    user.run("--env", "HOLD=1", "--partition", "spot", *argv)
    user.until_logged("epoch 2", timeout=400)  # DeepSpeed compiles first
    user.lab.preempt("n[1-4]")
    job = user.wait()
    assert causes(job) == ["preempted", "completed"] and job["warnings"] == []
    log = user.log("--attempt", 2)
    assert "resuming" in log and "epoch 0" not in log
    return job, next(line for line in log.splitlines() if line.startswith("final"))


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("--launcher tensorflow --gpus-per-node 2 tf_workers.py", "2 replicas"),
        ("--launcher mpi --ntasks 4 mpi_sgd.py", "4 ranks"),
        ("--env DS_ACCELERATOR=cpu deepspeed --num_gpus 1 deepspeed_zero.py", "2 ranks"),
        ("--ntasks 2 --env ACCELERATE_USE_CPU=true accelerate_loop.py", "2 ranks"),
    ],
    ids=["tensorflow", "mpi", "deepspeed", "accelerate"],
)
def test_it_ends_as_if_undisturbed(alice, python, line, size):
    copy(alice, line.split()[-1])
    argv = ("--nodes", 2, "--mem", "8G", "--python", python, *line.split(), 6)
    _, final = interrupted(alice, *argv)
    alice.run("--wait", *argv, name="calm")
    assert final.endswith(size) and final in alice.log(name="calm")
    if "deepspeed" in line:
        assert len(list(alice.folder("checkpoints").glob("global_step120/*zero_pp_rank_*"))) == 2


def test_parameter_servers_in_a_heterogeneous_job(alice, python):
    copy(alice, "tf_servers.py"), copy(alice, "tf_servers.toml")
    job, final = interrupted(alice, "--python", python, "tf_servers.toml")
    assert final == "final mean slope 1.00"
    assert [role["states"] for role in job["roles"]] == [["succeeded"], ["stopped"] * 2, ["stopped"]]
