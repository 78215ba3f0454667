"""Jobs that fall silent, and time that a job spends suspended."""

import subprocess

import pytest

from tests.support import causes, until

STUCK = """
import os, sys, time, torch, torch.distributed as dist

def load_batch():
    while not os.path.exists("go-on"):
        time.sleep(0.1)

dist.init_process_group("gloo")
for step in range(9):
    if step == 5 and dist.get_rank() == int(sys.argv[1]):
        load_batch()
    dist.all_reduce(torch.ones(1))
    print(f"step {step} loss=0.5")
while not os.path.exists("finish"):
    time.sleep(0.1)
dist.destroy_process_group()
"""
QUIET = """
import time, torch
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
print("epoch 0 loss=0.5")
while True:
    optimizer.step()
    time.sleep(0.5)
"""
POOL = """
import multiprocessing, os, time

def work(_):
    print("worker", os.getpid(), "loss=0.5", flush=True)
    time.sleep(999)

multiprocessing.Pool(1).map(work, [0])
"""


@pytest.mark.heavy
def test_status_warns_of_a_hang_and_why_names_the_rank(alice, lab):
    """A job that prints nothing and yet trains is not taken for one."""
    alice.write("stuck.py", STUCK)
    alice.write("quiet.py", QUIET)
    alice.run("--python", lab.python, "quiet.py", name="quiet")
    alice.until_logged("epoch 0", name="quiet")
    alice.run("--nodes", 3, "--python", lab.python, "stuck.py", 1)
    events = alice.folder("job") / "tasks/0/attempts/1/events.jsonl"
    until(lambda: events.exists() and '"silent"' in events.read_text(), 200)
    job = alice.status()
    assert job["state"] == "RUNNING" and "has been silent" in job["warnings"][0]
    report = alice("why", "job").stdout
    assert "The others wait in gloo:all_reduce for rank 1 on node" in report
    assert "rank 1, whose last collective was gloo:all_reduce (call 5)" in report and "in load_batch" in report
    assert alice.status("quiet")["warnings"] == []
    (alice.folder("work") / "go-on").touch()
    until(lambda: alice.status()["warnings"] == [])
    (alice.folder("work") / "finish").touch()
    assert causes(alice.wait()) == ["completed"]


@pytest.mark.heavy
def test_the_ranks_that_torchrun_starts_are_compared(alice, lab):
    alice.write("stuck.py", STUCK)
    torchrun = ["python", "-m", "torch.distributed.run", "--nproc_per_node=2"]
    alice.run("--stall-timeout", "30s", "--python", lab.python, *torchrun, "stuck.py", 1)
    assert alice.wait(state="FAILED")["cause"] == "stalled"
    assert "The others wait in gloo:all_reduce for rank 1" in alice("why", "job").stdout


def test_without_pytorch_the_stacks_tell(alice):
    script = "import os, time\nif os.environ['RANK'] == '2':\n    time.sleep(999)\ntime.sleep(999)"
    alice.run("--ntasks", 4, "--stall-timeout", "5s", alice.write("odd.py", script))
    alice.wait(state="FAILED")
    assert "the others wait for rank 2" in alice("why", "job").stdout


def test_a_worker_that_is_killed_for_memory_while_its_parent_hangs(own_cluster):
    """The kernel's count of such kills is imitated, since the test cluster has no cgroups."""
    alice = own_cluster(accounting=False)
    lab = alice.lab
    counts = lab.root / "vmstat"
    counts.write_text("oom_kill 3\n")
    on_the_node = ["nsenter", "--mount", f"--target={lab.pid_of('slurmd-n1')}"]
    subprocess.run([*on_the_node, "mount", "--bind", counts, "/proc/vmstat"], check=True)
    alice.run("--stall-timeout", "10s", "--mem", "1G", alice.write("pool.py", POOL))
    alice.until_logged("worker")
    counts.write_text("oom_kill 4\n")
    lab.kill([int(alice.log().split()[1])])
    job = alice.wait(state="FAILED")
    assert job["cause"] == "out-of-memory" and "--mem 2G" in job["next"]
    assert "killed a process on n1 for memory" in alice("why", "job").stdout


@pytest.mark.heavy
def test_time_spent_suspended_does_not_count(alice, lab):
    script = "echo waiting; until [ -e go ]; do echo step; sleep 0.2; done"
    limits = ("--time", "25s", "--save-time", "1s", "--total-time", "25s", "--stall-timeout", "10s")
    (slurm_id,) = alice.run(*limits, "sh", "-c", script)["slurm_ids"]
    alice.until_logged("waiting")
    lab.admin("scontrol", "suspend", slurm_id)
    (started,) = [attempt["started"] for attempt in alice.status()["attempts"]]
    until(lambda: float(lab.admin("date", "+%s")) > started + 35)
    log = alice.folder("job") / "tasks/0/attempts/1/rank-0.log"
    size = log.stat().st_size
    lab.admin("scontrol", "resume", slurm_id)
    until(lambda: log.stat().st_size > size + 50)
    (alice.folder("work") / "go").touch()
    (attempt,) = alice.wait()["attempts"]
    assert attempt["seconds"] < 25
