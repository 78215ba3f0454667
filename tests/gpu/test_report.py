"""The report of a job on a real GPU."""

import subprocess

import pytest

from tests.gpu.test_cuda import BUSY, ON_THE_GPU
from tests.support import until

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
GB = 2**30


def ask(field):
    table = subprocess.check_output(["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"], text=True)
    return table.splitlines()[0].strip()


@pytest.mark.parametrize("by_uuid", [False, True])
def test_a_busy_gpu_that_two_ranks_share_is_reported_once(user, by_uuid):
    visible = ask("uuid")[:14] if by_uuid else "0"
    user.run(*ON_THE_GPU, "--ntasks", 2, "--env", f"CUDA_VISIBLE_DEVICES={visible}", user.write("busy.py", BUSY))
    user.until_logged("busy")
    user.until_logged("busy", rank=1)
    until(lambda: (user.json("report", "job")["gpu_percent"] or 0) > 50, timeout=300)
    (user.folder("work") / "finish").touch()
    assert "GPU use" in user("wait", "job").stderr
    report = user.json("report", "job")
    (gpu,) = report["gpus"]
    assert (gpu["id"], gpu["name"], gpu["is_unused"]) == (ask("uuid"), ask("name"), False)
    assert 2 * GB < gpu["peak_memory"] < 8 * GB < gpu["capacity"]
    assert report["advice"] == []
    text = user("report", "job").stdout
    print(text)
    assert ask("name") in text


def test_a_gpu_that_the_script_never_touches_is_unused(user):
    user.run(*ON_THE_GPU, "sh", "-c", "until test -e finish; do sleep 0.1; done")
    (gpu,) = until(lambda: user.json("report", "job")["gpus"])
    (user.folder("work") / "finish").touch()
    user.wait()
    assert gpu["is_unused"] and gpu["percent"] == 0
