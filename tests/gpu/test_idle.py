"""Idle GPUs on a real GPU, which nothing else may be using."""

import json

import pytest

from tests.gpu.test_cuda import BUSY, ON_THE_GPU
from tests.support import causes, until

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

# It works for as long as the file "work" exists, and keeps its memory on the GPU while it rests.
MOODY = """
import os, signal, sys, time, torch

def save(*_):
    torch.save({"weights": square[:2].cpu()}, os.environ["CHECKPOINT_DIR"] + "/epoch_1.pt")
    sys.exit(0)

if os.environ.get("COMPUTEAI_RESUME_CHECKPOINT"):
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
square = torch.ones(4096, 4096, device="cuda")
(square @ square).sum().item()
print("ready")
while True:
    if os.path.exists("work"):
        (square @ square).sum().item()
    else:
        time.sleep(0.05)
"""


def last_percent(user):
    last = (user.folder("job") / "tasks/0/attempts/1/usage-0.jsonl").read_text().splitlines()[-1]
    return json.loads(last).get("gpu_percent") or 0


def test_an_idle_job_is_flagged_warned_and_ended(user):
    user.configure('gpu_idle_warning = "3s"\ngpu_idle_timeout = "20s"')
    user.run(*ON_THE_GPU, "--retries", 2, user.write("moody.py", MOODY))
    work = user.folder("work") / "work"
    user.until_logged("ready")
    # A flag from the time of torch's import may clear once more, when a sample shows the script's memory.
    until(lambda: user("jobs").stdout.splitlines()[1].endswith("1 idle GPU"))

    work.touch()
    until(lambda: last_percent(user) > 50)
    until(lambda: user.status()["idle_gpus"] == 0)
    assert user.status()["state"] == "RUNNING"

    work.unlink()
    (warning,) = until(lambda: user.status()["warnings"])
    assert "Its GPU has been idle" in warning and "is ended in about" in warning
    job = user.wait(state="FAILED")
    assert causes(job) == ["idle-gpus"]
    assert "computeai: no GPU of this job has worked for" in user.log()
    job = user.json("resume", "job", "--wait")
    assert causes(job) == ["idle-gpus", "completed"] and job["attempts"][1]["resume_epoch"] == 1


def test_a_busy_job_is_left_alone(user):
    timeout = 12
    user.configure(f'gpu_idle_timeout = "{timeout}s"')
    user.run(*ON_THE_GPU, user.write("busy.py", BUSY))
    user.until_logged("busy")
    # This is well past the doubled time that a job gets whose GPU is never seen to work.
    until(lambda: (job := user.status())["seconds_in_all"] > 3 * timeout or job["state"] != "RUNNING")
    job = user.status()
    assert (job["state"], job["idle_gpus"], job["warnings"]) == ("RUNNING", 0, [])
    (user.folder("work") / "finish").touch()
    user.wait()
