"""Real PyTorch for CPUs, on a machine that seems to have NVIDIA's driver."""

import sys

import pytest

TRAIN = """
import torch
model = torch.nn.Linear(1, 1).to("cuda" if torch.cuda.is_available() else "cpu")
for step in range(3):
    torch.optim.SGD(model.parameters()).step()
    print("stepped")
"""
_NEW_DEV = """
mount --rbind /dev /mnt && mount -t tmpfs dev /dev && ln -s /mnt/* /dev && touch /dev/nvidiactl && exec "$@"
"""
WITH_DRIVER = ("unshare", "-Urm", "sh", "-c", _NEW_DEV.strip(), "sh")


@pytest.mark.parametrize(
    ("options", "state"),
    [(["--gpus=1"], "FAILED"), (["--gpus=1", "--env=CUDA_VISIBLE_DEVICES="], "COMPLETED"), ([], "COMPLETED")],
)
def test_a_job_does_not_train_on_the_cpu_while_it_holds_gpus(user, options, state):
    user.write("fit.py", TRAIN)
    user.run(*options, *WITH_DRIVER, sys.executable, "fit.py")
    job = user.wait(state=state)
    if state == "FAILED":
        assert "stepped" not in user.log() and "cannot use this job's GPUs" in user.log() and "--gpus 0" in job["next"]
