"""`computeai report` and the end of --wait, as a user sees them."""

import shlex

import pytest

from tests.support import SCRIPTS, until

GB = 2**30
# Four forked workers share its 300 MB, as a loader's do.
FORKS = """
import os, time
held = b"x" * (300 << 20)
is_parent = all(os.fork() for _ in range(4))
while not os.path.exists("finish"):
    time.sleep(0.1)
if is_parent:
    os.wait()
    open(os.environ["JOB_OUTPUT_DIR"] + "/result", "w").close()
"""


def test_a_job_that_asks_for_too_much_is_advised_and_completes_with_the_advice(alice):
    script = alice.write("forks.py", FORKS)
    # The first request has other ranks, and never starts, so it has no bearing on the advice.
    alice.run("--mem", "40G", "--time", "3h", "-c", 2, "--no-probe", "--nodes", 2, "--sbatch=--begin=now+3600", script)
    alice("cancel", "job")
    alice("resume", "job", "--nodes", 1, "--sbatch=--begin=now")
    until(lambda: any(row["seconds"] > 10 for row in alice.json("metrics", "job", "--usage")))
    running = alice.json("report", "job")
    assert (running["state"], running["advice"]) == ("RUNNING", [])
    (alice.folder("work") / "finish").touch()
    summary, *outputs = alice("wait", "job").stderr.splitlines()[-3:]
    assert summary.startswith("It ran for ") and summary.endswith("Advice: computeai report job")
    assert outputs == [f"Outputs: {alice.folder('work')}", f"     and {alice.folder('output')}"]

    report = alice.json("report", "job")
    (node,) = report["nodes"]
    assert 0.29 * GB < node["peak_memory"] < 0.4 * GB and (node["memory_limit"], node["cpu_limit"]) == (40 * GB, 2)
    assert report["time"]["queue"] >= 0 and report["time"]["compute"] is None and report["goodput"] is None
    assert [piece["kind"] for piece in report["advice"]] == ["memory", "time"]
    text = alice("report", "job").stdout
    assert "The probe was off" in text and "Next time: --time 10m" in text

    options = [word for piece in report["advice"] for word in shlex.split(piece["options"])]
    alice.write("finish")
    alice.run("--wait", *options, "forks.py", name="again")
    assert alice.json("report", "again")["advice"] == []


@pytest.mark.heavy
def test_the_advised_workers_end_the_wait_for_batches(user):
    script = user.write("planted.py", (SCRIPTS / "planted.py").read_text())
    command = ["--wait", "--no-register", script, "--epochs", 1, "--batches", 50, "--stall", 0.1, "--compute", 0.1]
    user.run(*command, "--workers", 0)
    (advice,) = user.json("report", "job")["advice"]
    assert advice["script"] == f"--workers {advice['workers']} after the script's name"
    user.run(*command, "--workers", advice["workers"], name="again")
    assert user.json("report", "again")["advice"] == []


def test_a_sweep_is_the_sum_of_its_tasks(user):
    said = user("run", "--name", "job", "--wait", "--sweep", "k=0,1", "sh", "-c", "exit {k}", status=1).stderr
    assert "Its tasks ran for " in said and said.splitlines()[-1].startswith("Try: ")
    sweep = user.json("report", "job")
    tasks = [user.json("report", f"job/{index}") for index in (0, 1)]
    assert [(task["name"], task["state"]) for task in sweep["tasks"]] == [("job/0", "COMPLETED"), ("job/1", "FAILED")]
    assert sweep["allocated"] == pytest.approx(sum(task["allocated"] for task in tasks)) and sweep["allocated"] > 0
    assert tasks[0]["tasks"] == [] and "job/1  FAILED" in user("report", "job").stdout
    assert 'has no task "2"' in user("report", "job/2", status=2).stderr


def test_a_job_that_waits_has_only_its_time_in_the_queue(alice):
    alice.run("--sbatch=--begin=now+3600", "true")
    headline, _, queue = alice("report", "job").stdout.splitlines()
    assert headline == "job: PENDING. It has not started." and queue.startswith("queue")
