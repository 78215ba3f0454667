"""SIGTERM reaches the process that trains, once, on a site that signals only a task's first process."""

import pytest

from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab, obstacle
from tests.support import causes, until

# It prints more than a pipe holds while it saves.
TRAINER = """
import os, signal, sys, time

def train(_=None):
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(time.monotonic()))
    open("training", "w").close()
    while not signals and os.environ["COMPUTEAI_ATTEMPT"] == "1":
        time.sleep(0.05)
    if signals:
        print("." * 200_000, flush=True)
        time.sleep(float(sys.argv[1]))
        with open("saved", "w") as file:
            file.write(str(len(signals)))

if __name__ == "__main__":
    train()
"""
PARENT = """
import os, subprocess, sys
subprocess.run([sys.executable, "trainer.py", *sys.argv[1:]], capture_output={})
if os.environ["COMPUTEAI_ATTEMPT"] == "1":
    open("taken for finished", "w").close()
"""
SPAWNER = """
import torch.multiprocessing, trainer
if __name__ == "__main__":
    torch.multiprocessing.spawn(trainer.train)
"""
# Slurm's own part of Pyxis is real. These wrappers, as sites have them, leave out its flags.
SRUN = """#!/bin/bash
for word; do [[ $word == --container-* ]] || words+=("$word"); done
exec /usr/bin/srun "${words[@]}"
"""


@pytest.fixture(scope="module")
def first_process_only():
    """Under proctrack/pgid, as under cgroups, Slurm's SIGTERM does not reach what our launcher has started."""
    if reason := obstacle():
        pytest.skip(reason)
    with Lab(accounting=False, changes={"proctrack/linuxproc": "proctrack/pgid"}) as lab:
        yield lab


@pytest.fixture
def alice(first_process_only):
    user = log_in(first_process_only)
    user.write("trainer.py", TRAINER)
    user.write("parent.py", PARENT.format(False))
    user.write("capturing.py", PARENT.format(True))
    user.write("spawner.py", SPAWNER)
    user.write("redirected.sh", 'python3 trainer.py "$@" > own.log 2>&1\ntouch "taken for finished"')
    user.write("teed.sh", 'python3 trainer.py "$@" 2>&1 | tee own.log')
    yield user
    first_process_only.reset()


def preempt_and_check(user):
    work = user.folder("work")
    until((work / "training").exists)
    user.lab.preempt(user.status()["attempts"][0]["nodes"])
    until(lambda: causes(user.status())[0])
    assert (work / "saved").read_text() == "1" and not (work / "taken for finished").exists()
    assert causes(user.status())[0] == "preempted"


@pytest.mark.parametrize(
    "script", ["trainer.py", "parent.py", "capturing.py", "spawner.py", "redirected.sh", "teed.sh"]
)
def test_at_a_preemption(alice, script):
    alice.run("--python", alice.lab.python, script, 2)
    preempt_and_check(alice)


@pytest.mark.parametrize("script", ["python3 trainer.py", "python3 parent.py", "bash redirected.sh"])
@pytest.mark.parametrize("event", ["preemption", "time limit"])
def test_through_the_nested_step_of_pyxis(alice, script, event):
    """With setsid, Slurm's signal reaches only the first process of that step too."""
    alice.configure('container_runtime = "pyxis"')
    alice.write("../bin/srun", SRUN).chmod(0o755)
    alice.environ["PATH"] = f"{alice.home}/bin:{alice.environ['PATH']}"
    image = alice.write("../image.sqsh", b"hsqs" + bytes(100))
    limits = ["--time", "25s", "--save-time", "15s"] if event == "time limit" else []
    alice.run("--image", image, *limits, "setsid", *script.split(), 2)
    if event == "preemption":
        preempt_and_check(alice)
    else:
        assert alice.wait(state="FAILED")["cause"] == "time-limit"
        assert (alice.folder("work") / "saved").read_text() == "1"


@pytest.mark.heavy
def test_torchrun_leaves_the_whole_save_time(alice):
    torchrun = ["python", "-m", "torch.distributed.run"]
    alice.run("--time", "70s", "--save-time", "36s", "--python", alice.lab.python, *torchrun, "trainer.py", 35)
    assert alice.wait(state="FAILED")["cause"] == "time-limit"
    assert (alice.folder("work") / "saved").read_text() == "1"
