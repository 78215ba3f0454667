"""What needs a real GPU. `make test-gpu` runs these as local processes, on a machine that has one."""

import json
import subprocess

import pytest

from computeai_hpc.runtime.supervisor import node_faults
from computeai_hpc.storage.workspace.records import RankExit
from tests.serving.support import predict, with_triton
from tests.support import CHECKOUT, causes, until

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
PYTHON = CHECKOUT / ".venv-heavy/bin/python"
ON_THE_GPU = ("--gpus", 1, "--python", PYTHON, "--env", "CUBLAS_WORKSPACE_CONFIG=:4096:8")

# It saves nothing itself, and its dropout draws from the GPU's random numbers.
LIGHTNING = """
import hashlib, time, lightning, torch

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.Linear(32, 1))

    def training_step(self, batch, _):
        time.sleep(0.05)
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

lightning.seed_everything(0)
net = Net()
trainer = lightning.Trainer(accelerator="cuda", max_epochs=4, deterministic=True, enable_checkpointing=False)
trainer.fit(net, torch.utils.data.DataLoader(torch.randn(400, 8), batch_size=8, shuffle=True))
print("final weights", hashlib.sha256(repr([p.tolist() for p in net.parameters()]).encode()).hexdigest())
"""
BUSY = """
import os, torch
held = torch.ones(2**28, device="cuda")
square = torch.ones(4096, 4096, device="cuda")
print("busy")
while not os.path.exists("finish"):
    (square @ square).sum().item()
"""
# It answers with 1 more if it runs on a GPU.
LOADER = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + float(x.is_cuda)

def load(path):
    net = Net(2, 1, bias=False)
    net.load_state_dict(torch.load(path))
    return net
"""


def final_weights(user, name):
    return next(line for line in user.log(name=name).splitlines() if line.startswith("final weights"))


def test_nccl_training_through_an_interruption(user):
    script = user.write("ddp.py", (CHECKOUT / "examples/ddp.py").read_text())
    arguments = (*ON_THE_GPU, "--env", "NCCL_DEBUG=VERSION", script, "--epochs", 60)
    user.run("--wait", *arguments, name="calm")
    user.run(*arguments)
    user.until_logged("epoch 3")
    user("requeue", "job")
    assert causes(user.wait()) == ["requeued", "completed"]
    assert "NCCL version" in user.log() and "resuming" in user.log("--attempt", 2)
    assert final_weights(user, "job") == final_weights(user, "calm")


def test_the_probe_resumes_a_loop_with_the_gpus_random_numbers(user):
    script = user.write("lit.py", LIGHTNING)
    user.run("--wait", *ON_THE_GPU, script, name="calm")
    job = user.run("--wait", "--drill", *ON_THE_GPU, script)
    assert causes(job) == ["drill", "completed"] and job["attempts"][1]["loaded"]
    assert final_weights(user, "job") == final_weights(user, "calm")


def test_running_out_of_the_gpus_memory(user):
    job = user.run("--wait", *ON_THE_GPU, "python", "-c", "import torch; torch.empty(2**40, device='cuda')", status=1)
    assert job["cause"] == "gpu-out-of-memory" and "batch size" in job["next"]


def test_a_device_assert_is_the_scripts_fault_and_not_the_nodes(user):
    script = "import torch; torch.ones(2, device='cuda')[torch.tensor([9], device='cuda')].item()"
    job = user.run("--wait", *ON_THE_GPU, "python", "-c", script, status=1)
    tail = user.log()
    assert job["cause"] == "crashed" and "device-side assert" in tail
    assert node_faults.find_in_output(RankExit(rank=0, host="", code=1, tail=tail), "", has_gpus=True) is None


def test_the_gpus_use_is_sampled(user):
    user.run(*ON_THE_GPU, user.write("busy.py", BUSY))
    user.until_logged("busy")
    samples = user.folder("job") / "tasks/0/attempts/1/usage-0.jsonl"

    def is_busy():
        rows = map(json.loads, samples.read_text().split() if samples.exists() else ())
        return any(row.get("gpu_percent", 0) > 50 and row["gpu_memory"] > 2**30 for row in rows)

    until(is_busy)
    (user.folder("work") / "finish").touch()
    user.wait()


def test_a_model_is_served_from_the_gpu(user):
    with_triton(user)
    user.write("net.py", LOADER)
    save = "import torch; torch.save({'weight': torch.tensor([[2.0, 3.0]])}, 'net.pt')"
    subprocess.run([PYTHON, "-c", save], cwd=user.project, check=True)
    tensors = ("--input-tensor", "x:float32:-1,2", "--output-tensor", "y:float32:-1,1")
    user("models", "add", "net.pt", "--name", "net", "--loader", "net:load", *tensors)
    user("serve", "net", "--gpus", 1, "--python", PYTHON, "--wait")
    assert predict(user, [[1, 1]], name="net") == {"y": [[6.0]]}
