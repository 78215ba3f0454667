"""Several tasks at once on a real GPU."""

import pytest

from tests.gpu.test_cuda import ON_THE_GPU

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

# No task ends before all three hold memory on the card.
TOGETHER = """
import os, pathlib, time, torch

square = torch.ones(1024, 1024, device="cuda")
pathlib.Path.home().joinpath("ready-" + os.environ["COMPUTEAI_TASK"]).touch()
while len(list(pathlib.Path.home().glob("ready-*"))) < 3:
    time.sleep(0.1)
print(torch.cuda.get_device_properties(0).uuid, (square @ square)[0, 0].item())
"""


def test_three_tasks_compute_on_one_card_at_once(user):
    user.run(*ON_THE_GPU, "--array", "0-2", "--tasks-per-gpu", 3, user.write("together.py", TOGETHER))
    user.wait()
    (last_line,) = {user.log(name=f"job/{task}").splitlines()[-1] for task in range(3)}
    assert last_line.endswith(" 1024.0")
