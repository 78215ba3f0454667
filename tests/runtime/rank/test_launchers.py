"""Each stack trains across two nodes, is preempted, and goes on."""

import subprocess
from pathlib import Path

import pytest

from tests.runtime.rank.test_stop_signal import TRAINER
from tests.support import CHECKOUT, causes, until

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
        ("--env JAX_PLATFORMS=cpu jax_sgd.py", "2 processes"),
        ("--launcher ray --cpus-per-task 2 ray_actors.py", "2 nodes"),
    ],
    ids=["tensorflow", "mpi", "deepspeed", "accelerate", "jax", "ray"],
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


WAITS_WITH_RAY = """
import os, time, ray
dashboard = ray.init().dashboard_url
print("ready", os.environ["RAY_ADDRESS"], dashboard, os.environ["COMPUTEAI_RAY_FOLDER"], ray.cluster_resources()["CPU"])
while not os.path.exists("finish"):
    time.sleep(0.1)
"""


def test_two_rays_share_a_node_admit_no_stranger_and_leave_nothing(alice, bob, lab, python):
    options = ["--launcher", "ray", "--cpus-per-task", 2, "--mem", "4G", "--sbatch=--nodelist=n1", "--python", python]
    for name in ("a", "b"):
        alice.run(*options, alice.write("waits.py", WAITS_WITH_RAY), name=name)
    for name in ("a", "b"):
        alice.until_logged("ready", name=name, timeout=300)
    _, address, dashboard, folder, cpus = alice.log(name="a").splitlines()[-1].split()
    assert (cpus, Path(folder).stat().st_mode & 0o777) == ("2.0", 0o700)
    refused = bob.shell(python, "-m", "ray.scripts.scripts", "status", f"--address={address}", status=None)
    assert refused.returncode and "uthenticat" in refused.stdout + refused.stderr
    bob.host = "node1"
    assert bob.shell("curl", "-so/dev/null", "-w%{http_code}", f"http://{dashboard}/api/jobs/").stdout == "401"
    (alice.folder("work", "a") / "finish").touch()
    alice.wait("a")
    alice("cancel", "b")
    until(lambda: lab.admin("squeue", "-h") == "")
    pids = ",".join(map(str, lab.processes("node1")))
    assert "ray" not in subprocess.run(["ps", "-o", "args=", "-p", pids], capture_output=True, text=True).stdout
    assert not Path(folder).exists()


def test_a_script_that_starts_a_ray_of_its_own_is_told_the_launcher(alice, python):
    alice.write("own.py", "import ray\nray.init(num_cpus=1)")
    alice.run("--launcher", "ray", "--mem", "4G", "--python", python, "--wait", "own.py", status=1)
    assert "computeai resume job --launcher none --nodes 1" in alice("why", "job").stdout
    alice("resume", "job", "--launcher", "none", "--nodes", 1, "--wait")


def test_sigterm_reaches_a_ray_driver_behind_a_shell_script(alice, python):
    alice.write("trainer.py", TRAINER)
    alice.write("run.sh", "python trainer.py 1\necho finished\n")
    limits = ["--time", "60s", "--save-time", "10s", "--mem", "4G"]
    alice.run(*limits, "--launcher", "ray", "--python", python, "bash", "run.sh")
    assert alice.wait(state="FAILED")["cause"] == "time-limit"
    assert (alice.folder("work") / "saved").read_text() == "1"


OWN_RANKS = """
import lightning, torch

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, _):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

trainer = lightning.Trainer(accelerator="cpu", devices=2, num_nodes=NODES, max_epochs=1, enable_progress_bar=False)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(8, 2)))
print(f"world {trainer.world_size}\\n", end="")  # One write, since both ranks share the log.
"""


@pytest.mark.parametrize(("nodes", "probe"), [(1, "--probe"), (1, "--no-probe"), (2, "--probe")])
def test_lightning_starts_its_own_ranks(alice, python, nodes, probe):
    alice.write("own.py", OWN_RANKS.replace("NODES", str(nodes)))
    alice.run("--launcher", "none", "--nodes", nodes, "--mem", "4G", probe, "--python", python, "own.py")
    assert alice.wait()["warnings"] == []
    assert alice.log().count(f"world {2 * nodes}") == 2


@pytest.mark.parametrize(
    ("environment", "launcher", "seconds"),
    [("heavy", "accelerate launch", 8), ("old", "accelerate launch", 8), ("old", "torch.distributed.run", 33)],
)
def test_a_save_outlasts_the_launchers_own_patience(alice, lab, environment, launcher, seconds):
    python = f"{lab.checkout}/.venv-{environment}/bin/python"
    module = launcher.replace("accelerate launch", "accelerate.commands.launch")
    alice.write("trainer.py", TRAINER)
    limits = ["--time", f"{seconds + 45}s", "--save-time", f"{seconds + 2}s", "--mem", "4G"]
    alice.run(*limits, "--python", python, "python", "-m", module, "trainer.py", seconds)
    assert alice.wait(state="FAILED")["cause"] == "time-limit"
    assert (alice.folder("work") / "saved").read_text() == "1"


def test_an_actors_failed_gpu_is_laid_to_the_actors_node(alice, python):
    script = (CHECKOUT / "examples/ray_actors.py").read_text()
    fails = 'if os.environ["SLURMD_NODENAME"] == "n2":\n            raise RuntimeError("uncorrectable ECC error")'
    alice.write("actors.py", script.replace("errors = ", f"{fails}\n        errors = "))
    options = ["--nodes", 2, "--gpus-per-node", 1, "--launcher", "ray", "--sbatch=--exclude=n4", "--python", python]
    alice.run(*options, "actors.py", 2)
    assert causes(alice.wait()) == ["bad-node", "completed"]
    assert [one["node"] for one in alice.json("nodes")] == ["n2"]
